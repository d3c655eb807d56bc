"""One RMSNorm call of an engine, whichever class or function it came through."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

import lathe
from lathe._engines.plugin import Plugin
from lathe._engines.trial import Draws, load_kernels, require_same

WHAT = "RMSNorm"
_TRIAL_ROWS = 3

# Runs the engine's code on x and its residual or gate, if it has one.
Theirs = Callable[[Tensor, Tensor | None], Any]


class Style(NamedTuple):
    source: str  # the engine's function, since each is compared on its own
    weight_offset: bool = False
    rounding: Literal["once", "twice"] = "once"
    gate_mode: Literal["silu", "sigmoid"] | None = None
    in_place: bool = True  # with a residual, it overwrites that and x


def gate_mode_of(activation: str) -> Literal["silu", "sigmoid"]:
    """Any other activation than the engines' three fails its comparison."""
    return "sigmoid" if activation == "sigmoid" else "silu"


def entry_of(
    style: Style, x: Tensor, other: Tensor | None, weight: Tensor | None
) -> dict[str, Any]:
    return {
        "op": "rms_norm",
        "hidden": x.shape[-1],
        "dtype": x.dtype,
        "weight": "none" if weight is None else weight.dtype,
        "weight_offset": style.weight_offset,
        "rounding": style.rounding,
        "gate": style.gate_mode or "none",
        "residual": other is not None and style.gate_mode is None,
    }


def _run(
    style: Style,
    x: Tensor,
    other: Tensor | None,
    weight: Tensor | None,
    eps: float,
    out: Tensor | None,
) -> Any:
    options: Any = {"weight_offset": style.weight_offset, "rounding": style.rounding}
    if style.gate_mode is not None:
        return lathe.rms_norm(
            x, weight, eps, gate=other, gate_mode=style.gate_mode, out=out, **options
        )
    if other is None:
        return lathe.rms_norm(x, weight, eps, out=out, **options)
    if style.in_place:
        options |= {"out": x, "residual_out": other}
    return lathe.rms_norm(x, weight, eps, residual=other, **options)


def serve_norm(
    plugin: Plugin,
    style: Style,
    theirs: Theirs,
    x: Tensor,
    other: Tensor | None,
    weight: Tensor | None,
    eps: float,
    out: Tensor | None = None,
) -> Any:
    """`other` is the residual or the gate. With a residual, it returns the result and the sum."""

    def by_engine() -> Any:
        result = theirs(x, other)
        return result if out is None else out.copy_(result)

    if torch.compiler.is_compiling() or x.dim() < 2:
        return by_engine()
    weight = None if weight is None else weight.data
    weight_dtype = None if weight is None else weight.dtype
    other_dtype = None if other is None else other.dtype

    def results(run: Theirs) -> dict[str, Tensor]:
        draws = Draws(x.device)
        rows = [None if t is None else draws.rows_like(t, _TRIAL_ROWS) for t in (x, other)]
        assert rows[0] is not None
        result = run(rows[0], rows[1])
        if isinstance(result, Tensor):
            return {"result": result}
        return dict(zip(("result", "residual"), result, strict=True))

    def vet() -> None:
        load_kernels([entry_of(style, x, other, weight)], x.device)
        ours = results(lambda x, other: _run(style, x, other, weight, eps, None))
        require_same(style.source, ours, results(theirs))

    form = (style, x.shape[-1], x.dtype, weight_dtype, other_dtype)
    return plugin.serve(WHAT, form, vet, lambda: _run(style, x, other, weight, eps, out), by_engine)
