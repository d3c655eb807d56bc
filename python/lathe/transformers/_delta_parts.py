"""Where each family of models keeps the parts of a delta-rule layer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Parts(NamedTuple):
    sizes: dict[str, int]  # as a manifest names them
    gates: Any  # the module that has A_log and dt_bias
    norm: Any
    project_out: Any
    lower_bound: float | None = None


def decays_by_channel(module: Any) -> bool:
    return "forget_gate" in module._modules


def sizes_of(module: Any) -> dict[str, int]:
    if decays_by_channel(module):
        heads = {"key_heads": module.num_heads, "value_heads": module.num_heads}
        size = module.head_dim
        return heads | {"key_dim": size, "value_dim": size, "channel_decay": True}
    heads = {"key_heads": module.num_k_heads, "value_heads": module.num_v_heads}
    return heads | {"key_dim": module.head_k_dim, "value_dim": module.head_v_dim}


def parts_of(module: Any) -> Parts:
    if not decays_by_channel(module):
        return Parts(sizes_of(module), module, module.norm, module.out_proj)
    gates = module.forget_gate
    bound = getattr(gates, "safe_gate_lower_bound", None)
    return Parts(sizes_of(module), gates, module.o_norm, module.o_proj, bound)


def project(module: Any, x: Tensor) -> tuple[Tensor, ...]:
    """The packed q, k and v, the output's gate, and the raw beta and g."""
    if decays_by_channel(module):
        packed = torch.cat([module.q_proj(x), module.k_proj(x), module.v_proj(x)], -1)
        g = module.forget_gate.f_b_proj(module.forget_gate.f_a_proj(x))
        z = module.g_b_proj(module.g_a_proj(x))
        return packed, z, module.b_proj(x), g.unflatten(-1, (-1, module.head_dim))
    if hasattr(module, "in_proj_qkv"):
        return tuple(getattr(module, f"in_proj_{name}")(x) for name in ("qkv", "z", "b", "a"))
    *heads, z, b, a = module.fix_query_key_value_ordering(
        module.in_proj_qkvz(x), module.in_proj_ba(x)
    )
    return torch.cat([part.flatten(2) for part in heads], -1), z, b, a
