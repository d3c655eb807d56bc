"""Chooses what allocates and launches for a call, by the framework of its first array."""

import sys
from collections.abc import Callable
from typing import Any, Protocol

from lathe import _arrays
from lathe.errors import ArgumentError


class Launcher(Protocol):
    """Serves one call. What it allocates is safe to use on the call's stream."""

    @property
    def stream(self) -> int | None: ...

    def empty(
        self, like: Any, shape: tuple[int, ...] | None = None, dtype: str | None = None
    ) -> Any: ...

    def call(self, function: Callable[..., Any], *fields: Any) -> Any:
        """Calls a function of the extension with the stream and the fields."""

    def finish(self, first: Any, *outputs: Any) -> None:
        """After the launch."""


def is_tensor(array: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def launcher_for(op: str, name: str, first: Any, stream: int | None) -> Launcher:
    if stream is not None and not isinstance(stream, int):
        raise ArgumentError(f"{op}: stream must be a CUDA stream's handle, as an int")
    if is_tensor(first):
        import lathe._tensors as tensors

        return tensors.TensorLauncher(op, stream)
    _arrays.require_array(op, name, first)
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(first, cupy.ndarray):
        return _arrays.CupyLauncher(cupy, first, stream)
    return _arrays.ArrayLauncher(stream)
