"""The plug-ins, inside the engines' own Python code. On a CPU, Triton interprets their kernels."""

import functools
import gc
import logging
import os

import pytest

from tests.engines import sgl_kernel_stand_in
from tests.python import conftest as shared
from tests.python import emulation

pytest_report_header = shared.pytest_report_header
pytest_runtest_setup = shared.pytest_runtest_setup
device = shared.device


def pytest_configure(config):
    shared.pytest_configure(config)
    os.environ.update(LATHE_PLUGIN="1", HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1")
    if emulation.active():
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    else:
        sgl_kernel_stand_in.install()


@functools.cache
def _plugin_of(engine):
    from lathe._engines.plugin import Plugin

    plugins = (found for found in gc.get_objects() if type(found) is Plugin)
    return next(each for each in plugins if each.engine == engine)


@pytest.fixture
def plugin(request, device):
    """That of the test's ENGINE, which has forgotten its verdicts. `said` has its messages."""
    found = _plugin_of(request.module.ENGINE)
    found._warnings.clear()
    found.said = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: found.said.append(record.getMessage())
    found._log.addHandler(handler)
    yield found
    found._log.removeHandler(handler)
    if found.said:
        found._verdicts.clear()
