"""The sweep of random problems."""

import subprocess
import sys

import pytest

import lathe
from bench import sweep

PROBLEM = {"op": "rms_norm", "rows": 3, "hidden": 16, "dtype": "bf16"}


def test_a_longer_draw_begins_with_the_shorter_and_every_problem_has_a_plan():
    problems = sweep.draw_problems(5, 110)
    assert problems[:30] == sweep.draw_problems(5, 30) != sweep.draw_problems(6, 30)
    assert {kind for kind, _ in problems} == set(sweep.KINDS)
    for _, problem in problems:
        assert lathe.explain(target="sm_90", plan_only=True, **problem)["kernels"]


def test_a_sweep_times_the_served_config_and_the_rules_among_the_others():
    assert min(sweep.measure(PROBLEM)) >= 1


def test_a_wrong_result_stops_a_sweep(monkeypatch):
    report = {"config": "a=1", "sweep": [{"config": "a=1", "us": 1, "correct": False}]}
    monkeypatch.setattr(lathe, "bench", lambda **_: report)
    with pytest.raises(RuntimeError, match="wrong results"):
        sweep.measure(PROBLEM)


def test_the_summary_gives_geometric_means():
    lines = sweep.summary({"some": [(1, 1), (1.21, 1.44)], "more": [(1.1, 1.2)]}).splitlines()
    assert lines[1].split() == ["some", "2", "10.0%", "21.0%", "20.0%", "44.0%"]
    assert lines[-1].split() == ["all", "3", "10.0%", "21.0%", "20.0%", "44.0%"]


def test_with_no_gpu_it_says_so(pytestconfig, monkeypatch):
    monkeypatch.setenv("LATHE_CUDA_LIBRARY", "none.so")
    command = [sys.executable, "-m", "bench.sweep"]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 1 and "no CUDA driver" in result.stderr
    assert "Traceback" not in result.stderr
