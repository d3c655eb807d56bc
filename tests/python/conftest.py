"""The tests run on a GPU where there is one. Elsewhere they run under the emulator, with CPU arrays
that claim to be on a GPU."""

import gc
import importlib.util
import inspect
import itertools
import os
import subprocess
import sys

import pytest

from tests.python import emulation


def _has_gpu():
    probe = "import lathe, sys; sys.exit(not lathe.doctor()['gpus'])"
    return subprocess.run([sys.executable, "-c", probe], check=False).returncode == 0


def pytest_configure(config):
    # Each collection walks the 300,000 objects that PyTorch and transformers import.
    gc.set_threshold(100_000)
    config.addinivalue_line("markers", "gpu: needs a real GPU")
    if os.environ.get("LATHE_TEST_DEVICE") == "emulator" or not _has_gpu():
        emulation.start()
        # Workers inherit the emulator, and would take it for a GPU.
        os.environ["LATHE_TEST_DEVICE"] = "emulator"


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


@pytest.fixture
def without_fla(monkeypatch):
    """Where FLA is installed, transformers runs that in place of its own code, even in fp32."""
    for names, pattern in [
        (("qwen3_next", "qwen3_5"), "torch_{}_gated_delta_rule"),
        (("kimi_linear", "glm5_next"), "{}_kimi_delta_attention"),
    ]:
        for name, kind in itertools.product(names, ("chunk", "recurrent")):
            if not importlib.util.find_spec(f"transformers.models.{name}"):
                continue  # an older release
            module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
            rule = pattern.format(kind)
            monkeypatch.setattr(module, rule, inspect.unwrap(getattr(module, rule)))
