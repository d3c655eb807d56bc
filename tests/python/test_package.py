"""Importing, settings and the tools."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import lathe
from tests.python import emulation
from tests.python.test_arrays import normal, put

ENTRY = {"op": "rms_norm", "hidden": [64, 96], "dtype": np.float32}


@pytest.fixture
def cache(tmp_path):
    lathe.configure(cache_dir=tmp_path)
    yield tmp_path
    lathe.configure()


def python(code, **environment):
    result = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_import_loads_neither_cuda_nor_pytorch():
    loaded = python("import lathe; lathe.counters(); print(open('/proc/self/maps').read())")
    assert "liblathe" in loaded
    assert not any(name in loaded for name in ("libcuda", "nvrtc", "emulator", "libtorch"))


@pytest.mark.parametrize("value", ["", "0", "true"])
def test_a_plugin_that_is_off_imports_nothing_heavy(value):
    code = """
import logging, sys
from importlib.metadata import entry_points
logging.basicConfig(stream=sys.stdout)
for group in ("vllm.general_plugins", "sglang.srt.plugins"):
    entry_points(group=group)["lathe"].load()()
print(sys.modules.keys() & {"torch", "numpy", "vllm", "sglang"})
"""
    said = python(code, LATHE_PLUGIN=value)
    assert said.endswith("set()")
    assert ("LATHE_PLUGIN must be 1 or 0, got 'true'" in said) == (value == "true")


def test_compile_may_be_the_first_use():
    pytest.importorskip("torch")
    code = """
import lathe, torch
graphs = []
def backend(graph, inputs):
    graphs.append(graph.code)
    return lambda *tensors: tensors[:1]
torch.compile(lambda x: lathe.rms_norm(x), fullgraph=True, backend=backend)(torch.ones(2, 8))
print(graphs)
"""
    assert "torch.ops.lathe.rms_norm" in python(code)


def test_warmup_then_serve_with_the_jit_off(cache):
    target = lathe.doctor()["gpus"][0]["target"]
    report = lathe.warmup(ENTRY, targets=target)
    assert report["compiled"] == report["kernels"] == lathe.counters().compiles > 0
    manifest = cache / "manifest.json"
    manifest.write_text(json.dumps({"version": 1, "ops": [ENTRY | {"dtype": "fp32"}]}))
    assert lathe.warmup(manifest, [ENTRY], targets=[target])["cached"] == report["kernels"]

    lathe.configure(cache_dir=cache, jit=False)
    for _ in range(2):
        lathe.rms_norm(put(normal(3, 96)), put(normal(96)))
    assert lathe.counters() == lathe.Counters(
        memory_hits=1, disk_hits=1, compiles=0, cache_errors=0
    )
    with pytest.raises(lathe.Error, match="rms_norm_hidden80_fp32") as caught:
        lathe.rms_norm(put(normal(3, 80)))
    assert caught.value.status == "not_cached"


def test_warmup_raises_on_a_bad_manifest_or_cache(cache):
    with pytest.raises(lathe.ArgumentError, match='did you mean "hidden"'):
        lathe.warmup({"op": "rms_norm", "hiden": 64, "dtype": "bf16"}, targets="sm_90")
    (cache / "file").touch()
    lathe.configure(cache_dir=cache / "file", log="off")
    with pytest.raises(lathe.Error, match="kernels failed"):
        lathe.warmup(ENTRY, targets="sm_90")


def test_a_listed_config_can_be_forced(cache):
    config = lathe.explain("rms_norm", hidden=96, dtype="fp32", plan_only=True)["configs"][-1]
    x, weight = put(normal(3, 96)), put(normal(96))
    for forced in (None, config, None):
        lathe.rms_norm(x, weight, config=forced)
    assert lathe.counters().compiles == 2


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm_backward"])
def test_bench_checks_and_times(op):
    report = lathe.bench(op, hidden=96, dtype="bf16", rows=5, residual=True)
    assert report["correct"] and 0 < report["error"] < 2**-8
    assert report["us"] > 0 and report["floor_us"] > 0
    assert ("emulated" in report["gpu"]) == emulation.active()
