"""Models' kernels: baked with no GPU and served with no compiler, or compiled by many ranks."""

import json
import os
import subprocess
import sys

import pytest

import lathe

pytest.importorskip("torch")

from tests.python.serve_models import CONFIGS

SERVE = ["-m", "tests.python.serve_models"]


def python(*words, **changes):
    environment = {k: str(v) for k, v in (os.environ | changes).items() if v is not None}
    result = subprocess.run(
        [sys.executable, *map(str, words)], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.gpu
def test_a_baked_cache_serves_every_regime_with_no_compiler(tmp_path, pytestconfig, monkeypatch):
    monkeypatch.chdir(pytestconfig.rootpath)
    for config in CONFIGS:
        (tmp_path / "config.json").write_text(json.dumps(config))
        words = (
            "warmup",
            "--model",
            tmp_path,
            "--target",
            "sm_90",
            "--cache-dir",
            tmp_path / "built",
        )
        python("-m", "lathe", *words, LATHE_CUDA_LIBRARY="none.so")
    baked = (tmp_path / "built").rename(tmp_path / "baked")
    subprocess.run(["chmod", "-R", "a-w", baked], check=True)
    before = sorted(baked.rglob("*"))
    counts = [2**power + extra for power in range(14) for extra in (0, 1)]
    output = python(
        *SERVE, *counts, LATHE_CACHE_DIR=baked, LATHE_NVRTC_LIBRARY="none.so", HOME=None
    )
    assert "compiles=0, cache_errors=0" in output and sorted(baked.rglob("*")) == before


@pytest.mark.gpu
def test_eight_ranks_start_together_on_a_cold_cache(tmp_path, pytestconfig, monkeypatch):
    monkeypatch.chdir(pytestconfig.rootpath)
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node", 8, "--master-addr", "127.0.0.1")
    output = python(
        *torchrun,
        *SERVE,
        1,
        LATHE_CACHE_DIR=tmp_path / "new/cache",
        LATHE_RECORD=tmp_path / "used.json",
    )
    assert output.count("served: ") == output.count("cache_errors=0") == 8
    assert len(json.loads((tmp_path / "used.json").read_text())["ops"]) > 10
    python("-m", "lathe", "cache", "verify", "--cache-dir", tmp_path / "new/cache")


def test_a_tuned_config_is_served_prepared_for_and_recorded(device, tmp_path):
    from bench.mhc import draw, torch

    problem = {"op": "mhc_fused", "hidden": 264, "dtype": "bf16", "tokens": 8}
    target = lathe.explain(plan_only=True, **problem)["target"]
    entry = {"target": target, "problem": problem, "config": "single=0,splits=9"}
    (tmp_path / "tuning.json").write_text(json.dumps({"version": 1, "entries": [entry]}))
    inputs = draw(7, 264, torch.bfloat16, device)
    lathe.mhc_fused(**inputs)
    expected = lathe.mhc_fused(**inputs, config=entry["config"])
    try:
        # It needs more workspace than the planner's choice, which was asked about above.
        lathe.configure(tuning=tmp_path / "tuning.json", record=tmp_path / "used.json")
        assert all(map(torch.equal, lathe.mhc_fused(**inputs), expected))
        assert "splits=9" in json.loads((tmp_path / "used.json").read_text())["ops"][0]["config"]
        lathe.configure(cache_dir=tmp_path / "empty", cache_layers=[tmp_path])
        with pytest.raises(lathe.Error, match="kernels are missing"):
            lathe.warmup(tmp_path / "used.json", check=True)
    finally:
        lathe.configure()
