"""Your own CUDA C++ templates, through lathe's compiler and cache. See docs/templates.md."""

import ctypes
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from lathe import _native
from lathe._launchers import launcher_for
from lathe._ops import DTYPES
from lathe.errors import ArgumentError

_FLOAT_FORMATS = {4: "f", 8: "d"}
_POINTER_BYTES = 8


def _constant(name: str, value: Any) -> tuple[str, int, int, float]:
    if isinstance(value, ctypes.c_int64):
        return name, DTYPES.index("int64"), value.value, 0
    if isinstance(value, ctypes.c_double):
        return name, DTYPES.index("float64"), 0, value.value
    if isinstance(value, float):
        return name, DTYPES.index("float32"), 0, value
    if not isinstance(value, int) or not -(2**31) <= value < 2**31:
        raise ArgumentError(
            f"the constant {name} must be a bool, an int of 32 bits, a float, a ctypes.c_int64 or "
            f"a ctypes.c_double, got {value!r}"
        )
    return name, DTYPES.index("bool" if isinstance(value, bool) else "int32"), value, 0


def _is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__")


def _bytes_of(value: Any, size: int) -> bytes:
    """A plain number takes its parameter's size."""
    if value is None:
        return bytes(_POINTER_BYTES)
    if isinstance(value, int):
        return value.to_bytes(size, "little", signed=value < 0)
    if isinstance(value, float):
        return struct.pack(_FLOAT_FORMATS.get(size, "d"), value)
    return bytes(memoryview(value))


def _sizes(name: str, given: int | Sequence[int], count: int) -> list[int]:
    sizes = [*given] if isinstance(given, Sequence) else [given]
    if not 1 <= len(sizes) <= count or not all(
        isinstance(n, int) and 0 <= n < 2**32 for n in sizes
    ):
        many = f", or up to {count} of them" if count > 1 else ""
        raise ArgumentError(f"{name} must be an int from 0 to 2^32 - 1{many}, got {given!r}")
    return sizes + [1] * (count - len(sizes))


class Kernel:
    """Compiles `entry`, an `extern "C" __global__` function, or takes it from the cache.

    `headers` has the text for each name that the source includes. Each of `constants` is declared
    `constexpr` ahead of it. It is loaded on `device` now, and on any other at its first launch.
    """

    def __init__(
        self,
        source: str,
        entry: str,
        *,
        headers: Mapping[str, str] | None = None,
        constants: Mapping[str, Any] | None = None,
        device: int = 0,
    ) -> None:
        self.entry = entry
        declared = tuple(_constant(*item) for item in (constants or {}).items())
        self._kernel, self._parameter_bytes = _native.create_kernel(
            source, entry, tuple((headers or {}).items()), declared, device
        )

    def _argument(self, name: str, value: Any, size: int) -> Any:
        try:
            encoded = value if _is_array(value) else _bytes_of(value, size)
        except (TypeError, OverflowError) as error:
            raise ArgumentError(
                f"{self.entry}: {name} does not fit its parameter of {size} bytes: {error}"
            ) from None
        given = _POINTER_BYTES if _is_array(value) else len(encoded)
        if given != size:
            raise ArgumentError(f"{self.entry}: {name} has {given} bytes, its parameter {size}")
        return encoded

    def __call__(
        self,
        *arguments: Any,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        cluster: int = 1,
        shared_bytes: int = 0,
        stream: int | None = None,
    ) -> None:
        """An array gives its address, and None a null pointer. The first array names the GPU."""
        count = len(self._parameter_bytes)
        if len(arguments) != count:
            raise ArgumentError(f"{self.entry} takes {count} arguments, got {len(arguments)}")
        named = {
            f"argument {i}": self._argument(f"argument {i}", value, size)
            for i, (value, size) in enumerate(zip(arguments, self._parameter_bytes, strict=True))
        }
        first = next((name for name, value in named.items() if _is_array(value)), None)
        if first is None:
            raise ArgumentError(f"{self.entry}: one argument must be an array, to name the GPU")
        blocks = _sizes("grid", grid, 3)
        sizes = [*([0, 1, 1] if 0 in blocks else blocks), *_sizes("block", block, 3)]
        sizes += _sizes("cluster", cluster, 1) + _sizes("shared_bytes", shared_bytes, 1)
        launcher = launcher_for(self.entry, named | {"stream": stream}, first)
        exported = tuple(map(launcher.export, named.values()))
        _native.launch_kernel(self._kernel, self.entry, exported, tuple(sizes), launcher.stream)
        launcher.finish(named[first], [])
