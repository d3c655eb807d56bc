"""Launches with the allocator and the streams of the first array's framework."""

import sys
from typing import Any, Protocol

from lathe import _arrays, _native
from lathe._ops import ARGUMENTS, Arguments, awkward_inputs, names
from lathe.errors import ArgumentError


class Launcher(Protocol):
    """Serves one call. What it allocates is safe to use on the call's stream."""

    @property
    def stream(self) -> int | None: ...

    def empty(self, like: Any, shape: tuple[int, ...] | None, dtype: str | None) -> Any:
        """On the device of `like`. None means its shape and layout, or its dtype."""

    def empty_by_columns(self, like: Any, shape: tuple[int, ...], dtype: str | None) -> Any:
        """A matrix whose first axis has the stride 1."""

    def dense(self, array: Any) -> Any:
        """A contiguous copy."""

    def export(self, value: Any) -> Any:
        """What the extension is given in place of an argument's value."""

    def finish(self, first: Any, written: list[Any]) -> None:
        """After the launch."""


def launcher_for(op: str, arguments: Arguments, name: str) -> Launcher:
    """`name` is that of the first array."""
    first, stream = arguments[name], arguments.get("stream")
    if stream is not None and not isinstance(stream, int):
        raise ArgumentError(f"{op}: stream must be a CUDA stream's handle, as an int")
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and isinstance(first, torch.Tensor):
        import lathe._tensors as tensors

        tensors.refuse_derivatives(op, arguments)
        return tensors.TensorLauncher(first, stream)
    if cupy is not None and isinstance(first, cupy.ndarray):
        return _arrays.CupyLauncher(cupy, first, stream)
    if not hasattr(first, "__dlpack__"):
        kind = type(first).__name__
        raise ArgumentError(f"{op}: {name} must be a tensor or another DLPack array, got {kind}")
    return _arrays.ArrayLauncher(stream)


def launch_directly(op: str, arguments: Arguments, outputs: tuple[str, ...]) -> None:
    launcher = launcher_for(op, arguments, ARGUMENTS[op][0].name)
    for name in awkward_inputs(op, arguments):
        arguments[name] = launcher.dense(arguments[name])

    def allocate(name: str, like: str, shape: Any, dtype: str | None, by_columns: bool) -> Any:
        empty = launcher.empty_by_columns if by_columns else launcher.empty
        arguments[name] = empty(arguments[like], shape, dtype)
        return launcher.export(arguments[name])

    exported = {name: launcher.export(value) for name, value in arguments.items()}
    _native.launch(op, exported | {"stream": launcher.stream}, outputs, allocate)
    written = [arguments.get(name) for name in names(op, "output", "updated")]
    launcher.finish(arguments[ARGUMENTS[op][0].name], written)
