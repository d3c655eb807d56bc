"""Gradients under autograd. The ops named train time the forward pass too.

Shapes are those of the forward ops. Every input gets its gradient.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor
from torch.nn import functional

import lathe
from bench import mhc
from bench.case import Call, Case, Family, Inputs, sizes_of
from bench.delta import WIDTH, convolve
from bench.packed import EPS, Batch, batch_of, widened
from bench.rule_peers import ROWS, Rule, peers_for

_SHAPES = {
    "gated_delta_train": ["1x8192x32", "8x2048x32"],
    "kda_train": ["1x8192x32", "8x2048x32"],
    "causal_conv1d_backward": ["1x8192x8192"],
    "gated_rms_norm_backward": ["262144x128"],
    "mhc_fused_backward": ["4096x4096"],
}
# From the inputs to the outputs, whose gradients are among the inputs as d0, d1 and so on.
Forward = Callable[[Inputs], Sequence[Tensor]]


def _gradients(forward: Forward, trains: bool, given: Inputs) -> Call:
    incoming = [given[name] for name in given if name[1:].isdigit()]
    leaves = {n: x.detach().requires_grad_() for n, x in given.items() if not n[1:].isdigit()}
    if trains:
        return lambda: torch.autograd.grad(forward(leaves), [*leaves.values()], incoming)
    outputs = forward(leaves)
    return partial(torch.autograd.grad, outputs, [*leaves.values()], incoming, retain_graph=True)


def _case(
    op: str, shape: str, problem: dict[str, object], draw: Callable[[], Inputs], **ways: Forward
) -> Case:
    """The way named `exact` gets float64, and the others are the contenders."""
    bound = {name: partial(_gradients, way, op.endswith("_train")) for name, way in ways.items()}
    exact = bound.pop("exact")
    return Case(op, shape, problem, draw, lambda given: exact(widened(given))(), {**bound})


def _rule_case(op: str, shape: str, dtype: str) -> Case:
    batch: Batch = batch_of(op, shape, dtype)

    def draw() -> Inputs:
        given = batch.with_parts(batch.draw())
        del given["state"]
        return given | {"d0": torch.randn_like(given["v"])}

    def exact(given: Inputs) -> Sequence[Tensor]:
        x = torch.cat([given[name] for name in "qkv"], 1).flatten(1)
        state = x.new_zeros(len(batch.lengths), batch.heads, *[given["q"].shape[-1]] * 2)
        return batch.exact(given | {"x": x, "state": state})[:1]

    def ours(given: Inputs) -> Sequence[Tensor]:
        rows = itemgetter(*ROWS)(batch.dense(given))
        return [lathe.gated_delta_prefill(*rows, **batch.rule_options(given)).flatten(0, 1)]

    def theirs(rule: Rule, given: Inputs) -> Sequence[Tensor]:
        return [rule(batch.dense(given))[0].flatten(0, 1)]

    peers = {name: partial(theirs, rule) for name, rule in peers_for(batch.by_channel).items()}
    problem = batch.problem("gated_delta_backward")
    case = _case(op, shape, problem, draw, exact=exact, lathe=ours, **peers)
    return replace(case, forward_problem=batch.problem("gated_delta_prefill"))


def _conv_case(op: str, shape: str, dtype: str) -> Case:
    sizes = sizes_of(op, shape, "SEQUENCESxLENGTHxCHANNELS")
    normal = partial(torch.randn, device="cuda", dtype=getattr(torch, dtype))
    problem = dict(zip(("sequences", "length", "channels"), sizes, strict=True))
    return _case(
        op,
        shape,
        {"op": op, **problem, "dtype": dtype, "silu": True},
        lambda: {"x": normal(sizes), "weight": normal(sizes[2], WIDTH), "d0": normal(sizes)},
        exact=lambda g: convolve(g["x"], g["weight"], g["x"].new_zeros(*sizes[::2], WIDTH - 1))[:1],
        lathe=lambda g: [lathe.causal_conv1d(g["x"], g["weight"], silu=True)],
    )


def _norm_case(op: str, shape: str, dtype: str) -> Case:
    rows, hidden = sizes_of(op, shape, "ROWSxCOLUMNS")
    normal = partial(torch.randn, device="cuda", dtype=getattr(torch, dtype))
    return _case(
        op,
        shape,
        {"op": "rms_norm_backward", "rows": rows, "hidden": hidden, "dtype": dtype, "gate": "silu"},
        lambda: {name: normal(rows, hidden) for name in ("x", "z", "d0")} | {"w": normal(hidden)},
        exact=lambda g: [
            functional.rms_norm(g["x"], [hidden], g["w"], EPS) * functional.silu(g["z"])
        ],
        lathe=lambda g: [lathe.rms_norm(g["x"], g["w"], EPS, gate=g["z"])],
    )


def _draw_mhc(tokens: int, hidden: int, dtype: torch.dtype) -> Inputs:
    """With the outputs' gradients. That of post follows post: were all of them random, the three
    sums in the gradient of scale could cancel by chance, and any 16-bit result would then fail."""
    given = mhc.draw(tokens, hidden, dtype)
    outputs = mhc.boundary(**given)
    incoming = {f"d{i}": torch.randn_like(output) for i, output in enumerate(outputs)}
    return given | incoming | {"d1": outputs[1] - outputs[1].mean(0)}


def _mhc_case(op: str, shape: str, dtype: str) -> Case:
    tokens, hidden = sizes_of(op, shape, "TOKENSxHIDDEN")
    return _case(
        op,
        shape,
        {"op": op, "tokens": tokens, "hidden": hidden, "dtype": dtype},
        partial(_draw_mhc, tokens, hidden, getattr(torch, dtype)),
        exact=lambda given: mhc.boundary(**given),
        lathe=lambda given: lathe.mhc_fused(*given.values()),
        tilekernels=mhc.by_tilekernels,
    )


def _make_case(op: str, shape: str, dtype: str) -> Case:
    makers = {"causal": _conv_case, "gated_rms": _norm_case, "mhc": _mhc_case, "": _rule_case}
    return next(make for start, make in makers.items() if op.startswith(start))(op, shape, dtype)


FAMILY = Family(_SHAPES, _make_case)
