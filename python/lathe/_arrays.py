"""Allocation and streams for DLPack arrays other than PyTorch's."""

import sys
from collections.abc import Callable
from typing import Any

from lathe.errors import ArgumentError


def _cupy_for(array: object) -> Any:
    cupy = sys.modules.get("cupy")
    return cupy if cupy is not None and isinstance(array, cupy.ndarray) else None


def empty(like: Any, shape: tuple[int, ...] | None = None, dtype: str | None = None) -> Any:
    """A new array of the framework and device of `like`, and by default its shape and dtype."""
    shape = like.shape if shape is None else shape
    if cupy := _cupy_for(like):
        with like.device:
            return cupy.empty(shape, dtype or like.dtype)
    if not hasattr(like, "__array_namespace__"):
        raise ArgumentError(f"cannot allocate a {type(like).__name__}; pass the outputs")
    space = like.__array_namespace__()
    kind = like.dtype if dtype is None else getattr(space, dtype)
    return space.empty(shape, dtype=kind, device=like.device)


def mark_written(*_outputs: object) -> None:
    """Only PyTorch needs to be told."""


def require_array(op: str, name: str, array: object) -> None:
    if not hasattr(array, "__dlpack__"):
        kind = type(array).__name__
        raise ArgumentError(f"{op}: {name} must be a tensor or another DLPack array, got {kind}")


def call(function: Callable[..., Any], stream: int | None, x: Any, *rest: object) -> Any:
    """Calls a native op on `stream`, or else on the current stream of x's framework."""
    if stream is None and (cupy := _cupy_for(x)):
        stream = cupy.cuda.get_current_stream(x.device.id).ptr
    return function(stream, x, *rest)
