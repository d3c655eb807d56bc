"""The planner's choices, against the sweeps that docs/performance.md describes.

A line of the record has a problem, and the time of each config within 20% of its best, by the
values of its knobs. `lathe bench --sweep --json` gives them anew after a kernel has changed.
"""

import json
import re
from pathlib import Path

import pytest

import lathe

RECORD = Path(__file__).with_name("sweeps_h100.jsonl")
SWEEPS = [json.loads(line) for line in RECORD.read_text().splitlines()]
# Each wants another config than its neighbours do, which round to the same power of two of rows.
SHORTFALLS = [
    {"op": "layer_norm", "rows": 1958, "hidden": 1280, "dtype": "bf16"},
    {"op": "layer_norm_backward", "rows": 38, "hidden": 5632, "dtype": "bf16"},
]


def is_close_to_best(sweep):
    config = lathe.explain(target="sm_90", plan_only=True, **sweep["problem"])["config"]
    time = sweep["us"].get(",".join(re.findall(r"=(\d+)", config)), float("inf"))
    return time <= 1.1 * min(sweep["us"].values())


@pytest.mark.parametrize("op", sorted({sweep["problem"]["op"] for sweep in SWEEPS}))
def test_the_choice_is_within_a_tenth_of_the_best(op):
    sweeps = [s for s in SWEEPS if s["problem"]["op"] == op and s["problem"] not in SHORTFALLS]
    assert sweeps and [s["problem"] for s in sweeps if not is_close_to_best(s)] == []


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="the planner is 13% behind here")
@pytest.mark.parametrize("problem", SHORTFALLS, ids=lambda problem: problem["op"])
def test_the_known_shortfalls(problem):
    assert is_close_to_best(next(sweep for sweep in SWEEPS if sweep["problem"] == problem))
