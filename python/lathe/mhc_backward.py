"""The gradients of mHC's ops. docs/training.md describes them."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from lathe._launch import launch
from lathe._ops import ARGUMENTS, GRADIENTS, Arguments, Gradient, names
from lathe._options import LaunchOptions
from lathe.errors import ArgumentError
from lathe.mhc import _EPS, CombForm

if TYPE_CHECKING:
    from typing_extensions import Unpack

_INPUTS = ("residual", "x", "post", "comb", "fn", "base", "scale", "weight", "pre")
_OUTPUTS = ("residual_out", "out", "post_out", "comb_out", "pre_out")


class _StreamOptions(LaunchOptions, total=False):
    dresidual_out: Any  # dNAME is the gradient of NAME; one that comes in and is absent is zero
    dresidual: Any  # those that go out are allocated unless they are given
    workspace: Any  # an array of one axis; allocated by default


class PostBackwardOptions(_StreamOptions, total=False):
    x: Any
    post: Any
    comb: Any
    comb_form: CombForm
    dx: Any
    dpost: Any
    dcomb: Any


class HeadBackwardOptions(_StreamOptions, total=False):
    fn: Any
    base: Any
    scale: Any
    weight: Any
    pre: Any
    projection: Any  # as the forward call filled it; needed with an fn
    rms_eps: float
    pre_eps: float
    norm_eps: float
    pre_form: Literal["own", "shifted", "mean"]
    eps_outside: bool
    dout: Any
    dfn: Any
    dbase: Any
    dscale: Any
    dweight: Any
    dpre: Any


class PreBackwardOptions(HeadBackwardOptions, total=False):
    sinkhorn_eps: float
    post_mult: float
    sinkhorn_iters: int
    comb_form: CombForm
    dpost_out: Any
    dcomb_out: Any
    dpre_out: Any


class FusedBackwardOptions(PreBackwardOptions, PostBackwardOptions, total=False):
    residual_out: Any  # as the forward call gave it


def _launch(op: str, arguments: Arguments, wanted: list[str]) -> Arguments:
    launch(f"{op}_backward", arguments, tuple(f"d{name}" for name in wanted))
    return {name: arguments[f"d{name}"] for name in wanted}


def _of_all_inputs(op: str, arguments: Arguments) -> Arguments:
    defaults = {name: _EPS for name in names(f"{op}_backward", "real") if name.endswith("_eps")}
    wanted = [name for name in _INPUTS if arguments.get(name) is not None]
    return _launch(op, defaults | arguments, wanted)


def mhc_pre_backward(residual: Any, **options: Unpack[PreBackwardOptions]) -> dict[str, Any]:
    """The gradient of each input of `mhc_pre` that is given, by that input's name.

    Autograd needs no call to this, or to the next three.
    """
    return _of_all_inputs("mhc_pre", {"residual": residual, **options})


def mhc_post_backward(residual: Any, **options: Unpack[PostBackwardOptions]) -> dict[str, Any]:
    """The same for `mhc_post`."""
    return _of_all_inputs("mhc_post", {"residual": residual, **options})


def mhc_fused_backward(residual: Any, **options: Unpack[FusedBackwardOptions]) -> dict[str, Any]:
    """The same for `mhc_fused`."""
    return _of_all_inputs("mhc_fused", {"residual": residual, **options})


def mhc_head_backward(residual: Any, **options: Unpack[HeadBackwardOptions]) -> dict[str, Any]:
    """The same for `mhc_head`."""
    return _of_all_inputs("mhc_head", {"residual": residual, **options})


def _keeps(op: str, arguments: Arguments) -> list[str]:
    kept = [*_INPUTS, "residual_out", *["projection"] * (arguments.get("fn") is not None)]
    return [name for name in names(f"{op}_backward", "input") if name in kept]


def _refuse_quantised(op: str, cotangents: Arguments) -> None:
    if cotangents.get("codes") is not None or cotangents.get("scales") is not None:
        raise ArgumentError(
            f"{op}: codes and scales have no gradient; detach them, or use out=True"
        )


def _gradient(op: str, kept: Arguments, cotangents: Arguments, needed: set[str]) -> Arguments:
    _refuse_quantised(op, cotangents)
    known = [argument.name for argument in ARGUMENTS[f"{op}_backward"]]
    arguments = {name: kept[name] for name in known if name in kept and name != "config"}
    for name in _OUTPUTS:
        if cotangents.get(name) is not None:
            arguments[f"d{name}"] = cotangents[name].contiguous()
    wanted = {*needed, "residual", *{"x"} & kept.keys()}
    return _launch(op, arguments, [name for name in _INPUTS if name in wanted])


def _plain_gradient(op: str, kept: Arguments, cotangents: Arguments, needed: set[str]) -> Any:
    import torch

    from lathe._plain_mhc import plain_mhc

    _refuse_quantised(op, cotangents)
    run = partial(plain_mhc, op, **kept)
    results, pull_back = torch.func.vjp(lambda own: run(**own), {n: kept[n] for n in needed})[:2]
    given = {name: torch.zeros_like(result) for name, result in results.items()}
    given |= {n: d.to(given[n]).view_as(given[n]) for n, d in cotangents.items() if d is not None}
    return pull_back(given)[0]


def _adapt(_: str, arguments: Arguments) -> Arguments:
    buffers = [name for name in ("pre_out", "projection") if arguments.get(name) is not None]
    return {name: arguments.pop(name) for name in buffers}


for _op in ("mhc_pre", "mhc_post", "mhc_fused", "mhc_head"):
    GRADIENTS[_op] = Gradient(_keeps, _gradient, _plain_gradient, _adapt)
