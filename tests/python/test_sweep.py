"""The sweep of random problems, and its records."""

import lzma
import math
import subprocess
import sys

import pytest

import lathe
from bench import sweep, sweep_record
from bench.sweep_record import Sweep

PROBLEM = {"op": "rms_norm", "rows": 3, "hidden": 16, "dtype": "bf16"}


def test_a_longer_draw_begins_with_the_shorter_and_every_problem_has_a_plan():
    problems = sweep.draw_problems(5, 110)
    assert problems[:30] == sweep.draw_problems(5, 30) != sweep.draw_problems(6, 30)
    assert {kind for kind, _ in problems} == set(sweep.KINDS)
    for _, problem in problems:
        assert lathe.explain(target="sm_90", plan_only=True, **problem)["kernels"]


def test_a_record_keeps_the_best_configs(tmp_path):
    kept = Sweep.of(PROBLEM, {"a=1,b=2": 2.0, "a=1,b=3": 2.2, "a=2,b=2": 2.5})
    (tmp_path / "plain.jsonl").write_text(kept.line() * 2)
    (tmp_path / "packed.xz").write_bytes(lzma.compress(kept.line().encode()))
    assert sweep_record.read(tmp_path / "plain.jsonl") == [kept, kept]
    assert sweep_record.read(tmp_path / "packed.xz") == [kept]
    ratios = [kept.ratio(config) for config in ("a=1,b=2", "a=1,b=3", "a=2,b=2")]
    assert ratios == [1, pytest.approx(1.1), math.inf]


def test_a_sweep_times_the_planners_config_among_the_others():
    measured, ratio = sweep.measure(PROBLEM)
    assert measured.problem == PROBLEM and min(measured.us.values()) > 0 and ratio >= 1


def test_a_wrong_result_stops_a_sweep(monkeypatch):
    report = {"config": "a=1", "sweep": [{"config": "a=1", "us": 1, "correct": False}]}
    monkeypatch.setattr(lathe, "bench", lambda **_: report)
    with pytest.raises(RuntimeError, match="wrong results"):
        sweep.measure(PROBLEM)


def test_the_summary_counts_those_within_a_tenth():
    lines = sweep.summary({"some": [1, 1.02, 1.3], "more": [1.1]}).splitlines()
    assert lines[1].split() == ["some", "3", "2", "2.0%", "30.0%"]
    assert lines[-1].split() == ["all", "4", "3", "6.0%", "30.0%"]


def test_with_no_gpu_it_says_so(pytestconfig, tmp_path, monkeypatch):
    monkeypatch.setenv("LATHE_CUDA_LIBRARY", "none.so")
    command = [sys.executable, "-m", "bench.sweep", tmp_path / "sweeps.jsonl"]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 1 and "no CUDA driver" in result.stderr
    assert "Traceback" not in result.stderr
