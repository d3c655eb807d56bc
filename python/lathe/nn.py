"""Drop-in modules for PyTorch's, with the same arguments, parameters and state dicts.

Off the GPU they run as PyTorch's do. Under autocast the result keeps the input's dtype.
"""

import torch
from torch import Tensor

from lathe import norm
from lathe.errors import ArgumentError


def _is_served(x: Tensor) -> bool:
    return x.is_cuda


def _checked(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if x.shape[-len(shape) :] != shape:
        raise ArgumentError(f"the input must end in the shape {list(shape)}, got {list(x.shape)}")
    # The kernels take rows with two strides at most.
    return x if len(shape) == 1 and x.dim() <= 3 and x.stride(-1) == 1 else x.contiguous()


class RMSNorm(torch.nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if not _is_served(x):
            return super().forward(x)
        # PyTorch's default is the epsilon of the type that it computes in.
        default = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
        shape = self.normalized_shape
        eps = default if self.eps is None else self.eps
        return norm.rms_norm(_checked(x, shape), self.weight, eps, axes=len(shape))


class LayerNorm(torch.nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        if not _is_served(input):
            return super().forward(input)
        shape = self.normalized_shape
        x = _checked(input, shape)
        return norm.layer_norm(x, self.weight, self.bias, self.eps, axes=len(shape))
