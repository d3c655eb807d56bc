"""Each op's arguments, as the library lists them, and the gradients that the families add."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from lathe import _native

# A call's values by their names in the C API. It may also have "stream".
Arguments = dict[str, Any]


class Argument(NamedTuple):
    name: str
    role: str
    required: bool
    zero_means_default: bool


class Gradient(NamedTuple):
    """`keeps(op, arguments)` names the tensors that the backward pass needs, outputs among them.

    `compute(op, kept, cotangents, needed)` gives the gradients of the inputs named in `needed`.
    `kept` has those tensors and the call's options, and a cotangent may be None.

    `compute_plainly` does the same with PyTorch's ops alone, which can be differentiated again.

    `adapt(op, arguments)` readies a call that needs a gradient. It returns the buffers that it has
    taken out of `arguments`, into which those outputs are then copied.

    `zeroed(arguments)` names the outputs that the kernels may leave parts of unwritten.
    """

    keeps: Callable[[str, Arguments], list[str]]
    compute: Callable[[str, Arguments, Arguments, set[str]], Arguments]
    compute_plainly: Callable[[str, Arguments, Arguments, set[str]], Arguments]
    adapt: Callable[[str, Arguments], Arguments] = lambda _op, _arguments: {}
    zeroed: Callable[[Arguments], list[str]] = lambda _: []


def _arguments_of(op: dict[str, Any]) -> tuple[Argument, ...]:
    return tuple(
        Argument(*(listed[field] for field in Argument._fields))
        for listed in op["arguments"]
        if listed["used"] and listed["role"] not in ("reserved", "workspace_bytes")
    )


_LISTING = json.loads(_native.list_ops())
ARGUMENTS = {op["name"]: _arguments_of(op) for op in _LISTING["ops"]}
DTYPES: list[str] = _LISTING["dtypes"]  # NumPy's names, at the places of their lathe_dtype
GRADIENTS: dict[str, Gradient] = {}
# For ops that take any strides: names the inputs of a call that the kernels need dense copies of.
AWKWARD_INPUTS: dict[str, Callable[[Arguments], list[str]]] = {}


def awkward_inputs(op: str, arguments: Arguments) -> list[str]:
    return AWKWARD_INPUTS[op](arguments) if op in AWKWARD_INPUTS else []


def names(op: str, *roles: str) -> list[str]:
    return [argument.name for argument in ARGUMENTS[op] if argument.role in roles]
