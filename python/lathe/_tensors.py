"""The launcher for PyTorch's tensors, and what autograd and tracers must not miss."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from lathe._ops import GRADIENTS, Arguments
from lathe.errors import ArgumentError

HAS_EXCHANGE_TABLE = hasattr(Tensor, "__dlpack_c_exchange_api__")


def needs_gradient(values: Iterable[object]) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(value, Tensor) and value.requires_grad for value in values
    )


def refuse_tangents(op: str, values: Iterable[object]) -> None:
    """PyTorch would drop them with no error."""
    if forward_ad._current_level < 0:
        return
    duals = (forward_ad.unpack_dual(v) for v in values if isinstance(v, Tensor))  # type: ignore[no-untyped-call]
    if any(dual.tangent is not None for dual in duals):
        raise ArgumentError(f"{op} has no forward-mode derivative, but a tensor has a tangent")


def refuse_derivatives(op: str, arguments: Arguments) -> None:
    refuse_tangents(op, arguments.values())
    if not needs_gradient(arguments.values()):
        return
    if op in GRADIENTS:
        raise ArgumentError(f"{op}: outputs cannot be given under autograd; use torch.no_grad()")
    remedy = "leave out windows and pool, or " if op == "gated_delta_layer" else ""
    raise ArgumentError(f"{op} has no gradient; {remedy}call it under torch.no_grad()")


def needs_dispatcher(op: str, arguments: Arguments) -> bool:
    """Whether a tracer, autograd or a tensor's subclass has to see the call."""
    is_watched = (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        or (op in GRADIENTS and needs_gradient(arguments.values()))
    )
    if arguments.get("stream") is None:
        kinds = (type(value) for value in arguments.values() if isinstance(value, Tensor))
        return is_watched or any(kind not in (Tensor, torch.nn.Parameter) for kind in kinds)
    if is_watched:
        raise ArgumentError(
            f"{op}: under autograd or tracing, set the stream with torch.cuda.stream; "
            "or call it under torch.no_grad()"
        )
    return False


class Exported:
    """For PyTorch with no exchange table, whose own export refuses what needs a gradient."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.tensor.__dlpack_device__()

    def __dlpack__(self, stream: int, max_version: object) -> object:
        if self.tensor.is_neg():
            raise BufferError("it has its negative bit set; pass its resolve_neg()")
        return to_dlpack(self.tensor)


class TensorLauncher:
    def __init__(self, first: Tensor, stream: int | None) -> None:
        self.stream = stream
        self.is_foreign_stream = stream is not None and first.is_cuda
        if stream is None and first.is_cuda and not HAS_EXCHANGE_TABLE:
            self.stream = torch.cuda.current_stream(first.device).cuda_stream

    def empty(self, like: Tensor, shape: tuple[int, ...] | None, dtype: str | None) -> Tensor:
        kind = None if dtype is None else getattr(torch, dtype)
        if shape is None:
            return self._made_on_stream(like.device, lambda: torch.empty_like(like, dtype=kind))
        return self._made_on_stream(like.device, lambda: like.new_empty(shape, dtype=kind))

    def empty_by_columns(self, like: Any, shape: tuple[int, ...], dtype: str | None) -> Any:
        return self.empty(like, shape[::-1], dtype).T

    def dense(self, array: Any) -> Any:
        is_ours = isinstance(array, Tensor)
        return self._made_on_stream(array.device, array.contiguous) if is_ours else array

    def _made_on_stream(self, device: torch.device, make: Callable[[], Tensor]) -> Tensor:
        """PyTorch reuses freed memory in the order of the stream that it was allocated on."""
        if not self.is_foreign_stream or device.type != "cuda":
            return make()
        with torch.cuda.stream(_stream_of(self.stream or 0, device)):
            tensor = make()
        tensor.record_stream(torch.cuda.current_stream(device))
        return tensor

    def export(self, value: Any) -> Any:
        return value if HAS_EXCHANGE_TABLE or not isinstance(value, Tensor) else Exported(value)

    def finish(self, first: Any, written: list[Any]) -> None:
        """Lets autograd notice if it had saved one of the outputs."""
        for output in written:
            if isinstance(output, Tensor) and not output.is_inference():
                torch.autograd.graph.increment_version(output)


def _stream_of(handle: int, device: torch.device) -> torch.cuda.Stream:
    # Both 0 and 1 name the default stream, and ExternalStream takes neither for that.
    if handle in (0, 1):
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(handle, device)  # type: ignore[no-untyped-call]
