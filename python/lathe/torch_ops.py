"""Registers the ops as `torch.ops.lathe.*`, for autograd, `torch.compile` and `torch.export`.

The functions of `lathe` import this when they first need it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lathe import _inference, _native, _tensors, norm
from lathe.errors import ArgumentError

_INPUTS = "Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? gate"
_OUTPUTS = (
    "Tensor(a!) out, Tensor(b!)? residual_out, Tensor(c!)? rstd, Tensor(d!)? mean, "
    "Tensor(e!)? variance"
)
_SETTINGS = (
    "float eps, int axes, bool weight_offset, int gate_mode, int rounding, bool batch_invariant, "
    "str? config"
)
_BACKWARD = (
    "Tensor dy, Tensor x, Tensor? mean, Tensor rstd, Tensor? weight, Tensor? bias, "
    "Tensor? dresidual, bool[3] wanted, int axes, bool weight_offset, bool batch_invariant"
)

_library = torch.library.Library("lathe", "DEF")  # type: ignore[no-untyped-call]


def _launch(
    op: str, inputs: tuple[Any, ...], outputs: tuple[Any, ...], settings: tuple[Any, ...]
) -> None:
    x, weight, bias, residual, gate = inputs
    out, residual_out, rstd, mean, variance = outputs
    tensors = (x, out, weight, bias, residual, residual_out, gate, rstd, mean, variance)
    _tensors.refuse_tangents(op, tensors)
    _tensors.call(getattr(_native, op), None, *tensors, *settings)


def refuse_stream(op: str, inputs: tuple[Any, ...]) -> None:
    """Where a call has to go through the registered ops, which take no stream."""
    is_traced = torch.compiler.is_compiling() or torch._C._is_tracing()
    if is_traced or torch._C._len_torch_dispatch_stack() > 0 or _tensors.needs_gradient(inputs):
        raise ArgumentError(
            f"{op}: under autograd or tracing, set the stream with torch.cuda.stream"
        )


def _refuse_history(op: str, tensors: tuple[Any, ...]) -> None:
    if _tensors.needs_gradient(tensors):
        raise ArgumentError(f"{op}: outputs cannot be given under autograd; use torch.no_grad()")


def dispatch(
    op: str,
    inputs: tuple[Any, ...],
    outputs: tuple[Any, ...],
    settings: tuple[Any, ...],
) -> tuple[Tensor, Tensor | None]:
    """Calls the registered op that fits. Returns out and residual_out."""
    x, _, _, residual, _ = inputs
    out, residual_out, rstd, mean, variance = outputs
    _tensors.refuse_tangents(op, (*inputs, *outputs))
    if out is residual_out is rstd is mean is variance is None:
        out, residual_out, _, _ = getattr(torch.ops.lathe, op)(*inputs, *settings)
        return out, residual_out
    _refuse_history(op, (*inputs, *outputs))
    if out is None:
        out = torch.empty_like(x)
    if residual is not None and residual_out is None:
        residual_out = torch.empty_like(x)
    getattr(torch.ops.lathe, f"{op}_out")(
        *inputs, out, residual_out, rstd, mean, variance, *settings
    )
    return out, residual_out


def _allocate_outputs(op: str, *arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """out, residual_out, rstd and mean. An op returns an empty tensor for one that it lacks."""
    x, _, _, residual, _, _, axes, *_ = arguments
    rows = x.shape[: -max(axes, 1)]
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    return (
        torch.empty_like(x),
        x.new_empty(0) if residual is None else torch.empty_like(x),
        x.new_empty(rows, dtype=dtype),
        x.new_empty(rows if op == "layer_norm" else 0, dtype=dtype),
    )


def _run_forward(op: str, *arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    out, total, rstd, mean = results = _allocate_outputs(op, *arguments)
    has_residual = arguments[3] is not None
    outputs = (
        out,
        total if has_residual else None,
        rstd,
        mean if op == "layer_norm" else None,
        None,
    )
    _launch(op, arguments[:5], outputs, arguments[5:])
    return results


def _run_forward_into(op: str, *arguments: Any) -> None:
    _refuse_history(op, arguments[:10])
    _launch(op, arguments[:5], arguments[5:10], arguments[10:])
    _tensors.TensorLauncher(op).finish(arguments[0], *arguments[5:10])


def _allocate_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    _, x, _, _, weight, bias, _, wanted, *_ = arguments
    models = (x, weight, bias)
    return tuple(
        m.new_empty(m.shape) if w else x.new_empty(0) for m, w in zip(models, wanted, strict=True)
    )


def _run_backward(op: str, *arguments: Any) -> tuple[Tensor, ...]:
    dy, x, mean, rstd, weight, _, dresidual, wanted, axes, offset, invariant = arguments
    gradients = _allocate_gradients(*arguments)
    dx, dweight, dbias = (g if w else False for g, w in zip(gradients, wanted, strict=True))
    # Autograd hands over gradients of any layout, such as the expanded one of a sum.
    norm.backward(
        op,
        dy.contiguous(),
        x,
        mean,
        rstd,
        weight,
        dresidual=None if dresidual is None else dresidual.contiguous(),
        dx=dx,
        dweight=dweight,
        dbias=dbias,
        axes=axes,
        weight_offset=offset,
        batch_invariant=invariant,
    )
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, bias, residual, gate, *ctx.settings = inputs
    _, total, rstd, mean = output
    ctx.has_residual = residual is not None
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*((rstd, mean) if ctx.has_residual else (total, rstd, mean)))
    ctx.save_for_backward(total if ctx.has_residual else x, weight, bias, gate, rstd, mean)


def _activation(gate: Tensor, mode: int) -> tuple[Tensor, Tensor]:
    """Its value and its slope."""
    sigmoid = torch.sigmoid(gate)
    if mode == norm.GATE_MODES["sigmoid"]:
        return sigmoid, sigmoid * (1 - sigmoid)
    return gate * sigmoid, sigmoid * (1 + gate * (1 - sigmoid))


def _differentiate(op: str, ctx: Any, dy: Tensor | None, dtotal: Tensor | None, *_: object) -> Any:
    x, weight, bias, gate, rstd, mean = ctx.saved_tensors
    eps, axes, offset, gate_mode, _rounding, invariant, _config = ctx.settings
    needs_x, needs_weight, needs_bias, needs_residual, needs_gate = ctx.needs_input_grad[:5]
    dy = torch.zeros_like(x) if dy is None else dy
    needs_dx = needs_x or needs_residual or needs_gate
    mean = mean if op == "layer_norm" else None

    def run(dy: Tensor, x: Tensor, dresidual: Tensor | None) -> Any:
        wanted = [needs_dx, needs_weight, needs_bias]
        return getattr(torch.ops.lathe, f"{op}_backward")(
            dy, x, mean, rstd, weight, bias, dresidual, wanted, axes, offset, invariant
        )

    if gate is None:
        dgate = None
        dx, dweight, dbias = run(dy, x, dtotal if needs_dx else None)
    else:
        # The backward kernel has no gate, so PyTorch does that part, in the statistics' precision.
        wide_x, wide_dy = x.to(rstd.dtype), dy.to(rstd.dtype)
        value, slope = _activation(gate.to(rstd.dtype), gate_mode)
        if gate_mode == norm.GATE_MODES["silu_before"]:
            dx, dweight, dbias = run(wide_dy, wide_x * value, None)
            dx, dgate = (dx * value, dx * wide_x * slope) if needs_dx else (dx, dx)
        else:
            dx, dweight, dbias = run(wide_dy * value, wide_x, None)
            settings = (eps, axes, offset, 0, 0, invariant, None)
            ungated = getattr(torch.ops.lathe, op)(wide_x, weight, bias, None, None, *settings)[0]
            dgate = wide_dy * ungated * slope
        dx = (dx + dtotal if dtotal is not None and needs_dx else dx).to(x.dtype)
        dgate = dgate.to(x.dtype)
    gradients = (dx, dweight, dbias, dx, dgate)
    needed = (g if n else None for g, n in zip(gradients, ctx.needs_input_grad, strict=False))
    return (*needed, *[None] * len(ctx.settings))


def _refuse_second_derivative(*_: object) -> None:
    raise NotImplementedError("lathe's norms have no second derivative")


def _register(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _library.define(name + schema)  # type: ignore[no-untyped-call]
    # For every device, so that a CPU tensor gets the error that names it.
    _library.impl(name, run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"lathe::{name}", fake, lib=_library)


for _op in ("rms_norm", "layer_norm"):
    _register(
        _op,
        f"({_INPUTS}, {_SETTINGS}) -> (Tensor, Tensor, Tensor, Tensor)",
        partial(_run_forward, _op),
        partial(_allocate_outputs, _op),
    )
    _register(
        f"{_op}_out",
        f"({_INPUTS}, {_OUTPUTS}, {_SETTINGS}) -> ()",
        partial(_run_forward_into, _op),
        lambda *_: None,
    )
    _register(
        f"{_op}_backward",
        f"({_BACKWARD}) -> (Tensor, Tensor, Tensor)",
        partial(_run_backward, f"{_op}_backward"),
        _allocate_gradients,
    )
    torch.library.register_autograd(
        f"lathe::{_op}", partial(_differentiate, _op), setup_context=_save, lib=_library
    )
    torch.library.register_autograd(
        f"lathe::{_op}_backward", _refuse_second_derivative, lib=_library
    )

for _op, _schema in _inference.SCHEMAS.items():
    _register(
        _op,
        f"({_schema}) -> ()",
        partial(_inference.launch, _tensors.TensorLauncher(_op), _op),
        lambda *_: None,
    )
