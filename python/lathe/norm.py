"""RMSNorm and LayerNorm, for PyTorch tensors and other DLPack arrays."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, overload

from lathe import _arrays, _native
from lathe._launchers import is_tensor, launcher_for
from lathe.errors import ArgumentError, code_of, nonzero

if TYPE_CHECKING:
    from typing_extensions import Unpack

Array = TypeVar("Array")

GATE_MODES = {"silu": 1, "sigmoid": 2, "silu_before": 3}
_ROUNDINGS = {"once": 0, "twice": 1}


class Options(TypedDict, total=False):
    """The forward norms' keywords. An output may be the very same view as an input."""

    axes: int  # how many trailing axes are normalised; 1 by default
    weight_offset: bool  # scale by 1 + weight
    gate: Any  # like x
    gate_mode: Literal["silu", "sigmoid", "silu_before"]  # "silu" by default
    rounding: Literal["once", "twice"]  # twice: also before the weight, as Hugging Face's Llama
    batch_invariant: bool
    out: Any
    residual_out: Any
    rstd: Any  # these three are filled if given: fp32 (fp64 for fp64), one value a row
    mean: Any
    variance: Any
    config: str | None  # one of explain(...)["configs"], to force it
    stream: int | None  # a CUDA stream's handle; by default the framework's current stream


class BackwardOptions(TypedDict, total=False):
    """The backward norms' keywords. A gradient is a buffer, True to allocate, or False to skip."""

    dresidual: Any  # the gradient of the residual sum, which is added to dx
    dx: Any  # True by default
    dweight: Any  # True by default if there is a weight
    dbias: Any  # True by default for LayerNorm with a weight
    variance: Any  # LayerNorm takes this, with eps, in place of rstd
    eps: float
    axes: int
    weight_offset: bool
    batch_invariant: bool
    workspace: Any  # an array of one axis; allocated by default
    config: str | None
    stream: int | None


def _gate_code(gate: Any, mode: str | None) -> int:
    if gate is None:
        raise ArgumentError("gate_mode needs a gate")
    return code_of("gate_mode", "silu" if mode is None else mode, GATE_MODES)


def _forward(op: str, stream: int | None, *arguments: Any) -> Any:
    """Whatever is no eager PyTorch call. The arguments are the C struct's fields."""
    x, out, weight, bias, residual, residual_out, gate, rstd, mean, variance, *settings = arguments
    inputs = (x, weight, bias, residual, gate)
    outputs = (out, residual_out, rstd, mean, variance)
    if is_tensor(x):
        import lathe.torch_ops as torch_ops

        if stream is None:
            out, residual_out = torch_ops.dispatch(op, inputs, outputs, tuple(settings))
            return out if residual is None else (out, residual_out)
        torch_ops.refuse_stream(op, inputs)
    launcher = launcher_for(op, "x", x, stream)
    if out is None:
        out = launcher.empty(x)
    if residual is not None and residual_out is None:
        residual_out = launcher.empty(x)
    tensors = (x, out, weight, bias, residual, residual_out, gate, rstd, mean, variance)
    launcher.call(getattr(_native, op), *tensors, *settings)
    launcher.finish(x, out, residual_out, rstd, mean, variance)
    return out if residual is None else (out, residual_out)


# The two functions spell their keywords out and call the extension at once, since a shared helper
# would add a tenth to a call's host time.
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
def rms_norm(
    x: Any,
    weight: Any = None,
    eps: float = 1e-6,
    *,
    bias: Any = None,
    residual: Any = None,
    axes: int = 1,
    weight_offset: bool = False,
    gate: Any = None,
    gate_mode: str | None = None,
    rounding: str = "once",
    batch_invariant: bool = False,
    out: Any = None,
    residual_out: Any = None,
    rstd: Any = None,
    mean: Any = None,
    variance: Any = None,
    config: str | None = None,
    stream: int | None = None,
) -> Any:
    """x * rsqrt(mean(x^2) + eps) * weight, over the last axis. See `Options` for the keywords.

    With `residual`, it normalises x + residual, and returns the result and that sum.
    """
    arguments = (
        stream, x, out, weight, bias, residual, residual_out, gate, rstd, mean, variance, eps,
        axes or nonzero("axes", axes), weight_offset,
        0 if gate is None and gate_mode is None else _gate_code(gate, gate_mode),
        0 if rounding == "once" else code_of("rounding", rounding, _ROUNDINGS),
        batch_invariant, config,
    )  # fmt: skip
    torch = sys.modules.get("torch")
    is_eager = torch is not None and not torch.compiler.is_dynamo_compiling()
    result = _native.rms_norm_eager(*arguments) if is_eager else None
    return _forward("rms_norm", *arguments) if result is None else result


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
def layer_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    residual: Any = None,
    axes: int = 1,
    weight_offset: bool = False,
    gate: Any = None,
    gate_mode: str | None = None,
    rounding: str = "once",
    batch_invariant: bool = False,
    out: Any = None,
    residual_out: Any = None,
    rstd: Any = None,
    mean: Any = None,
    variance: Any = None,
    config: str | None = None,
    stream: int | None = None,
) -> Any:
    """(x - mean(x)) * rsqrt(var(x) + eps) * weight + bias. Otherwise as `rms_norm`."""
    arguments = (
        stream, x, out, weight, bias, residual, residual_out, gate, rstd, mean, variance, eps,
        axes or nonzero("axes", axes), weight_offset,
        0 if gate is None and gate_mode is None else _gate_code(gate, gate_mode),
        0 if rounding == "once" else code_of("rounding", rounding, _ROUNDINGS),
        batch_invariant, config,
    )  # fmt: skip
    torch = sys.modules.get("torch")
    is_eager = torch is not None and not torch.compiler.is_dynamo_compiling()
    result = _native.layer_norm_eager(*arguments) if is_eager else None
    return _forward("layer_norm", *arguments) if result is None else result


def backward(
    op: str,
    dy: Any,
    x: Any,
    mean: Any,
    rstd: Any,
    weight: Any,
    *,
    dresidual: Any = None,
    dx: Any = True,
    dweight: Any = None,
    dbias: Any = None,
    variance: Any = None,
    eps: float = 1e-5,
    axes: int = 1,
    weight_offset: bool = False,
    batch_invariant: bool = False,
    workspace: Any = None,
    config: str | None = None,
    stream: int | None = None,
) -> tuple[Any, Any, Any]:
    launcher = launcher_for(op, "x", x, stream)
    nonzero("axes", axes)

    def parameter_gradient(given: Any, by_default: bool) -> Any:
        wanted = by_default if given is None else given
        if wanted is True:
            return launcher.empty(x, x.shape[-axes:]) if weight is None else launcher.empty(weight)
        return None if wanted is False else wanted

    if weight is not None:
        _arrays.require_array(op, "weight", weight)
    gradients = (
        launcher.empty(x) if dx is True else None if dx is False else dx,
        parameter_gradient(dweight, weight is not None),
        parameter_gradient(dbias, weight is not None and op == "layer_norm_backward"),
    )
    inputs = (x, dy, dresidual, weight, rstd, mean, variance)
    arguments = (*inputs, *gradients, eps, axes, weight_offset, batch_invariant, config)
    if workspace is None:
        size = launcher.call(getattr(_native, f"{op}_workspace_size"), *arguments, None)
        workspace = launcher.empty(x, (size,), "uint8") if size > 0 else None
    launcher.call(getattr(_native, op), *arguments, workspace)
    launcher.finish(x, *gradients)
    return gradients


def rms_norm_backward(
    dy: Array, x: Array, rstd: Array, weight: Any = None, **options: Unpack[BackwardOptions]
) -> tuple[Any, Any, Any]:
    """(dx, dweight, dbias), with None for those skipped. Autograd needs no call to this."""
    return backward("rms_norm_backward", dy, x, None, rstd, weight, **options)


def layer_norm_backward(
    dy: Array,
    x: Array,
    mean: Array,
    rstd: Array | None,
    weight: Any = None,
    **options: Unpack[BackwardOptions],
) -> tuple[Any, Any, Any]:
    """(dx, dweight, dbias), with None for those skipped. Autograd needs no call to this."""
    return backward("layer_norm_backward", dy, x, mean, rstd, weight, **options)
