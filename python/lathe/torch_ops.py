"""Registers the ops as `torch.ops.lathe.*`, for autograd, `torch.compile` and `torch.export`.

Each op takes its C struct's members in order, and writes to the outputs among them. Where an op has
a gradient, that form is NAME_out, and NAME allocates and returns the outputs named in `wanted`.
The functions of `lathe` import this when they first need it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lathe import _launchers, _native, _tensors
from lathe._ops import ARGUMENTS, GRADIENTS, Argument, Arguments, awkward_inputs, names

_WRITTEN = ("output", "updated", "workspace")
_OPTION_TYPES = {"flag": "bool", "integer": "int", "real": "float"}
_library = torch.library.Library("lathe", "DEF")  # type: ignore[no-untyped-call]


def _read_only(op: str) -> list[Argument]:
    return [argument for argument in ARGUMENTS[op] if argument.role not in _WRITTEN]


def _default(argument: Argument) -> Any:
    if argument.role not in _OPTION_TYPES or argument.zero_means_default:
        return None
    return False if argument.role == "flag" else 0


def _declaration(argument: Argument) -> str:
    if argument.role in _WRITTEN:
        kind = f"Tensor({argument.name}!)"
    else:
        kind = "Tensor" if argument.role == "input" else _OPTION_TYPES.get(argument.role, "str")
    is_optional = not argument.required and _default(argument) is None
    return f"{kind}{'?' * is_optional} {argument.name}"


def _in_order(listed: Sequence[Argument], arguments: Arguments) -> list[Any]:
    return [arguments.get(argument.name, _default(argument)) for argument in listed]


def _by_name(listed: Sequence[Argument], values: Sequence[Any]) -> Arguments:
    return {argument.name: value for argument, value in zip(listed, values, strict=True)}


def _named(op: str, results: Any) -> Arguments:
    """PyTorch puts no tuple around a single result."""
    listed = results if isinstance(results, tuple) else (results,)
    return dict(zip(names(op, "output"), listed, strict=True))


def _writing_name(op: str) -> str:
    return f"{op}_out" if op in GRADIENTS else op


def dispatch(op: str, arguments: Arguments, outputs: tuple[str, ...]) -> None:
    """Launches through the registered op that fits."""
    known = [argument.name for argument in ARGUMENTS[op]]
    for name in arguments:
        if name != "stream" and name not in known:
            raise TypeError(f"{op}() got an unexpected keyword argument {name!r}")
    for name in awkward_inputs(op, arguments):
        arguments[name] = arguments[name].contiguous()
    buffers = {}
    if op in GRADIENTS and _tensors.needs_gradient(arguments.values()):
        buffers = GRADIENTS[op].adapt(op, arguments)
    if op in GRADIENTS and all(arguments.get(name) is None for name in names(op, *_WRITTEN)):
        _tensors.refuse_tangents(op, arguments.values())
        values = _in_order(_read_only(op), arguments)
        results = _named(op, getattr(torch.ops.lathe, op)(*values, " ".join([*outputs, *buffers])))
        for name in outputs:
            arguments[name] = results[name]
        for name, buffer in buffers.items():
            buffer.copy_(results[name])
        return
    _tensors.refuse_derivatives(op, arguments)
    tensors = [arguments.get(name) for name in names(op, "input", "updated")]
    integers = [arguments.get(name) or 0 for name in names(op, "integer")]
    choices = " ".join(arguments.get(name) or "-" for name in names(op, "choice"))
    for name in outputs:
        if arguments.get(name) is None:
            arguments[name] = torch.ops.lathe.empty_output(op, name, tensors, integers, choices)
    getattr(torch.ops.lathe, _writing_name(op))(*_in_order(ARGUMENTS[op], arguments))


def _example(size: Any) -> int:
    """Reads a symbolic size without tying the trace to its value."""
    return int((size.node.hint or 1) if isinstance(size, torch.SymInt) else size)


def _outline(tensor: Tensor) -> tuple[str, tuple[int, ...], tuple[int, ...]]:
    shape, strides = (tuple(map(_example, sizes)) for sizes in (tensor.shape, tensor.stride()))
    return str(tensor.dtype).removeprefix("torch."), shape, strides


def _allocate(op: str, name: str, arguments: Arguments) -> Tensor:
    described = {key: int(arguments[key]) for key in names(op, "integer") if arguments.get(key)}
    described |= {key: arguments[key] for key in names(op, "choice") if arguments.get(key)}
    shapes = {key: _outline(value) for key, value in arguments.items() if isinstance(value, Tensor)}
    output = _native.describe_output(op, described | shapes, name)
    like, axes, sizes, dtype, keeps_layout, by_columns, products = output
    model: Tensor = arguments[like]
    if keeps_layout:
        return torch.empty_like(model, dtype=getattr(torch, dtype))
    shape = []
    for first, size, span, multiple, divisor in zip(axes, sizes, *products, strict=True):
        if first >= 0:
            product = math.prod(model.shape[first : first + span])
            size = (product + multiple - 1) // multiple * multiple // divisor
        shape.append(size)
    if by_columns:
        return model.new_empty_strided(shape, (1, shape[0]), dtype=getattr(torch, dtype))
    return model.new_empty(shape, dtype=getattr(torch, dtype))


def _empty_output(
    op: str, name: str, tensors: list[Any], integers: list[int], choices: str
) -> Tensor:
    keys = names(op, "input", "updated") + names(op, "integer") + names(op, "choice")
    words = [word.strip("-") for word in choices.split()]
    return _allocate(op, name, dict(zip(keys, [*tensors, *integers, *words], strict=True)))


def _run(op: str, arguments: Arguments, outputs: tuple[str, ...]) -> None:
    if not _native.launch(op, arguments, outputs, None):
        _launchers.launch_directly(op, arguments, outputs)


def _pretend(op: str, arguments: Arguments, outputs: tuple[str, ...]) -> None:
    arguments |= {name: _allocate(op, name, arguments) for name in outputs}


def _write(op: str, *values: Any) -> None:
    _run(op, _by_name(ARGUMENTS[op], values), ())


def _return_outputs(run: Callable[..., None], op: str, *values: Any) -> Any:
    """Also those that the gradient keeps. Each of the others is an empty tensor."""
    arguments = _by_name(_read_only(op), values[:-1])
    wanted = {*values[-1].split(), *GRADIENTS[op].keeps(op, arguments)}
    outputs = names(op, "output")
    arguments |= {n: _allocate(op, n, arguments).zero_() for n in GRADIENTS[op].zeroed(arguments)}
    run(op, arguments, tuple(name for name in outputs if name in wanted))
    results = tuple(arguments[n] if n in wanted else values[0].new_empty(0) for n in outputs)
    return results if len(results) > 1 else results[0]


def _save(op: str, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    arguments = _by_name(_read_only(op), inputs[:-1])
    results = _named(op, output)
    ctx.kept = GRADIENTS[op].keeps(op, arguments)
    ctx.options = {key: arguments[key] for key in arguments.keys() - names(op, "input")}
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*(results[key] for key in results.keys() - inputs[-1].split()))
    ctx.save_for_backward(*((arguments | results)[key] for key in ctx.kept))


def _is_batched(cotangent: Tensor | None) -> bool:
    functorch = torch._C._functorch
    checks = (functorch.is_legacy_batchedtensor, functorch.is_functorch_wrapped_tensor)
    return cotangent is not None and any(check(cotangent) for check in checks)


def _differentiate(op: str, ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
    inputs = [argument.name for argument in _read_only(op)] + ["wanted"]
    needed = {name for name, needs in zip(inputs, ctx.needs_input_grad, strict=True) if needs}
    kept = ctx.options | dict(zip(ctx.kept, ctx.saved_tensors, strict=True))
    # Autograd is on during a backward pass if that is to be differentiated too.
    is_transformed = torch.is_grad_enabled() or any(map(_is_batched, cotangents))
    compute = GRADIENTS[op].compute_plainly if is_transformed else GRADIENTS[op].compute
    gradients = compute(op, kept, _named(op, cotangents), needed)
    return tuple(gradients[name] if name in needed else None for name in inputs)


def _register(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _library.define(name + schema)  # type: ignore[no-untyped-call]
    # For every device, so that a CPU tensor gets the error that names it.
    _library.impl(name, run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"lathe::{name}", fake, lib=_library)


def _register_op(op: str) -> None:
    schema = f"({', '.join(map(_declaration, ARGUMENTS[op]))}) -> ()"
    _register(_writing_name(op), schema, partial(_write, op), lambda *_: None)
    if op not in GRADIENTS:
        return
    results = ", ".join(f"Tensor {name}" for name in names(op, "output"))
    schema = f"({', '.join(map(_declaration, _read_only(op)))}, str wanted) -> ({results})"
    _register(
        op, schema, partial(_return_outputs, _run, op), partial(_return_outputs, _pretend, op)
    )
    torch.library.register_autograd(
        f"lathe::{op}", partial(_differentiate, op), setup_context=partial(_save, op), lib=_library
    )


# Tracers cannot follow a call of the extension. They expand this op into a plain allocation.
_library.define(
    "empty_output(str op, str name, Tensor?[] tensors, SymInt[] integers, str choices) -> Tensor"
)  # type: ignore[no-untyped-call]
_library.impl("empty_output", _empty_output, "CompositeImplicitAutograd")  # type: ignore[no-untyped-call]
for _op in ARGUMENTS:
    _register_op(_op)
