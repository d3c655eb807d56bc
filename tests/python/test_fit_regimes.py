"""The fit of the norms' regimes, and the tables that it wrote."""

import subprocess
import sys
from pathlib import Path

from bench import fit_regimes
from bench.fit_regimes import FORWARD, Recipe, Regime
from bench.sweep_record import RECORDS, Sweep

ROOT = Path(__file__).parents[2]
NARROW, WIDE = Recipe(4, 1, 64, (1,)), Recipe(2, 1, 64, (1,))


def sweep_of(rows, narrow_us, wide_us):
    problem = {"op": "rms_norm", "rows": rows, "hidden": 4096, "dtype": "bf16"}
    return Sweep(problem, {"128,4,1,1,1": narrow_us, "256,2,1,1,1": wide_us})


def test_a_run_of_rows_ends_where_another_recipe_wins():
    sweeps = [sweep_of(120, 2.4, 2), sweep_of(132, 2.4, 2), sweep_of(133, 2, 2.4)]
    assert fit_regimes.fit(sweeps, FORWARD) == [Regime(512, 132, WIDE), Regime(512, None, NARROW)]


def test_a_small_gain_is_not_worth_another_kernel():
    sweeps = [sweep_of(132, 2.02, 2), sweep_of(133, 2, 2.4)]
    assert fit_regimes.fit(sweeps, FORWARD) == [Regime(512, None, NARROW)]


def test_a_band_reaches_to_the_end_of_its_warp():
    problem = {"op": "rms_norm", "rows": 1, "hidden": 8 * 500, "dtype": "bf16"}
    sweeps = [Sweep(problem, {"256,2,1,1,1": 2})]
    assert fit_regimes.fit(sweeps, FORWARD) == [Regime(512, None, WIDE)]


def test_the_tables_are_those_of_the_record():
    records = RECORDS["norm_many_streams"], RECORDS["norm"]
    command = [sys.executable, "-m", "bench.fit_regimes", *records]
    written = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert written == (ROOT / "ops/norm/regime_tables.inc").read_text()
