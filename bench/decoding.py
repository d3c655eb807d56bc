"""The whole delta-rule layer in one launch, and replay. Shapes are as in delta.py.

Replay has rings of 16 whose cursors differ, so one call costs the mean of a whole ring. With a
length above 1, its tokens are drafts. Its peer is decode without replay.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import lathe
from bench.case import Call, Case, Family, Inputs, sizes_of
from bench.delta import SIZE, WIDTH, convolve, exact_rule, pooled, rule_case

RING = 16
EPS = 1e-6
_SHAPES = {
    "gated_delta_layer": ["1x1x32", "4x1x32", "16x1x32", "64x1x32", "256x1x32"],
    "gated_delta_replay": ["16x1x32", "64x1x32", "256x1x32", "16x4x32", "64x4x32"],
}


def _heads_of(row: Tensor, heads: int) -> list[Tensor]:
    keys = (row.shape[-1] - heads * SIZE) // 2
    return [
        part.view(*row.shape[:2], -1, SIZE)
        for part in row.split_with_sizes([keys, keys, heads * SIZE], -1)
    ]


def _layer_in_float64(given: Inputs) -> Sequence[Tensor]:
    """Rounded where the separate ops round."""
    wide, kind = {name: tensor.double() for name, tensor in given.items()}, given["x"].dtype
    row = convolve(wide["x"], wide["conv_weight"], wide["windows"])[0].to(kind).double()
    q, k, v = _heads_of(row, len(given["A_log"]))
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    g = -wide["A_log"].exp() * functional.softplus(wide["g"])
    out, state = exact_rule(q, k, v, g, wide["beta"].sigmoid(), wide["state"])
    normed = functional.rms_norm(out.to(kind).double(), [SIZE], wide["norm_weight"], EPS)
    return normed * functional.silu(wide["z"]), state


def _layer_by_lathe(inputs: Inputs) -> Call:
    states, final = pooled(inputs["state"])
    x, z, g, beta = (inputs[name] for name in ("x", "z", "g", "beta"))
    weights: dict[str, Any] = {key: inputs[key] for key in ("conv_weight", "A_log", "norm_weight")}
    windows = pooled(inputs["windows"])[0]["pool"]
    run = partial(lathe.gated_delta_layer, x, z, g, beta, windows=windows, **weights, **states)
    return lambda: (run(), final)


def _layer_by_three_ops(inputs: Inputs) -> Call:
    (states, final), (windows, _) = pooled(inputs["state"]), pooled(inputs["windows"])
    gates: dict[str, Any] = {"gate_form": "raw", "A_log": inputs["A_log"], "l2norm": True}

    def run() -> tuple[Tensor, Tensor]:
        row = lathe.causal_conv1d(inputs["x"], inputs["conv_weight"], silu=True, **windows)
        q, k, v = _heads_of(row, len(inputs["A_log"]))
        out = lathe.gated_delta_decode(q, k, v, inputs["g"], inputs["beta"], **gates, **states)
        return lathe.rms_norm(out, inputs["norm_weight"], EPS, gate=inputs["z"]), final

    return run


def _layer_case(op: str, shape: str, dtype: str, sequences: int, length: int, heads: int) -> Case:
    problem = rule_case(op, shape, dtype, sequences, length, heads).problem
    channels = (2 * int(str(problem["key_heads"])) + heads) * SIZE
    normal = partial(torch.randn, device="cuda", dtype=getattr(torch, dtype))

    def make_inputs() -> Inputs:
        return {
            "x": normal(sequences, length, channels),
            "z": normal(sequences, length, heads, SIZE),
            "g": normal(sequences, length, heads),
            "beta": normal(sequences, length, heads),
            "conv_weight": normal(channels, WIDTH) / 2,
            "A_log": normal(heads).float() - 4,
            "norm_weight": normal(SIZE),
            "windows": normal(sequences, WIDTH - 1, channels).mT,
            "state": normal(sequences, heads, SIZE, SIZE, dtype=torch.float32),
        }

    return Case(
        op,
        shape,
        problem,
        make_inputs,
        _layer_in_float64,
        {"lathe": _layer_by_lathe, "plain": _layer_by_three_ops},
    )


def _decode(inputs: Inputs, **states: Any) -> Tensor:
    q, k, v, g, beta = (inputs[name] for name in ("q", "k", "v", "g", "beta"))
    return lathe.gated_delta_decode(q, k, v, g, beta, l2norm=True, **states)


def _by_replay(inputs: Inputs) -> Call:
    sequences, length = inputs["q"].shape[:2]
    rings = {name: inputs[name] for name in ("ring_k", "ring_u", "ring_g", "cursors")}
    rings["ring_indices"] = torch.arange(sequences, device="cuda", dtype=torch.int32)
    rings["ring_starts"] = torch.zeros_like(rings["cursors"])
    options = {"ring_length": RING, "ring_drafts": length > 1, **pooled(inputs["stored"])[0]}
    return lambda: (_decode(inputs, **rings, **options),)


def _without_replay(inputs: Inputs) -> Call:
    states, length = pooled(inputs["state"])[0], inputs["q"].shape[1]
    if length > 1:
        slots, *sizes = inputs["state"].shape
        states["draft_pool"] = inputs["state"].new_empty(slots, length, *sizes)
        states["write_indices"] = states["indices"]
    return lambda: (_decode(inputs, **states),)


def _with_records(inputs: Inputs) -> Inputs:
    """Makes its state that of an older one with some records."""
    (sequences, length, key_heads, _), heads = inputs["k"].shape, inputs["v"].shape[2]
    drafts, normal = int(length > 1), partial(torch.randn, sequences, device="cuda")
    rows = RING + drafts * length
    k, u = functional.normalize(normal(key_heads, rows, SIZE), dim=-1), normal(heads, rows, SIZE)
    g = -0.005 * normal(heads, rows).abs()
    cursors = 7 * torch.arange(1, sequences + 1, device="cuda", dtype=torch.int32) % RING + drafts
    state, keys = inputs["state"], k.repeat_interleave(heads // key_heads, 1)
    for j in range(RING):
        after = g[:, :, j, None, None].exp() * state + u[:, :, j, :, None] * keys[:, :, j, None]
        state = torch.where(cursors[:, None, None, None] > j, after, state)
    rings = {"ring_k": k, "ring_u": u, "ring_g": g, "cursors": cursors}
    return inputs | rings | {"stored": inputs["state"], "state": state}


def _replay_case(op: str, shape: str, dtype: str, *sizes: int) -> Case:
    plain = rule_case("gated_delta_decode", shape, dtype, *sizes)
    return replace(
        plain,
        op=op,
        problem=plain.problem | {"record_dtype": "fp32"},
        make_inputs=lambda: _with_records(plain.make_inputs()),
        reference=lambda inputs: plain.reference(inputs)[:1],
        contenders={"lathe": _by_replay, "plain": _without_replay},
    )


def _make_case(op: str, shape: str, dtype: str) -> Case:
    sequences, length, heads = sizes_of(op, shape, "SEQUENCESxLENGTHxHEADS")
    make = _layer_case if op == "gated_delta_layer" else _replay_case
    return make(op, shape, dtype, sequences, length, heads)


FAMILY = Family(_SHAPES, _make_case)
