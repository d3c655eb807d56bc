"""Which views the norms' kernels read as they lie. docs/norm.md has the rules."""

from typing import Any

from lathe._ops import Arguments

_ROW_INPUTS = ("x", "residual", "gate", "dy", "dresidual", "weight", "bias")
_MOST_ROW_AXES = 3


def _strides_of(array: Any) -> tuple[int, ...] | None:
    """In elements, for PyTorch's and CuPy's arrays that are not contiguous."""
    if hasattr(array, "is_contiguous"):
        return None if array.is_contiguous() else tuple(array.stride())
    if not getattr(getattr(array, "flags", None), "c_contiguous", True):
        return tuple(stride // array.itemsize for stride in array.strides)
    return None


def is_awkward(array: Any, axes: int) -> bool:
    strides = _strides_of(array)
    if strides is None:
        return False
    dense = 1
    for size, stride in reversed(list(zip(array.shape[-axes:], strides[-axes:], strict=True))):
        if size > 1 and stride != dense:
            return True
        dense *= size
    return min(strides, default=0) < 0 or sum(n > 1 for n in array.shape[:-axes]) > _MOST_ROW_AXES


def awkward_rows(arguments: Arguments) -> list[str]:
    axes = arguments.get("axes") or 1
    if not isinstance(axes, int):
        return []
    return [name for name in _ROW_INPUTS if is_awkward(arguments.get(name), axes)]
