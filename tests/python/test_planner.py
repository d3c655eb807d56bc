"""The planner's choices, against the records of sweeps that docs/performance.md describes."""

from pathlib import Path

import pytest

import lathe
from bench.sweep_record import read

BENCH = Path(__file__).parents[2] / "bench"


def chosen_config(problem):
    return lathe.explain(target="sm_90", plan_only=True, **problem)["config"]


@pytest.mark.parametrize(("record", "ops"), [("norm", 4), ("other", 5)])
def test_every_choice_is_within_a_tenth_of_the_best(record, ops):
    sweeps = read(BENCH / f"{record}_sweeps_h100.jsonl.xz")
    assert len({sweep.problem["op"] for sweep in sweeps}) == ops
    assert [s.problem for s in sweeps if s.ratio(chosen_config(s.problem)) > 1.1] == []
