"""RMSNorm and LayerNorm, for PyTorch tensors and other DLPack arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from lathe._launch import launch
from lathe._ops import AWKWARD_INPUTS, GRADIENTS, Arguments, Gradient
from lathe._options import LaunchOptions
from lathe._row_layouts import awkward_rows
from lathe.errors import ArgumentError
from lathe.quant import Format, Quantised, QuantOptions, launch_for_result

if TYPE_CHECKING:
    from typing_extensions import Unpack

Array = TypeVar("Array")


class Options(LaunchOptions, QuantOptions, total=False):
    """The forward norms' keywords. An output may be the very same view as an input."""

    axes: int  # how many trailing axes are normalised; 1 by default
    weight_offset: bool  # scale by 1 + weight
    gate: Any  # like x
    gate_mode: Literal["silu", "sigmoid", "silu_before"]  # "silu" by default
    rounding: Literal["once", "twice"]  # twice: also before the weight, as Hugging Face's Llama
    batch_invariant: bool
    out_dtype: Any  # such as torch.float32; that of x by default
    out: Any
    residual_out: Any
    rstd: Any  # these three are filled if given: fp32 (fp64 for fp64), one value a row
    mean: Any
    variance: Any
    quant_axes: int  # one more than `axes` puts a token's heads side by side in its codes


class BackwardOptions(LaunchOptions, total=False):
    """The backward norms' keywords. A gradient is a buffer, True to allocate, or False to skip."""

    dresidual: Any  # the gradient of the residual sum, which is added to dx
    dx: Any  # True by default
    dweight: Any  # True by default if there is a weight
    dbias: Any  # True by default for LayerNorm with a weight
    gate: Any
    gate_mode: Literal["silu", "sigmoid", "silu_before"]  # "silu" by default
    dgate: Any  # a buffer like x, which a gate needs beside dx
    bias: Any  # forward's, for dgate
    variance: Any  # LayerNorm takes this, with eps, in place of rstd
    eps: float
    axes: int
    weight_offset: bool
    batch_invariant: bool
    workspace: Any  # an array of one axis; allocated by default


def _name_of(dtype: Any) -> str | None:
    if dtype is None:
        return None
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


def _forward(op: str, arguments: Arguments, options: Arguments) -> Any:
    # The commonest call is spared the rest.
    if not options:
        launch(op, arguments, ("out",))
        return arguments["out"]
    arguments.update(options)
    if arguments.get("gate_mode") is None:
        if arguments.get("gate") is not None:
            arguments["gate_mode"] = "silu"
    elif arguments.get("gate") is None:
        raise ArgumentError("gate_mode needs a gate")
    if "out_dtype" in arguments:
        arguments["out_dtype"] = _name_of(arguments["out_dtype"])
    if arguments.get("residual") is not None:
        return launch_for_result(op, arguments, ("residual_out",)), arguments["residual_out"]
    return launch_for_result(op, arguments)


@overload
def rms_norm(
    x: Array,
    weight: Any = None,
    eps: float = ...,
    *,
    bias: Any = None,
    residual: None = None,
    **options: Unpack[Options],
) -> Array: ...
@overload
def rms_norm(
    x: Array,
    weight: Any = None,
    eps: float = ...,
    *,
    bias: Any = None,
    residual: Array,
    **options: Unpack[Options],
) -> tuple[Array, Array]: ...
@overload
def rms_norm(
    x: Array,
    weight: Any = None,
    eps: float = ...,
    *,
    bias: Any = None,
    residual: None = None,
    quant: Format,
    **options: Unpack[Options],
) -> Quantised: ...
@overload
def rms_norm(
    x: Array,
    weight: Any = None,
    eps: float = ...,
    *,
    bias: Any = None,
    residual: Array,
    quant: Format,
    **options: Unpack[Options],
) -> tuple[Quantised, Array]: ...
def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6, **options: Any) -> Any:
    """x * rsqrt(mean(x^2) + eps) * weight + bias, over the last axis. `Options` has more keywords.

    With `residual`, it normalises x + residual, and returns the result and that sum. With `quant`,
    the result is a `Quantised`.
    """
    return _forward("rms_norm", {"x": x, "weight": weight, "eps": eps}, options)


@overload
def layer_norm(
    x: Array,
    weight: Any = None,
    bias: Any = None,
    eps: float = ...,
    *,
    residual: None = None,
    **options: Unpack[Options],
) -> Array: ...
@overload
def layer_norm(
    x: Array,
    weight: Any = None,
    bias: Any = None,
    eps: float = ...,
    *,
    residual: Array,
    **options: Unpack[Options],
) -> tuple[Array, Array]: ...
@overload
def layer_norm(
    x: Array,
    weight: Any = None,
    bias: Any = None,
    eps: float = ...,
    *,
    residual: None = None,
    quant: Format,
    **options: Unpack[Options],
) -> Quantised: ...
@overload
def layer_norm(
    x: Array,
    weight: Any = None,
    bias: Any = None,
    eps: float = ...,
    *,
    residual: Array,
    quant: Format,
    **options: Unpack[Options],
) -> tuple[Quantised, Array]: ...
def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, **options: Any
) -> Any:
    """(x - mean(x)) * rsqrt(var(x) + eps) * weight + bias. Otherwise as `rms_norm`."""
    return _forward("layer_norm", {"x": x, "weight": weight, "bias": bias, "eps": eps}, options)


def _backward(op: str, arguments: Arguments) -> tuple[Any, Any, Any]:
    has_weight = arguments["weight"] is not None
    has_bias = has_weight and op == "layer_norm_backward"
    missing = []
    for name, by_default in (("dx", True), ("dweight", has_weight), ("dbias", has_bias)):
        given = arguments.get(name, by_default)
        wanted = by_default if given is None and name != "dx" else given
        arguments[name] = None if isinstance(wanted, bool) else wanted
        missing += [name] if wanted is True else []
    arguments.setdefault("eps", 1e-5)
    if arguments.get("gate") is not None and arguments.get("gate_mode") is None:
        arguments["gate_mode"] = "silu"
    launch(op, arguments, tuple(missing))
    return arguments["dx"], arguments["dweight"], arguments["dbias"]


def rms_norm_backward(
    dy: Array, x: Array, rstd: Array, weight: Any = None, **options: Unpack[BackwardOptions]
) -> tuple[Any, Any, Any]:
    """(dx, dweight, dbias), with None for those skipped. Autograd needs no call to this."""
    return _backward(
        "rms_norm_backward", {"x": x, "dy": dy, "rstd": rstd, "weight": weight, **options}
    )


def layer_norm_backward(
    dy: Array,
    x: Array,
    mean: Array,
    rstd: Array | None,
    weight: Any = None,
    **options: Unpack[BackwardOptions],
) -> tuple[Any, Any, Any]:
    """(dx, dweight, dbias), with None for those skipped. Autograd needs no call to this."""
    tensors = {"x": x, "dy": dy, "mean": mean, "rstd": rstd, "weight": weight}
    return _backward("layer_norm_backward", {**tensors, **options})


def _keeps(op: str, arguments: Arguments) -> list[str]:
    normalised = "x" if arguments["residual"] is None else "residual_out"
    return [normalised, "weight", "bias", "gate", "rstd", *(["mean"] if op == "layer_norm" else [])]


def _refuse_quantised(op: str, cotangents: Arguments) -> None:
    if cotangents["codes"] is not None or cotangents["scales"] is not None:
        raise ArgumentError(
            f"{op}: codes and scales have no gradient; detach them, or use out=True"
        )


def _gradient(op: str, kept: Arguments, cotangents: Arguments, needed: set[str]) -> Arguments:
    _refuse_quantised(op, cotangents)
    x, bias, gate = kept["x" if "x" in kept else "residual_out"], kept["bias"], kept["gate"]
    needs_dx = bool(needed & {"x", "residual", "gate"})
    # Autograd hands over gradients of any layout, such as the expanded one of a sum.
    dy, dtotal = cotangents["out"], cotangents["residual_out"] if needs_dx else None
    dy = x.new_zeros(x.shape) if dy is None else dy.contiguous()
    if dy.dtype != x.dtype:
        # The backward kernel has one dtype. Autograd rounds each gradient to that of its input.
        x, dy, dtotal = (None if t is None else t.float() for t in (x, dy, dtotal))
    as_in_forward = ("weight", "rstd", "axes", "weight_offset", "batch_invariant")
    arguments = {name: kept[name] for name in as_in_forward} | {
        "x": x,
        "dy": dy,
        "mean": kept.get("mean"),
        "dresidual": None if dtotal is None else dtotal.contiguous(),
        "dx": needs_dx,
        "dweight": "weight" in needed,
        "dbias": bias.new_empty(bias.shape) if "bias" in needed else False,
    }
    if gate is not None:
        arguments |= {"gate": gate.to(x.dtype), "gate_mode": kept["gate_mode"]}
        if needs_dx:
            arguments["dgate"] = x.new_empty(x.shape)
            arguments["bias"] = None if kept["gate_mode"] == "silu_before" else bias
    dx, dweight, dbias = _backward(f"{op}_backward", arguments)
    dgate = arguments.get("dgate")
    return {"x": dx, "residual": dx, "weight": dweight, "bias": dbias, "gate": dgate}


def _plain_gradient(op: str, kept: Arguments, cotangents: Arguments, _: set[str]) -> Arguments:
    import torch

    from lathe._plain_norm import plain_norm

    _refuse_quantised(op, cotangents)
    tensors = {name: kept[name] for name in ("weight", "bias", "gate") if kept[name] is not None}
    tensors["x"] = x = kept["x" if "x" in kept else "residual_out"]
    options = {name: kept[name] for name in ("eps", "axes", "weight_offset", "gate_mode")}
    pull_back = torch.func.vjp(lambda given: plain_norm(op, **given, **options), tensors)[1]
    dy, dtotal = cotangents["out"], cotangents["residual_out"]
    gradients: Arguments = pull_back(torch.zeros_like(x) if dy is None else dy.to(x.dtype))[0]
    dx = gradients["x"] if dtotal is None else gradients["x"] + dtotal
    return gradients | {"x": dx, "residual": dx}


GRADIENTS["rms_norm"] = GRADIENTS["layer_norm"] = Gradient(_keeps, _gradient, _plain_gradient)
for _op in ("rms_norm", "layer_norm", "rms_norm_backward", "layer_norm_backward"):
    AWKWARD_INPUTS[_op] = awkward_rows
