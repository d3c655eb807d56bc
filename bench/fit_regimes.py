"""Fits the norms' tables of regimes to records of sweeps. It needs no GPU.

example:
  python -m bench.fit_regimes bench/norm*_h100.jsonl.xz > ops/norm/regime_tables.inc

Each table is cut into bands of widths, and each band into runs of rows with one recipe. The cuts
give the least total of the sweeps' losses and of a price for each run.
"""

import argparse
from bisect import bisect_left
from collections import defaultdict
from functools import cache
from itertools import groupby, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bench.sweep_record import Problem, Sweep, read

Losses = NDArray[np.float64]

# Each run may cost a kernel's compile, so it must gain as much as 8% on one sweep. At lower
# prices, the tables follow the noise and do worse on sweeps that were held out.
RUN_PRICE = 0.5
MOST_WIDTHS_IN_BAND = 32
UNRECORDED_RATIO = 1.3
# A cluster of 16 needs a second kernel for cards that cannot run it, and up to here gains little.
MOST_PORTABLE_VECTORS = 4000
BARRED_LOSS = 1000

# Where a run may end: the row counts that fill an H100's 132 SMs, or the 115 that large clusters
# reach, with a whole number of blocks each, and those on both sides of a grid of four blocks.
# fmt: off
EDGES = [
    1, 2, 3, 4, 6, 8, 12, 14, 16, 20, 22, 24, 28, 30, 32, 33, 38, 41, 43, 48, 49, 57, 62, 64, 66,
    74, 82, 86, 92, 96, 99, 115, 124, 128, 132, 148, 165, 172, 198, 214, 230, 231, 264, 297, 330,
    345, 363, 396, 462, 512, 528, 594, 660, 726, 792, 924, 1056, 1188, 1320, 1584, 1848, 2112, 2640,
    3168, 3696, 4224, 5280, 6336, 8448, 12672, 16896, 32768, 65536, 131072, 262144,
]
# fmt: on


class Recipe(NamedTuple):
    items: int
    cluster: int
    block_threads: int
    knobs: tuple[int, ...]  # those that are not the layout's


class Regime(NamedTuple):
    most_vectors: int
    most_rows: int | None
    recipe: Recipe


def _recipes(blocks: list[int], knobs: list[tuple[int, ...]]) -> list[Recipe]:
    return [
        Recipe(items, cluster, block, rest)
        for cluster, items, rest in product([1, 2, 4, 8, 16], [1, 2, 3, 4, 6, 8, 16], knobs)
        for block in (blocks if cluster == 1 else [0])
    ]


FORWARD = _recipes([64, 128, 256], [(1,), (0,)])
BACKWARD = _recipes([256, 512], list(product([2, 3], [1, 2, 3, 4])))


def _shape(problem: Problem) -> tuple[int, bool]:
    """The vectors in a row, and whether its ends are peeled."""
    vectors, rest = divmod(problem["hidden"], 4 if problem["dtype"] == "fp32" else 8)
    return (max(vectors - 2, 1), True) if rest else (vectors, False)


def table_name(problem: Problem) -> str:
    features = {
        "Backward": problem["op"].endswith("backward"),
        "Peeled": _shape(problem)[1],
        "Gated": "gate" in problem,
        "Residual": "residual" in problem,
        "Fp32": problem["dtype"] == "fp32",
    }
    kind = "kLayer" if problem["op"].startswith("layer") else "kRms"
    return kind + "".join(name for name, has in features.items() if has)


@cache
def _config_name(recipe: Recipe, vectors: int, peeled: bool) -> str:
    """As layout_by in ops/norm/regimes.cpp has it."""
    threads = max(-(-vectors // (recipe.items * recipe.cluster)), 4 if peeled else 1)
    threads = 1 << (threads - 1).bit_length() if threads < 32 else -(-threads // 32) * 32
    items = -(-vectors // (threads * recipe.cluster))
    rows = max(max(recipe.block_threads, 32) // threads, 1)
    return ",".join(map(str, (threads, items, recipe.cluster, rows, *recipe.knobs)))


def _losses(sweep: Sweep, recipes: list[Recipe]) -> Losses:
    """Grows steeply from 3% behind the best, and jumps near 10%. Long calls count for more."""
    best = min(sweep.us.values())
    shape = _shape(sweep.problem)
    times = [sweep.us.get(_config_name(r, *shape), UNRECORDED_RATIO * best) for r in recipes]
    behind = np.array(times) / best - 1
    weight = min(max(best / 2, 1), 32)
    losses = weight * behind + 10 * np.maximum(behind - 0.03, 0) + 10 * (behind > 0.095)
    barred = [r.cluster > 8 and shape[0] <= MOST_PORTABLE_VECTORS for r in recipes]
    return np.where(barred, BARRED_LOSS, losses)


def _cut_rows(band: Losses) -> tuple[float, list[int]]:
    """The least total for losses by [edge, recipe], and the recipe that it has at each edge."""
    totals = [band[0] + RUN_PRICE]
    for losses in band[1:]:
        totals.append(np.minimum(totals[-1], totals[-1].min() + RUN_PRICE) + losses)
    chosen = [int(totals[-1].argmin())]
    for before in reversed(totals[:-1]):
        # Edges with no sweep go to the run above them.
        stays = before[chosen[-1]] <= before.min() + RUN_PRICE + 1e-9
        chosen.append(chosen[-1] if stays else int(before.argmin()))
    return float(totals[-1].min()), chosen[::-1]


def _reach(widths: list[int], index: int) -> int:
    """Up to the end of its warp, a recipe lays a wider row out as it does the swept one."""
    end = -(-widths[index] // 32) * 32 if widths[index] > 32 else widths[index]
    return min([end, *(following - 1 for following in widths[index + 1 : index + 2])])


def fit(sweeps: list[Sweep], recipes: list[Recipe]) -> list[Regime]:
    widths = sorted({_shape(sweep.problem)[0] for sweep in sweeps})
    losses = np.zeros((len(widths), len(EDGES) + 1, len(recipes)))
    for sweep in sweeps:
        width = widths.index(_shape(sweep.problem)[0])
        losses[width, bisect_left(EDGES, sweep.problem["rows"])] += _losses(sweep, recipes)

    # The best table for the first so many widths, and its total.
    tables: list[tuple[float, list[Regime]]] = [(0, [])]
    for end in range(1, len(widths) + 1):
        options = []
        for start in range(max(end - MOST_WIDTHS_IN_BAND, 0), end):
            total, chosen = _cut_rows(losses[start:end].sum(0))
            options.append((round(tables[start][0] + total, 9), start, chosen))
        total, start, chosen = min(options)
        runs = [
            Regime(_reach(widths, end - 1), edge, recipes[recipe])
            for edge, recipe, following in zip(
                [*EDGES, None], chosen, [*chosen[1:], None], strict=True
            )
            if recipe != following
        ]
        tables.append((total, tables[start][1] + runs))
    return tables[-1][1]


def _entry(regime: Regime) -> str:
    recipe = regime.recipe
    fields = (regime.most_vectors, regime.most_rows or "kAny", *recipe[:3], *recipe.knobs)
    return "{" + ", ".join(map(str, fields)) + "},"


def table_source(name: str, sweeps: list[Sweep]) -> str:
    backward = "Backward" in name
    regimes = fit(sweeps, BACKWARD if backward else FORWARD)
    bands = [" ".join(map(_entry, band)) for _, band in groupby(regimes, lambda r: r.most_vectors)]
    kind = "BackwardRegime" if backward else "ForwardRegime"
    return "\n    ".join([f"constexpr {kind} {name}[]{{", *bands]) + "\n};\n"


def by_table(sweeps: list[Sweep]) -> dict[str, list[Sweep]]:
    tables = defaultdict(list)
    for sweep in sweeps:
        if "_norm" in sweep.problem["op"]:
            tables[table_name(sweep.problem)].append(sweep)
    return dict(sorted(tables.items()))


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m bench.fit_regimes",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("records", nargs="+", type=Path)
    tables = by_table([sweep for path in parser.parse_args().records for sweep in read(path)])
    print("// Written by bench/fit_regimes.py. A line holds the regimes of one band of widths.")
    for name, sweeps in tables.items():
        print("\n" + table_source(name, sweeps), end="")


if __name__ == "__main__":
    main()
