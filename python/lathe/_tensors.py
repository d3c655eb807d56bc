"""Allocates and launches for one call on PyTorch's tensors, and keeps autograd informed."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from lathe.errors import ArgumentError


def needs_gradient(fields: Iterable[object]) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(field, Tensor) and field.requires_grad for field in fields
    )


def refuse_tangents(op: str, fields: Iterable[object]) -> None:
    """PyTorch would drop them with no error."""
    if forward_ad._current_level < 0:
        return
    duals = (forward_ad.unpack_dual(f) for f in fields if isinstance(f, Tensor))  # type: ignore[no-untyped-call]
    if any(dual.tangent is not None for dual in duals):
        raise ArgumentError(f"{op} has no forward-mode derivative, but a tensor has a tangent")


def refuse_derivatives(op: str, fields: tuple[object, ...]) -> None:
    refuse_tangents(op, fields)
    if needs_gradient(fields):
        raise ArgumentError(f"{op} has no gradient; call it under torch.no_grad()")


class Exported:
    """A tensor as a plain DLPack array. Its own `__dlpack__` refuses if it needs a gradient."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.tensor.__dlpack_device__()

    def __dlpack__(self, stream: int, max_version: object) -> object:
        if self.tensor.is_neg():
            raise BufferError("it has its negative bit set; pass its resolve_neg()")
        return to_dlpack(self.tensor)


def call_by_capsules(function: Callable[..., Any], stream: int | None, *arguments: Any) -> Any:
    """For PyTorch from before DLPack's C exchange table."""
    if stream is None and arguments[0].is_cuda:
        stream = torch.cuda.current_stream(arguments[0].device).cuda_stream
    return function(stream, *(Exported(a) if isinstance(a, Tensor) else a for a in arguments))


def _call_directly(function: Callable[..., Any], stream: int | None, *arguments: Any) -> Any:
    return function(stream, *arguments)


call = _call_directly if hasattr(Tensor, "__dlpack_c_exchange_api__") else call_by_capsules


class TensorLauncher:
    def __init__(self, op: str, stream: int | None = None) -> None:
        self.op, self.stream = op, stream

    def empty(
        self, like: Tensor, shape: tuple[int, ...] | None = None, dtype: str | None = None
    ) -> Tensor:
        sizes = like.shape if shape is None else shape
        kind = None if dtype is None else getattr(torch, dtype)
        if self.stream is None or not like.is_cuda:
            return like.new_empty(sizes, dtype=kind)
        # PyTorch reuses freed memory in the order of the stream that it was allocated on.
        with torch.cuda.stream(_stream_of(self.stream, like.device)):
            tensor = like.new_empty(sizes, dtype=kind)
        tensor.record_stream(torch.cuda.current_stream(like.device))
        return tensor

    def call(self, function: Callable[..., Any], *fields: Any) -> Any:
        refuse_derivatives(self.op, fields)
        return call(function, self.stream, *fields)

    def finish(self, first: Any, *outputs: Any) -> None:
        """Lets autograd notice if it had saved one of the outputs."""
        for output in outputs:
            if isinstance(output, Tensor) and not output.is_inference():
                torch.autograd.graph.increment_version(output)


def _stream_of(handle: int, device: torch.device) -> torch.cuda.Stream:
    # Both 0 and 1 name the default stream, and ExternalStream takes neither for that.
    if handle in (0, 1):
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(handle, device)  # type: ignore[no-untyped-call]
