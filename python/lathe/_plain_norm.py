"""The norms' formulas of docs/norm.md, in PyTorch's own ops."""

import torch
from torch import Tensor
from torch.nn.functional import silu


def plain_norm(
    op: str,
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float,
    bias: Tensor | None = None,
    gate: Tensor | None = None,
    axes: int | None = None,
    weight_offset: bool = False,
    gate_mode: str | None = None,
    rounding: str = "once",
) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    row = tuple(range(-(axes or 1), 0))

    def rounded_early(value: Tensor) -> Tensor:
        return value.to(x.dtype).to(wide) if rounding == "twice" else value

    y = x.to(wide)
    if gate is not None and gate_mode == "silu_before":
        y, gate = y * silu(gate.to(wide)), None
    if op == "layer_norm":
        y = y - y.mean(row, keepdim=True)
    y = rounded_early(y * (y.square().mean(row, keepdim=True) + eps).rsqrt())
    if weight is not None:
        y = y * (weight.to(wide) + weight_offset)
    if bias is not None:
        y = y + bias.to(wide)
    if gate is not None:
        y = rounded_early(y) * (torch.sigmoid if gate_mode == "sigmoid" else silu)(gate.to(wide))
    return y.to(x.dtype)
