"""Manifold-constrained hyper-connections, for PyTorch tensors and other DLPack arrays.

The names are the fields of the C API, which docs/mhc.md describes. `residual` is [tokens...,
streams, hidden]. Outputs are allocated unless they are given, and returned.
"""

from __future__ import annotations

from typing import Any, TypeVar, cast

from lathe import _inference
from lathe._launchers import launcher_for
from lathe.errors import ArgumentError, nonzero

Array = TypeVar("Array")

# Which of residual_out, post_out, comb_out and out each op has.
_OUTPUTS = {"mhc_pre": (1, 2, 3), "mhc_post": (0,), "mhc_fused": (0, 1, 2, 3), "mhc_head": (3,)}


def _run(
    op: str, stream: int | None, inputs: tuple[Any, ...], given: tuple[Any, ...], *options: Any
) -> Any:
    outputs = _inference.eagerly(op, stream, *inputs, *given, *options)
    if outputs is not None:
        return outputs
    residual, outputs = inputs[0], [*given]
    launcher = launcher_for(op, "residual", residual, stream)
    if len(residual.shape) < 2:
        raise ArgumentError(f"{op}: residual must have the axes [tokens..., streams, hidden]")
    *tokens, streams, hidden = residual.shape
    shapes = [(streams, hidden), (streams,), (streams, streams), (hidden,)]
    for i in _OUTPUTS[op]:
        if outputs[i] is None:
            dtype = "float32" if i in (1, 2) else None
            outputs[i] = launcher.empty(residual, (*tokens, *shapes[i]), dtype)
    _inference.run(launcher, op, *inputs, *outputs, *options)
    return outputs


def _sinkhorn(post_mult: float, iterations: int) -> tuple[float, int]:
    return nonzero("post_mult", post_mult), nonzero("sinkhorn_iters", iterations)


def mhc_pre(
    residual: Array,
    fn: Array,
    base: Array,
    scale: Array,
    weight: Array | None = None,
    *,
    rms_eps: float = 1e-6,
    pre_eps: float = 1e-6,
    sinkhorn_eps: float = 1e-6,
    norm_eps: float = 1e-6,
    post_mult: float = 2.0,
    sinkhorn_iters: int = 20,
    post_out: Array | None = None,
    comb_out: Array | None = None,
    out: Array | None = None,
    batch_invariant: bool = False,
    workspace: Array | None = None,
    config: str | None = None,
    stream: int | None = None,
) -> tuple[Array, Array, Array]:
    """Returns post, comb and the sub-layer's input, which `weight` puts through an RMSNorm."""
    outputs = _run(
        "mhc_pre", stream, (residual, None, None, None, fn, base, scale, weight),
        (None, post_out, comb_out, out), rms_eps, pre_eps, sinkhorn_eps, norm_eps,
        *_sinkhorn(post_mult, sinkhorn_iters), batch_invariant, config, workspace,
    )  # fmt: skip
    return outputs[1], outputs[2], outputs[3]


def mhc_post(
    residual: Array,
    x: Array,
    post: Array,
    comb: Array,
    *,
    residual_out: Array | None = None,
    stream: int | None = None,
) -> Array:
    """Returns the new streams: post[d] x + the sum over s of comb[s][d] residual[s]."""
    outputs = _run(
        "mhc_post", stream, (residual, x, post, comb, None, None, None, None),
        (residual_out, None, None, None), 0.0, 0.0, 0.0, 0.0, 0.0, 0, False, None, None,
    )  # fmt: skip
    return cast("Array", outputs[0])


def mhc_fused(
    residual: Array,
    x: Array,
    post: Array,
    comb: Array,
    fn: Array,
    base: Array,
    scale: Array,
    weight: Array | None = None,
    *,
    rms_eps: float = 1e-6,
    pre_eps: float = 1e-6,
    sinkhorn_eps: float = 1e-6,
    norm_eps: float = 1e-6,
    post_mult: float = 2.0,
    sinkhorn_iters: int = 20,
    residual_out: Array | None = None,
    post_out: Array | None = None,
    comb_out: Array | None = None,
    out: Array | None = None,
    batch_invariant: bool = False,
    workspace: Array | None = None,
    config: str | None = None,
    stream: int | None = None,
) -> tuple[Array, Array, Array, Array]:
    """`mhc_post`, and `mhc_pre` on its result. Returns the new streams, post, comb and input."""
    outputs = _run(
        "mhc_fused", stream, (residual, x, post, comb, fn, base, scale, weight),
        (residual_out, post_out, comb_out, out), rms_eps, pre_eps, sinkhorn_eps, norm_eps,
        *_sinkhorn(post_mult, sinkhorn_iters), batch_invariant, config, workspace,
    )  # fmt: skip
    return outputs[0], outputs[1], outputs[2], outputs[3]


def mhc_head(
    residual: Array,
    fn: Array,
    base: Array,
    scale: Array,
    weight: Array | None = None,
    *,
    rms_eps: float = 1e-6,
    pre_eps: float = 1e-6,
    norm_eps: float = 1e-6,
    out: Array | None = None,
    batch_invariant: bool = False,
    workspace: Array | None = None,
    config: str | None = None,
    stream: int | None = None,
) -> Array:
    """Collapses the streams after the last layer."""
    outputs = _run(
        "mhc_head", stream, (residual, None, None, None, fn, base, scale, weight),
        (None, None, None, out), rms_eps, pre_eps, 0.0, norm_eps, 0.0, 0, batch_invariant, config,
        workspace,
    )  # fmt: skip
    return cast("Array", outputs[3])
