"""The planner's choices, against the records of sweeps that docs/performance.md describes."""

from pathlib import Path

import pytest

import lathe
from bench.sweep_record import read

HERE = Path(__file__).parent
RECORDS = [HERE.parents[1] / "bench/norm_sweeps_h100.jsonl.xz", HERE / "sweeps_h100.jsonl"]
# By op, rows and width. Each wants another config than its neighbours in a table do.
SHORTFALLS = {
    ("layer_norm", 5, 131072),
    ("layer_norm", 63, 22528),
    ("layer_norm", 133, 11264),
    ("layer_norm", 133, 14336),
    ("layer_norm", 133, 14848),
    ("layer_norm", 133, 18432),
    ("layer_norm_backward", 1, 32770),
    ("layer_norm_backward", 4, 32770),
    ("layer_norm_backward", 33, 12288),
    ("rms_norm", 21, 98304),
    ("rms_norm", 29, 65536),
    ("rms_norm", 35, 98304),
    ("rms_norm", 62, 98304),
    ("rms_norm", 67, 49152),
    ("rms_norm", 82, 40960),
    ("rms_norm", 226, 16384),
    ("rms_norm_backward", 510, 3328),
}


def chosen_config(problem):
    config = lathe.explain(target="sm_90", plan_only=True, **problem)["config"]
    if problem["op"] == "gated_delta_prefill" and problem["sequences"] * problem["length"] < 1024:
        # So few tokens are never cut, and a sweep lists each such config with split=1.
        return config.replace("split=0", "split=1")
    return config


@pytest.fixture(scope="module")
def misses():
    """The problems whose config takes over a tenth longer than the best."""
    sweeps = [sweep for record in RECORDS for sweep in read(record)]
    assert len({sweep.problem["op"] for sweep in sweeps}) == 9
    return [s.problem for s in sweeps if s.ratio(chosen_config(s.problem)) > 1.1]


def test_only_the_known_shortfalls_are_over_a_tenth_behind_the_best(misses):
    assert {(p["op"], p.get("rows"), p.get("hidden")) for p in misses} == SHORTFALLS
    assert len(misses) == len(SHORTFALLS)


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="the shortfalls are 10 to 15% behind")
def test_every_choice_is_within_a_tenth_of_the_best(misses):
    assert misses == []
