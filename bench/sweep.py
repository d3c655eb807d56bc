"""Measures how far the chosen config is from the best, on problems that are drawn at random.

example:
  python -m bench.sweep --seed 1 --count 110
"""

import argparse
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import lathe

Problem = dict[str, Any]

# Of public models, and of their shards under tensor parallelism.
# fmt: off
WIDTHS = [
    128, 256, 512, 768, 896, 1024, 1152, 1280, 1536, 1600, 2048, 2304, 2560, 2816, 2880, 3072, 3584,
    3840, 4096, 4608, 5120, 5376, 6144, 6656, 7168, 8192, 12288, 16384,
]
# fmt: on
HEADS = [(2, 4), (4, 8), (4, 12), (8, 16), (8, 24), (8, 32), (16, 16), (16, 32), (16, 48), (16, 64)]
CHANNELS = [1024, 2048, 3072, 4096, 6144, 8192, 10240, 12288]
MHC_WIDTHS = [1024, 1536, 2048, 2560, 3072, 3584, 4096, 5120, 6144, 7168, 8192]
VOCABULARIES = [32000, 50257, 65536, 100352, 128256, 201088]


def _count(draw: random.Random, most: int, least: int = 1) -> int:
    """Each doubling is as likely as any other."""
    return int(math.exp(draw.uniform(math.log(least), math.log(most + 1))))


def _norm(op: str, draw: random.Random, **options: bool) -> Problem:
    hidden = draw.choice(WIDTHS)
    return {"op": op, "rows": _count(draw, (1 << 25) // hidden), "hidden": hidden, **options}


def _other_norm(draw: random.Random) -> Problem:
    """With an option or a width that few models have."""
    op = draw.choice(["rms_norm", "layer_norm", "rms_norm_backward", "layer_norm_backward"])
    fused: Problem = {"gate": "silu"} if op == "rms_norm" else {"residual": True}
    problem = _norm(op, draw)
    hidden = problem["hidden"]
    changes: list[Problem] = [fused, {"dtype": "fp32"}, {"hidden": hidden + draw.randint(1, 127)}]
    return problem | draw.choice(changes)


def _heads(draw: random.Random) -> Problem:
    key_heads, value_heads = draw.choice(HEADS)
    return {"key_heads": key_heads, "value_heads": value_heads, "key_dim": 128, "value_dim": 128}


def _prompts(draw: random.Random) -> Problem:
    sequences = _count(draw, 16)
    return {"sequences": sequences, "length": _count(draw, 8192 // sequences, 32)}


def _decode(draw: random.Random) -> Problem:
    return {"op": "gated_delta_decode", "sequences": _count(draw, 128), "length": 1, **_heads(draw)}


def _prefill(draw: random.Random) -> Problem:
    return {"op": "gated_delta_prefill", **_prompts(draw), **_heads(draw)}


def _conv(draw: random.Random) -> Problem:
    batch = draw.choice([_prompts(draw), {"sequences": _count(draw, 256), "length": 1}])
    return {"op": "causal_conv1d", **batch, "channels": draw.choice(CHANNELS), "silu": True}


def _mhc(draw: random.Random) -> Problem:
    return {"op": "mhc_fused", "tokens": _count(draw, 4096), "hidden": draw.choice(MHC_WIDTHS)}


def _beam(draw: random.Random) -> Problem:
    search = {"beams": draw.choice([2, 4, 5, 8]), "vocabulary": draw.choice(VOCABULARIES)}
    return {"op": "beam_step", "requests": _count(draw, 32), **search, "dtype": "fp16"}


KINDS: dict[str, Callable[[random.Random], Problem]] = {
    "rms_norm": partial(_norm, "rms_norm"),
    "add_rms_norm": partial(_norm, "rms_norm", residual=True),
    "layer_norm": partial(_norm, "layer_norm"),
    "rms_norm_backward": partial(_norm, "rms_norm_backward"),
    "layer_norm_backward": partial(_norm, "layer_norm_backward"),
    "other norms": _other_norm,
    "gated_delta_decode": _decode,
    "gated_delta_prefill": _prefill,
    "causal_conv1d": _conv,
    "mhc_fused": _mhc,
    "beam_step": _beam,
}


class Ratios(NamedTuple):
    """Times over that of the best config."""

    served: float
    rule: float


def draw_problems(seed: int, count: int) -> list[tuple[str, Problem]]:
    """Of each kind in turn, with the kind's name."""
    draw = random.Random(seed)
    return [(kind, {"dtype": "bf16"} | KINDS[kind](draw)) for kind in islice(cycle(KINDS), count)]


def measure(problem: Problem) -> Ratios:
    report = lathe.bench(sweep=True, **problem)
    if wrong := [result["config"] for result in report["sweep"] if not result["correct"]]:
        raise RuntimeError(f"{problem} has wrong results with {wrong}")
    times = {
        result["config"]: result.get("after_producer_us", result["us"])
        for result in report["sweep"]
    }
    rule = lathe.explain(plan_only=True, **problem)["configs"][0]
    best = min(times.values())
    return Ratios(times[report["config"]] / best, times[rule] / best)


def summary(measured: dict[str, list[Ratios]]) -> str:
    """How far behind the best they are, as a geometric mean and at worst."""
    lines = [f"{'':20} problems  served   worst    rule   worst"]
    everything = [ratios for values in measured.values() for ratios in values]
    for kind, values in [*measured.items(), ("all", everything)]:
        columns = "".join(
            f"{statistics.geometric_mean(column) - 1:8.1%}{max(column) - 1:8.1%}"
            for column in zip(*values, strict=True)
        )
        lines.append(f"{kind:20} {len(values):8}{columns}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m bench.sweep",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=110)
    options = parser.parse_args()
    if options.count < 1:
        parser.error("--count must be at least 1")
    measured = defaultdict(list)
    for kind, problem in draw_problems(options.seed, options.count):
        try:
            measured[kind].append(measure(problem))
        except lathe.Error as error:
            parser.exit(1, f"{parser.prog}: {error}\n")
    print(summary(measured))


if __name__ == "__main__":
    main()
