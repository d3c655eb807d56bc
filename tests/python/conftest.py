"""The tests run on a GPU where there is one. Elsewhere they run under the emulator, with CPU arrays
that claim to be on a GPU."""

import os
import subprocess
import sys

import pytest

from tests.python import emulation


def _has_gpu():
    probe = "import lathe, sys; sys.exit(not lathe.doctor()['gpus'])"
    return subprocess.run([sys.executable, "-c", probe], check=False).returncode == 0


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU")
    if os.environ.get("LATHE_TEST_DEVICE") == "emulator" or not _has_gpu():
        emulation.start()


def pytest_report_header():
    return f"lathe runs on: {'the emulator' if emulation.active() else 'a GPU'}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and emulation.active():
        pytest.skip("needs a GPU")


@pytest.fixture
def device(monkeypatch):
    """The PyTorch device to test on."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    if not emulation.active():
        return "cuda"
    monkeypatch.setattr(emulation.cpu_tensors, "served", True)
    monkeypatch.setattr("lathe.nn._is_served", lambda x: True)
    return "cpu"
