"""Replacements for PyTorch's modules, with the same arguments, parameters and results.

They run PyTorch's own code wherever the kernels cannot give its result.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad

from lathe._launch import launch
from lathe._ops import Arguments
from lathe.errors import ArgumentError, Error

__all__ = ["LayerNorm", "RMSNorm"]

# Other subclasses, such as DTensor, have rules for PyTorch's ops and none for lathe's.
_PLAIN_TYPES = (Tensor, type(None), torch.nn.Parameter, FakeTensor)


def _is_served(x: Tensor) -> bool:
    return x.is_cuda


def _are_plain(x: Any, *others: Any) -> bool:
    """Whether these are ordinary tensors on a GPU, with no transform at work. Some may be None."""
    for other in others:
        if type(other) not in _PLAIN_TYPES:
            return False
    return (
        type(x) in _PLAIN_TYPES
        and x is not None
        and _is_served(x)
        and x.layout is torch.strided
        and not x.is_nested
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
    )


def _attempt(op: str, arguments: Arguments) -> Tensor | None:
    """The op's output, or None if it does not take these arguments. Nothing then ran."""
    try:
        launch(op, arguments, ("out",))
    except Error as error:
        if error.status not in ("invalid_argument", "unsupported"):
            raise
        return None
    out: Tensor = arguments["out"]
    return out


def _normalise(op: str, module: Any, x: Any, bias: Any, eps: float | None) -> Tensor | None:
    weight, shape = module.weight, tuple(module.normalized_shape)
    if not shape or not _are_plain(x, weight, bias) or not x.is_floating_point():
        return None
    if x.shape[-len(shape) :] != shape:
        raise ArgumentError(f"the input must end in the shape {list(shape)}, got {list(x.shape)}")
    # Autocast has PyTorch's norms widen their input.
    if x.numel() == 0 or (x.element_size() < 4 and torch._C._is_any_autocast_enabled()):
        return None
    if not x.is_contiguous():
        # For such an input, the layout of PyTorch's result depends on the op and the device.
        if x.stride(-1) != 1:
            return None
        # The kernels keep the order of the axes in memory, where PyTorch's result is contiguous.
        is_in_order = all(outer >= inner for outer, inner in pairwise(x.stride()))
        x = x if is_in_order and len(shape) == 1 and x.dim() <= 3 else x.contiguous()
    if eps is None:
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    return _attempt(op, {"x": x, "weight": weight, "bias": bias, "eps": eps, "axes": len(shape)})


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`, with its arguments and parameters, on lathe's kernels."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            out = _normalise("rms_norm", self, x, None, self.eps)
            if out is not None:
                return out
        return torch.nn.functional.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`, with its arguments and parameters, on lathe's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            out = _normalise("layer_norm", self, input, self.bias, self.eps)
            if out is not None:
                return out
        shape = self.normalized_shape
        return torch.nn.functional.layer_norm(input, shape, self.weight, self.bias, self.eps)
