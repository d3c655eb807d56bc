"""Allocation and streams for DLPack arrays, and checks that import no framework."""

import sys
from collections.abc import Callable
from typing import Any

from lathe.errors import ArgumentError


def any_requires_grad(arrays: tuple[Any, ...]) -> bool:
    for array in arrays:  # noqa: SIM110 (a generator takes three times as long)
        if array is not None and getattr(array, "requires_grad", False):
            return True
    return False


def mark_written(torch: Any, *outputs: object) -> None:
    """Lets PyTorch's autograd notice if it had saved one of these."""
    for output in outputs:
        if output is not None and isinstance(output, torch.Tensor) and not output.is_inference():
            torch.autograd.graph.increment_version(output)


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


def require_array(op: str, name: str, array: object) -> None:
    if not hasattr(array, "__dlpack__"):
        kind = type(array).__name__
        raise ArgumentError(f"{op}: {name} must be a tensor or another DLPack array, got {kind}")


def current_stream(array: Any) -> int | None:
    cupy = _cupy_for(array)
    return None if cupy is None else int(cupy.cuda.get_current_stream(array.device.id).ptr)


def call(function: Callable[..., Any], stream: int | None, x: Any, *rest: object) -> Any:
    """Calls a native op on `stream`, or else on the current stream of x's framework."""
    stream = current_stream(x) if stream is None else stream
    return function(stream, x, *rest)
