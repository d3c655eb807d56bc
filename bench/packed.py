"""The delta rule as engines call it: on packed rows, with raw gates and the L2 norm.

Shapes are as in delta.py. The ops named kda have a bounded decay for each channel, and as many key
heads as value heads. The ragged batches have names for shapes, and ready gates and keys.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import lathe
from bench.case import Call, Case, Family, Inputs, sizes_of
from bench.delta import SIZE, WIDTH, convolve, exact_rule, key_heads_for, pooled
from bench.rule_peers import BOUND, ROWS, Rule, log_alpha, peers_for, starts_of, unit

EPS = 1e-6
_RAGGED = {
    "ragged5": [9011, 3712, 2203, 1100, 358],
    "ragged12": [4410, 2790, 2155, 1730, 1402, 1108, 871, 655, 509, 377, 244, 133],
    "mixed": [*[1] * 63, 4096],
}
_SHAPES = {
    "gated_delta_prefill_raw": ["1x256x32", "1x2048x32", "1x8192x32", "8x2048x32"],
    "gated_delta_prefill_ragged": [*_RAGGED],
    "gated_delta_prefill_layer": ["1x8192x32", "8x2048x32"],
    "kda_decode": ["1x1x32", "16x1x32", "256x1x32"],
    "kda_layer": ["1x1x32", "64x1x32"],
    "kda_prefill": ["1x2048x32", "1x8192x32", "8x2048x32", "64x128x32", "1x8192x96"],
}


@dataclass(frozen=True)
class Batch:
    lengths: list[int]
    heads: int
    dtype: str
    by_channel: bool = False
    is_raw: bool = True

    @property
    def key_heads(self) -> int:
        return self.heads if self.by_channel else key_heads_for(self.heads)

    def problem(self, op: str) -> dict[str, object]:
        count = len(self.lengths)
        sizes = {"key_heads": self.key_heads, "value_heads": self.heads, "sequences": count}
        sizes |= {"key_dim": SIZE, "value_dim": SIZE, "length": round(sum(self.lengths) / count)}
        return {"op": op, **sizes, "dtype": self.dtype, "channel_decay": self.by_channel}

    def parts(self, rows: Tensor) -> list[Tensor]:
        """q, k and v."""
        heads = rows.unflatten(-1, (-1, SIZE))  # type: ignore[no-untyped-call]
        return [*heads.split([self.key_heads, self.key_heads, self.heads], -2)]

    def draw(self, whole_layer: bool = False) -> Inputs:
        """The decay is weak, so no part of a sequence can be left out."""
        count, tokens, heads = len(self.lengths), sum(self.lengths), self.heads
        normal = partial(torch.randn, device="cuda", dtype=getattr(torch, self.dtype))
        full, uniform = partial(torch.full, device="cuda"), partial(torch.rand, device="cuda")
        decays = (heads, SIZE) if self.by_channel else (heads,)
        channels = (2 * self.key_heads + heads) * SIZE
        given = {"x": normal(tokens, channels), "state": normal(count, heads, SIZE, SIZE).float()}
        if not self.is_raw:
            keys = self.parts(given["x"])[1]
            keys.copy_(functional.normalize(keys.float(), dim=-1))
            return given | {"g": -0.01 * uniform(tokens, heads), "beta": uniform(tokens, heads)}
        given |= {"g": normal(tokens, *decays), "beta": normal(tokens, heads)}
        given["A_log"] = full([heads], 0.0 if self.by_channel else -5.0)
        given["dt_bias"] = full(decays, -7.0 if self.by_channel else 0.0)
        if whole_layer:
            given |= {"z": normal(tokens, heads, SIZE), "norm_weight": normal(SIZE)}
            given["conv_weight"] = normal(channels, WIDTH) / 2
            given["windows"] = normal(count, WIDTH - 1, channels).mT
        return given

    def options(self, given: Inputs) -> dict[str, Any]:
        """Those that the rule and the layer share."""
        options: dict[str, Any] = {name: given.get(name) for name in ("A_log", "dt_bias")}
        return options | ({"lower_bound": BOUND} if self.by_channel else {})

    def packing(self) -> dict[str, Any]:
        return {"cu_seqlens": starts_of(tuple(self.lengths))} if max(self.lengths) > 1 else {}

    def dense(self, given: Inputs) -> Inputs:
        """With two token axes. Unequal lengths are one row of them, with their starts."""
        is_even = len(set(self.lengths)) == 1
        axes = (len(self.lengths) if is_even else 1, -1)
        rows = {name: torch.unflatten(given[name], 0, axes) for name in ROWS}
        return given | rows | ({} if is_even else self.packing())

    def with_parts(self, given: Inputs) -> Inputs:
        """With a contiguous q, k and v in place of x."""
        parts = zip("qkv", (part.contiguous() for part in self.parts(given["x"])), strict=True)
        return {name: x for name, x in given.items() if name != "x"} | dict(parts)

    def rule_options(self, given: Inputs) -> dict[str, Any]:
        form = "bounded" if self.by_channel else "raw" if self.is_raw else "log"
        return self.options(given) | {"gate_form": form, "l2norm": self.is_raw}

    def exact(self, given: Inputs) -> tuple[Tensor, Tensor]:
        """The output and the final states, from inputs in float64."""
        q, k, v = self.parts(given["x"])
        g, beta = given["g"], given["beta"]
        if self.is_raw:
            q, k = unit(q), unit(k)
            g, beta = log_alpha(g, given["A_log"], given["dt_bias"]), beta.sigmoid()

        def run(first: int, count: int, tokens: slice) -> tuple[Tensor, Tensor]:
            rows = [torch.unflatten(x[tokens], 0, (count, -1)) for x in (q, k, v, g, beta)]
            qs, ks, vs, gs, betas = rows
            return exact_rule(qs, ks, vs, gs, betas, given["state"][first : first + count])

        if len(set(self.lengths)) == 1:
            out, final = run(0, len(self.lengths), slice(None))
            return out.flatten(0, 1), final
        spans = enumerate(pairwise([0, *accumulate(self.lengths)]))
        results = [run(n, 1, slice(start, end)) for n, (start, end) in spans]
        return torch.cat([out[0] for out, _ in results]), torch.cat([last for _, last in results])


def widened(given: Inputs) -> Inputs:
    return {name: tensor.double() for name, tensor in given.items()}


def _rule_by_lathe(batch: Batch, op: str, given: Inputs) -> Call:
    states, final = pooled(given["state"])
    inputs = (*batch.parts(given["x"]), given["g"], given["beta"])
    run = partial(
        getattr(lathe, op), *inputs, **batch.rule_options(given), **batch.packing(), **states
    )
    return lambda: (run(), final)


def _rule_by_peer(batch: Batch, rule: Rule, given: Inputs) -> Call:
    """It is spared the copies of the packed rows."""
    inputs = batch.dense(batch.with_parts(given))

    def run() -> Sequence[Tensor]:
        out, state = rule(inputs)
        return out.flatten(0, 1), state

    return run


def _layer_by_lathe(batch: Batch, given: Inputs) -> Call:
    states, final = pooled(given["state"])
    options = batch.options(given)
    options |= {name: given[name] for name in ("conv_weight", "norm_weight")}
    options |= {"windows": pooled(given["windows"])[0]["pool"], **states, **batch.packing()}
    options["gate_mode"] = "sigmoid" if batch.by_channel else "silu"
    x, z, g, beta = (given[name] for name in ("x", "z", "g", "beta"))
    return lambda: (lathe.gated_delta_layer(x, z, g, beta, **options), final)


def _exact_layer(batch: Batch, given: Inputs) -> Sequence[Tensor]:
    """Rounded where the separate ops round."""
    wide, kind = widened(given), given["x"].dtype
    rows = wide["x"].view(len(batch.lengths), batch.lengths[0], -1)
    rows = convolve(rows, wide["conv_weight"], wide["windows"])[0].flatten(0, 1)
    out, state = batch.exact(wide | {"x": rows.to(kind).double()})
    normed = functional.rms_norm(out.to(kind).double(), [SIZE], wide["norm_weight"], EPS)
    return normed * (wide["z"].sigmoid() if batch.by_channel else functional.silu(wide["z"])), state


def batch_of(op: str, shape: str, dtype: str) -> Batch:
    if op.endswith("_ragged"):
        if shape not in _RAGGED:
            raise ValueError(f"the shapes of {op} are {', '.join(_RAGGED)}; got {shape!r}")
        return Batch(_RAGGED[shape], 32, dtype, is_raw=False)
    sequences, length, heads = sizes_of(op, shape, "SEQUENCESxLENGTHxHEADS")
    return Batch([length] * sequences, heads, dtype, by_channel=op.startswith("kda"))


def _make_case(op: str, shape: str, dtype: str) -> Case:
    batch = batch_of(op, shape, dtype)
    if op.endswith("_layer"):
        exact, bind = partial(_exact_layer, batch), partial(_layer_by_lathe, batch)
        problem = batch.problem("gated_delta_layer")
        return Case(op, shape, problem, partial(batch.draw, True), exact, {"lathe": bind})
    rule = "gated_delta_decode" if op.endswith("_decode") else "gated_delta_prefill"
    peers = {n: partial(_rule_by_peer, batch, p) for n, p in peers_for(batch.by_channel).items()}
    return Case(
        op,
        shape,
        batch.problem(rule),
        batch.draw,
        lambda given: batch.exact(widened(given)),
        {"lathe": partial(_rule_by_lathe, batch, rule), **peers},
    )


FAMILY = Family(_SHAPES, _make_case)
