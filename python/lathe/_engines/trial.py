"""Seeded inputs, and the comparison of lathe's results with an engine's."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import lathe
from lathe._engines.plugin import Unfit

# The engines' chunked kernels round more often than lathe's, and end up to 1% from float64.
TOLERANCE = 0.03


class Draws:
    """The same numbers each time, with no effect on the engine's own generators."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._generator = device, torch.Generator("cpu").manual_seed(0)

    def normal(self, shape: Sequence[int], dtype: torch.dtype, deviation: float = 1) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return (deviation * values).to(self._device, dtype)

    def rows_like(self, model: Tensor, rows: int, deviation: float = 1) -> Tensor:
        return self.normal((rows, *model.shape[1:]), model.dtype, deviation)

    def slots_like(self, pool: Tensor, slots: int, deviation: float = 1) -> Tensor:
        """Each slot has the strides of one of the pool's, which may overlap within it."""
        shape, strides = pool.shape[1:], pool.stride()[1:]
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        memory = self.normal((slots, span), pool.dtype, deviation)
        return memory.as_strided((slots, *shape), (span, *strides))


def gate_from(x: Tensor, heads: int, size: int) -> Tensor:
    """A gate for the output, which both sides of a comparison can make from their rows."""
    return x[:, : heads * size].flip(1).view(-1, heads, size)


def load_kernels(entries: Sequence[Mapping[str, Any]], device: torch.device) -> None:
    lathe.prepare(entries, device=device.index or 0)


def require_same(
    case: str,
    ours: Mapping[str, Tensor],
    theirs: Mapping[str, Tensor],
    tolerance: float = TOLERANCE,
) -> None:
    """Row by row, so that one slot that is left unwritten shows."""
    if ours.keys() != theirs.keys():
        raise Unfit(f"for {case}, lathe has {len(ours)} results, and the engine {len(theirs)}")
    for name, expected in theirs.items():
        got = ours[name]
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            raise Unfit(
                f"for {case}, lathe's {name} is {got.dtype} {list(got.shape)}, "
                f"and the engine's {expected.dtype} {list(expected.shape)}"
            )
        got, expected = (tensor.float().flatten(1) for tensor in (got, expected))
        distance = (got - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-30)
        if not (worst := distance.nan_to_num(torch.inf).max().item()) <= tolerance:
            raise Unfit(f"for {case}, lathe's {name} is {worst:.0%} off the engine's")
