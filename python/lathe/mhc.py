"""Manifold-constrained hyper-connections, for PyTorch tensors and other DLPack arrays.

The names are the fields of the C API, which docs/mhc.md describes. `residual` is [tokens...,
streams, hidden]. Outputs are allocated unless they are given, and returned.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypeVar

from lathe._launch import launch
from lathe._options import LaunchOptions
from lathe.quant import Format, QuantOptions, launch_for_result

if TYPE_CHECKING:
    from typing_extensions import Unpack

Array = TypeVar("Array")

CombForm = Literal["sinkhorn", "transposed", "none"]

_EPS = 1e-6  # DeepSeek-V4's
_HEAD_DEFAULTS = {"rms_eps": _EPS, "pre_eps": _EPS, "norm_eps": _EPS}
_GATE_DEFAULTS = {**_HEAD_DEFAULTS, "sinkhorn_eps": _EPS}


class HeadOptions(LaunchOptions, QuantOptions, total=False):
    quant: Format  # the sub-layer's input is then a `Quantised`
    rms_eps: float  # each eps is 1e-6 by default
    pre_eps: float
    norm_eps: float
    pre_form: Literal["own", "shifted", "mean"]  # "own" by default; "mean" is for the head
    pre: Any  # for "shifted": the pre_out of the site before, or None at the first
    eps_outside: bool  # rms_eps is added after the root
    out: Any
    projection: Any  # filled if given, for a backward pass without autograd
    batch_invariant: bool
    workspace: Any  # an array of one axis; allocated by default


class PreOptions(HeadOptions, total=False):
    sinkhorn_eps: float
    post_mult: float  # 2 by default
    sinkhorn_iters: int  # 20 by default
    post_out: Any
    comb_out: Any
    pre_out: Any  # for "shifted": a buffer like post, and not `pre` itself
    comb_form: CombForm  # "sinkhorn" by default; with "none", comb is None


class FusedOptions(PreOptions, total=False):
    residual_out: Any


def _gates_of(call: dict[str, Any]) -> tuple[str, ...]:
    return ("post_out",) if call.get("comb_form") == "none" else ("post_out", "comb_out")


def mhc_pre(
    residual: Array,
    fn: Array,
    base: Array,
    scale: Array,
    weight: Array | None = None,
    **options: Unpack[PreOptions],
) -> tuple[Array, Any, Any]:
    """Returns post, comb and the sub-layer's input, which `weight` puts through an RMSNorm."""
    call: dict[str, Any] = {**_GATE_DEFAULTS, **options}
    call.update(residual=residual, fn=fn, base=base, scale=scale, weight=weight)
    out = launch_for_result("mhc_pre", call, _gates_of(call))
    return call["post_out"], call.get("comb_out"), out


def mhc_post(
    residual: Array,
    x: Array,
    post: Array,
    comb: Array | None,
    *,
    comb_form: CombForm | None = None,
    residual_out: Array | None = None,
    stream: int | None = None,
) -> Array:
    """Returns the new streams: post[d] x + the sum over s of comb[s][d] residual[s]."""
    call: dict[str, Any] = {"residual_out": residual_out, "stream": stream}
    call.update(residual=residual, x=x, post=post, comb=comb, comb_form=comb_form)
    launch("mhc_post", call, ("residual_out",))
    streams: Array = call["residual_out"]
    return streams


def mhc_fused(
    residual: Array,
    x: Array,
    post: Array,
    comb: Array | None,
    fn: Array,
    base: Array,
    scale: Array,
    weight: Array | None = None,
    **options: Unpack[FusedOptions],
) -> tuple[Array, Array, Any, Any]:
    """`mhc_post`, and `mhc_pre` on its result. Returns the new streams, post, comb and input."""
    call: dict[str, Any] = {
        "residual": residual,
        "x": x,
        "post": post,
        "comb": comb,
        "fn": fn,
        "base": base,
        "scale": scale,
        "weight": weight,
        **_GATE_DEFAULTS,
        **options,
    }
    out = launch_for_result("mhc_fused", call, ("residual_out", *_gates_of(call)))
    return call["residual_out"], call["post_out"], call.get("comb_out"), out


def mhc_head(
    residual: Array,
    fn: Array | None = None,
    base: Array | None = None,
    scale: Array | None = None,
    weight: Array | None = None,
    **options: Unpack[HeadOptions],
) -> Any:
    """Collapses the streams after the last layer. Only the `pre_form` "own" takes parameters."""
    call: dict[str, Any] = {**_HEAD_DEFAULTS, **options}
    call.update(residual=residual, fn=fn, base=base, scale=scale, weight=weight)
    return launch_for_result("mhc_head", call)
