"""Launchers for DLPack arrays other than PyTorch's."""

from typing import Any

from lathe import _native
from lathe.errors import ArgumentError


class _Unshared:
    """An array that only lathe has seen so far, and so may fill even if its type is immutable."""

    def __init__(self, array: Any) -> None:
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class ArrayLauncher:
    """For a framework whose streams lathe does not know, such as JAX."""

    def __init__(self, stream: int | None) -> None:
        self.stream = stream
        self.allocated: dict[int, _Unshared] = {}

    def empty(self, like: Any, shape: tuple[int, ...] | None, dtype: str | None) -> Any:
        if not hasattr(like, "__array_namespace__"):
            raise ArgumentError(f"cannot allocate a {type(like).__name__}; pass the outputs")
        space = like.__array_namespace__()
        kind = like.dtype if dtype is None else getattr(space, dtype)
        array = space.empty(like.shape if shape is None else shape, dtype=kind, device=like.device)
        self.allocated[id(array)] = _Unshared(array)
        return array

    def empty_by_columns(self, like: Any, shape: tuple[int, ...], dtype: str | None) -> Any:
        """Such a framework has no say in strides, so this has the same values by rows."""
        return self.empty(like, shape, dtype)

    def dense(self, array: Any) -> Any:
        """No copy could be ordered before the launch, which then names the array's fault."""
        return array

    def export(self, value: Any) -> Any:
        return self.allocated.get(id(value), value)

    def finish(self, first: Any, written: list[Any]) -> None:
        """Only waiting keeps the framework from reading or freeing an array too early."""
        if self.stream is None or self.allocated:
            _native.wait_for_call(self.stream, first)


class CupyLauncher:
    def __init__(self, cupy: Any, first: Any, stream: int | None) -> None:
        self.cupy = cupy
        self.current = cupy.cuda.get_current_stream(first.device.id)
        self.stream = self.current.ptr if stream is None else stream

    def empty(self, like: Any, shape: tuple[int, ...] | None, dtype: str | None) -> Any:
        with like.device, self._on_stream():
            if shape is None:
                return self.cupy.empty_like(like, dtype)
            # CuPy has no fp8, so it gets the bytes.
            return self.cupy.empty(
                shape, "uint8" if dtype == "float8_e4m3fn" else dtype or like.dtype
            )

    def empty_by_columns(self, like: Any, shape: tuple[int, ...], dtype: str | None) -> Any:
        return self.empty(like, shape[::-1], dtype).T

    def dense(self, array: Any) -> Any:
        if not isinstance(array, self.cupy.ndarray):
            return array
        with array.device, self._on_stream():
            return self.cupy.ascontiguousarray(array)

    def _on_stream(self) -> Any:
        """CuPy reuses freed memory in the order of the stream that it was allocated on."""
        is_current = self.stream == self.current.ptr
        return self.current if is_current else self.cupy.cuda.ExternalStream(self.stream)

    def export(self, value: Any) -> Any:
        return value

    def finish(self, first: Any, written: list[Any]) -> None:
        """The stream keeps the order."""
