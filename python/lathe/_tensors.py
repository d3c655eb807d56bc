"""Allocation and streams for PyTorch's tensors, as _arrays.py has them for other arrays."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]


def empty(like: Tensor, shape: tuple[int, ...] | None = None, dtype: str | None = None) -> Tensor:
    kind = None if dtype is None else getattr(torch, dtype)
    return like.new_empty(like.shape if shape is None else shape, dtype=kind)


def mark_written(*outputs: object) -> None:
    """Lets autograd notice if it had saved one of these."""
    for output in outputs:
        if isinstance(output, Tensor) and not output.is_inference():
            torch.autograd.graph.increment_version(output)


class Exported:
    """A tensor as a plain DLPack array. Its own `__dlpack__` refuses if it needs a gradient."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.tensor.__dlpack_device__()

    def __dlpack__(self, stream: int) -> object:
        return to_dlpack(self.tensor)


def call_by_capsules(function: Callable[..., Any], stream: int | None, *arguments: Any) -> Any:
    """For PyTorch from before DLPack's C exchange table."""
    if stream is None and arguments[0].is_cuda:
        stream = torch.cuda.current_stream(arguments[0].device).cuda_stream
    return function(stream, *(Exported(a) if isinstance(a, Tensor) else a for a in arguments))


def _call_directly(function: Callable[..., Any], stream: int | None, *arguments: Any) -> Any:
    return function(stream, *arguments)


call = _call_directly if hasattr(Tensor, "__dlpack_c_exchange_api__") else call_by_capsules
