"""The gradients of mHC's ops. docs/training.md describes them."""

from functools import partial
from typing import Any, Literal

from lathe._launch import launch
from lathe._ops import ARGUMENTS, GRADIENTS, Arguments, Gradient, names
from lathe.errors import ArgumentError
from lathe.mhc import _EPS

_INPUTS = ("residual", "x", "post", "comb", "fn", "base", "scale", "weight", "pre")
_OUTPUTS = ("residual_out", "out", "post_out", "comb_out", "pre_out")


def _launch(op: str, arguments: Arguments, wanted: list[str]) -> Arguments:
    launch(f"{op}_backward", arguments, tuple(f"d{name}" for name in wanted))
    return {name: arguments[f"d{name}"] for name in wanted}


def mhc_backward(
    op: Literal["mhc_pre", "mhc_post", "mhc_fused", "mhc_head"], residual: Any, **arguments: Any
) -> dict[str, Any]:
    """The gradient of each input of `op` that is given, by that input's name.

    It takes that op's inputs and options, the gradients of its outputs, such as `dout`, and for
    `mhc_fused` its `residual_out`. Autograd needs no call to this.
    """
    if op not in ("mhc_pre", "mhc_post", "mhc_fused", "mhc_head"):
        raise ArgumentError(f"op must be mhc_pre, mhc_post, mhc_fused or mhc_head, got {op!r}")
    defaults = {name: _EPS for name in names(f"{op}_backward", "real") if name.endswith("_eps")}
    arguments = {"residual": residual, **defaults, **arguments}
    return _launch(op, arguments, [name for name in _INPUTS if arguments.get(name) is not None])


def _keeps(op: str, _: Arguments) -> list[str]:
    return [name for name in names(f"{op}_backward", "input") if name in (*_INPUTS, "residual_out")]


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
    return {"pre_out": arguments.pop("pre_out")} if arguments.get("pre_out") is not None else {}


for _op in ("mhc_pre", "mhc_post", "mhc_fused", "mhc_head"):
    GRADIENTS[_op] = Gradient(_keeps, _gradient, _plain_gradient, _adapt)
