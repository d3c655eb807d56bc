"""The planner's choices, against the records of sweeps that docs/performance.md describes."""

from functools import partial

import pytest

import lathe
from bench.sweep import draw_problems
from bench.sweep_record import RECORDS, read


@pytest.fixture(scope="module")
def records():
    return {name: read(path) for name, path in RECORDS.items()}


def planners_ratio(sweep):
    problem = sweep.problem
    config = lathe.explain(target="sm_90", plan_only=True, **problem)["config"]
    if problem["op"] == "gated_delta_prefill" and problem["sequences"] * problem["length"] < 1024:
        # So few tokens are never cut, and a sweep lists each such config with split=1.
        return sweep.ratio(config.replace("split=0", "split=1"))
    return sweep.ratio(config)


def test_every_choice_is_within_a_tenth_of_the_best(records):
    sweeps = records["norm"] + records["other"]
    assert len({sweep.problem["op"] for sweep in sweeps}) == 9
    assert [s.problem for s in sweeps if planners_ratio(s) > 1.1] == []


def test_choices_hold_after_launches_on_many_streams(records):
    behind = [s.problem for s in records["norm_many_streams"] if planners_ratio(s) > 1.1]
    # Here, the best config would be behind with few streams or at a neighbouring row count.
    assert [(problem["rows"], problem["hidden"]) for problem in behind] == [(18, 3584), (31, 512)]


def test_drawn_problems_are_not_in_the_records(records):
    drawn = [problem for _, problem in draw_problems(1, 55)]
    assert len(drawn) == 55
    assert not any(sweep.problem in drawn for sweeps in records.values() for sweep in sweeps)


def test_a_forced_knob_is_completed_where_the_planners_others_do_not_suit_it():
    problem = {"op": "causal_conv1d", "sequences": 1, "length": 512, "channels": 8192}
    explain = partial(lathe.explain, target="sm_90", plan_only=True, dtype="bf16", **problem)
    assert "tile=32" in explain()["config"]
    assert "_v8x8_" in explain(config="vector=8")["kernels"][0]["name"]
    with pytest.raises(lathe.Error, match="would not fit in the registers"):
        explain(config="vector=8,tile=32")
