"""Other libraries' delta rule. Each function gives the output and the final states.

q, k, v, g and beta are [sequences, length, heads, ...]. A state is optional, and a ragged batch is
one sequence with `cu_seqlens`. With `A_log` and `dt_bias` the gates are raw and q and k are
normalised; a g with channels is then bounded.
"""

import os
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench.case import Inputs

BOUND = -5.0
ROWS = ("q", "k", "v", "g", "beta")
Rule = Callable[[Inputs], Any]

# FLA would hand its calls to FlashQLA, which has a column of its own.
os.environ.setdefault("FLA_FLASH_QLA", "0")


@cache
def starts_of(lengths: tuple[int, ...]) -> Tensor:
    """One tensor for all calls, since libraries keep what they derive from it by its identity."""
    return torch.tensor([0, *accumulate(lengths)], device="cuda", dtype=torch.int32)


def unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def log_alpha(g: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
    if dt_bias.dim() == 2:
        return BOUND * (a_log.exp()[:, None] * (g + dt_bias)).sigmoid()
    return -a_log.exp() * functional.softplus(g + dt_bias)


# What a library does not fuse is compiled, as its users would have it.
@torch.compile
def _ready_gates(given: Inputs) -> Inputs:
    g = log_alpha(given["g"], given["A_log"], given["dt_bias"])
    return {"g": g, "beta": given["beta"].float().sigmoid()}


@torch.compile
def _ready_keys(given: Inputs) -> Inputs:
    return {name: unit(given[name].float()).to(given[name].dtype) for name in "qk"}


def _keywords(given: Inputs) -> dict[str, Any]:
    """Those that the libraries share."""
    return {name: given[name] for name in ROWS} | {
        "cu_seqlens": given.get("cu_seqlens"),
        "initial_state": given.get("state"),
        "output_final_state": "state" in given,
        "use_qk_l2norm_in_kernel": "A_log" in given,
    }


def _by_fla(given: Inputs) -> Any:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda, fused_recurrent_kda

    keywords = _keywords(given) | {"state_v_first": True}
    if "A_log" in given:
        keywords |= {"A_log": given["A_log"], "dt_bias": given["dt_bias"].flatten()}
        keywords |= {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    if given["g"].dim() == 3:
        return chunk_gated_delta_rule(**keywords)
    if given["g"].shape[1] == 1:
        return fused_recurrent_kda(**keywords, lower_bound=BOUND)
    return chunk_kda(**keywords, lower_bound=BOUND, safe_gate=True)


def _by_flashqla(given: Inputs) -> Any:
    from flash_qla import chunk_gated_delta_rule

    gates = _ready_gates(given) if "A_log" in given else {}
    return chunk_gated_delta_rule(**_keywords(given) | gates, state_v_first=True)


def _by_cudnn(given: Inputs) -> Any:
    from cudnn.linear_attention import kimi_delta_attention

    keywords = _keywords(given)
    if given["v"].requires_grad:  # its backward pass on Hopper takes neither raw
        keywords |= _ready_gates(given) | _ready_keys(given) | {"use_qk_l2norm_in_kernel": False}
    else:
        keywords |= {"a_log": given["A_log"], "dt_bias": given["dt_bias"], "safe_gate": True}
        keywords |= {"gate_lower_bound": BOUND, "use_beta_sigmoid_in_kernel": True}
    count, length = given["v"].shape[:2]
    starts = starts_of((length,) * count)
    keywords |= {name: keywords[name].flatten(0, 1) for name in ROWS} | {"cu_seqlens": starts}
    out, state = kimi_delta_attention(**keywords)
    return out.view_as(given["v"]), state


def peers_for(by_channel: bool) -> dict[str, Rule]:
    return {"fla": _by_fla} | ({"cudnn": _by_cudnn} if by_channel else {"flashqla": _by_flashqla})
