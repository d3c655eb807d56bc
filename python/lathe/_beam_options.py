"""Checks BeamSearch's slots and options, and brings them to the GPU without waiting for it."""

from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lathe.errors import ArgumentError

_MOST = 2**31 - 1


class _Kind(NamedTuple):
    dtype: torch.dtype
    least: float = -torch.finfo(torch.float32).max
    most: float = torch.finfo(torch.float32).max
    axes: int = 1  # with that of the slots


def _checked_number(name: str, value: Any, kind: _Kind) -> Any:
    if name == "early_stopping":
        if not isinstance(value, bool) and value != "never":
            raise ArgumentError(f"early_stopping must be True, False or 'never', got {value!r}")
        return 2 if value == "never" else int(value)
    is_real = kind.dtype.is_floating_point
    if isinstance(value, bool) or not isinstance(value, Real if is_real else Integral):
        raise ArgumentError(f"{name} must hold {'numbers' if is_real else 'ints'}, got {value!r}")
    if not kind.least <= float(value) <= kind.most:
        allowed = "finite" if is_real else f"from {kind.least} to {kind.most}"
        raise ArgumentError(f"{name} must be {allowed}, got {value}")
    return value


def _checked(name: str, value: Any, kind: _Kind, depth: int = 0) -> Any:
    """As Python's numbers and lists."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if depth < kind.axes and isinstance(value, list | tuple | range):
        return [_checked(name, item, kind, depth + 1) for item in value]
    return _checked_number(name, value, kind)


class BeamOptions:
    """Values on the host are checked. Those in a tensor are left to the kernel, which clamps."""

    def __init__(
        self, count: int, max_length: int, device: torch.device, given: dict[str, Any]
    ) -> None:
        self.count, self.device = count, device
        self.kinds = {
            "end_ids": _Kind(torch.int64, -_MOST, _MOST, axes=2),
            "max_new_tokens": _Kind(torch.int64, 1, max_length),
            "length_penalty": _Kind(torch.float32),
            "early_stopping": _Kind(torch.int64),
            "diversity_rate": _Kind(torch.float32),
            "prompt_lengths": _Kind(torch.int64, 0, _MOST),
        }
        known = [*self.kinds, "without_pool"]
        for name in given.keys() - known:
            raise ArgumentError(f"BeamSearch has no option {name!r}; it has {', '.join(known)}")
        self.without_pool = bool(given.get("without_pool"))
        self.defaults = {
            name: self._rows(name, given[name], count).clone()
            for name in self.kinds
            if given.get(name) is not None
        }

    def slots(self, slots: Any, may_repeat: bool = False) -> Any:
        if slots is None or isinstance(slots, Tensor):
            return slots
        numbers = _checked("slots", slots, _Kind(torch.int64, 0, self.count - 1))
        if not isinstance(numbers, list):
            raise ArgumentError(f"slots must be a list, got {slots!r}")
        if not may_repeat and len(set(numbers)) < len(numbers):
            raise ArgumentError(f"slots must all be different, got {numbers}")
        return self._uploaded(numbers, torch.int64)

    def for_slots(self, slots: Tensor | None, **given: Any) -> dict[str, Any]:
        """Each option, with a row for each of the slots."""
        count = self.count if slots is None else len(slots)
        tables = {}
        for name in self.kinds:
            table = self.defaults.get(name)
            if given[name] is not None:
                table = self._rows(name, given[name], count)
            elif table is not None and slots is not None and len(table) > 1:
                table = table[slots.clamp(0, self.count - 1)]
            tables[name] = None if table is None else table.expand(count, *table.shape[1:])
        return tables

    def _rows(self, name: str, value: Any, count: int) -> Tensor:
        """One for all slots, or one for each."""
        kind = self.kinds[name]
        if not isinstance(value, Tensor):
            table = self._uploaded(_padded(_checked(name, value, kind)), kind.dtype)
        elif value.is_floating_point() and not kind.dtype.is_floating_point:
            raise ArgumentError(f"{name} must hold ints, got a tensor of {value.dtype}")
        elif value.device.type != self.device.type:
            table = self._uploaded(value.tolist(), kind.dtype)
        else:
            table = value.to(self.device, kind.dtype)
        if table.dim() < kind.axes:
            return table.reshape(*[1] * (kind.axes - 1), table.numel())
        if table.dim() > kind.axes or len(table) != count:
            shape = list(table.shape)
            raise ArgumentError(
                f"{name} must be one for all {count} slots or for each, got {shape}"
            )
        return table

    def _uploaded(self, values: Any, dtype: torch.dtype) -> Tensor:
        """A copy from pageable memory would wait for the stream."""
        if not isinstance(values, list):
            return torch.full((), values, dtype=dtype, device=self.device)
        staged = torch.tensor(
            values, dtype=dtype, device="cpu", pin_memory=self.device.type == "cuda"
        )
        return staged.to(self.device, non_blocking=True)


def _padded(values: Any) -> Any:
    """Requests may have different numbers of end ids. The kernel passes negative ones over."""
    if not isinstance(values, list) or not any(isinstance(row, list) for row in values):
        return values
    rows = [row if isinstance(row, list) else [row] for row in values]
    width = max(map(len, rows))
    return [row + [-1] * (width - len(row)) for row in rows]
