"""The gated delta rule and its convolution, by lathe and by its peers.

A shape is SEQUENCESxLENGTHxHEADS: value heads of 128, with half as many key heads, or a quarter
below 32. For the convolution it is SEQUENCESxLENGTHxCHANNELS. States are fp32 for the rule.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import lathe
from bench.case import Call, Case, Family, Inputs, compiled, sizes_of
from bench.rule_peers import ROWS, Rule, peers_for, unit

SIZE = 128
WIDTH = 4
_SHAPES = {
    "gated_delta_decode": ["1x1x32", "16x1x32", "64x1x32", "256x1x32"],
    "gated_delta_prefill": ["1x2048x32", "1x8192x32", "8x2048x32", "64x128x32", "1x32768x8"],
    "causal_conv1d": ["64x1x8192", "1x8192x8192", "8x2048x8192"],
}


def key_heads_for(heads: int) -> int:
    return max(heads // (2 if heads >= 32 else 4), 1)


def exact_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, chunk: int = 256
) -> tuple[Tensor, Tensor]:
    """In float64, for [sequences, length, heads, ...]. Each chunk is one triangular system, and
    its decay must not underflow. g may have a last axis for the channels."""
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    state, outputs = state.double(), []
    for parts in zip(*(torch.split(x, chunk, 1) for x in (q, k, v, g, beta)), strict=True):
        qs, ks, vs, gs, betas = (x.double().transpose(1, 2) for x in parts)
        decay, betas = gs.reshape(*gs.shape[:3], -1).cumsum(2).exp(), betas[..., None]
        qs, ks, undone = qs * decay, ks * decay, ks / decay
        u = torch.linalg.solve_triangular(
            betas * ks @ undone.mT, betas * (vs - ks @ state.mT), upper=False, unitriangular=True
        )
        outputs.append(qs @ state.mT + (qs @ undone.mT).tril() @ u)
        state = (state + u.mT @ undone) * decay[:, :, -1:]
    return torch.cat(outputs, 2).transpose(1, 2) * q.shape[-1] ** -0.5, state


def pooled(state: Tensor) -> tuple[dict[str, Any], Tensor]:
    """Keywords that read one half of a pool and write the other, and that other half."""
    count = len(state)
    pool = torch.cat([state.flip(0), state])
    slots = torch.arange(count, device="cuda", dtype=torch.int32)
    return {"pool": pool, "indices": slots.flip(0), "write_indices": slots + count}, pool[count:]


def _packed(*tensors: Tensor) -> tuple[list[Tensor], Tensor | None]:
    sequences, length = tensors[0].shape[:2]
    if length == 1:
        return [*tensors], None
    starts = torch.arange(sequences + 1, device="cuda", dtype=torch.int32) * length
    return [x.flatten(0, 1)[None] for x in tensors], starts


def _rule_by_lathe(op: str, inputs: Inputs) -> Call:
    tensors, starts = _packed(*(inputs[name] for name in ROWS))
    states, final = pooled(inputs["state"])
    l2norm = op == "gated_delta_decode"
    run = partial(getattr(lathe, op), *tensors, cu_seqlens=starts, l2norm=l2norm, **states)
    return lambda: (run().view_as(inputs["v"]), final)


def _decode_by_fla(inputs: Inputs) -> Any:
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    return fused_recurrent_gated_delta_rule(
        **{name: inputs[name] for name in ROWS},
        initial_state=inputs["state"],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        state_v_first=True,
    )


def _rule_by_peer(rule: Rule, inputs: Inputs) -> Call:
    return partial(rule, inputs)


def rule_case(op: str, shape: str, dtype: str, sequences: int, length: int, heads: int) -> Case:
    key_heads = key_heads_for(heads)
    kind = getattr(torch, dtype)

    def make_inputs() -> Inputs:
        normal = partial(torch.randn, sequences, length, device="cuda")
        uniform = partial(torch.rand, sequences, length, heads, device="cuda")
        return {
            "q": normal(key_heads, SIZE).to(kind),
            "k": functional.normalize(normal(key_heads, SIZE), dim=-1).to(kind),
            "v": normal(heads, SIZE).to(kind),
            "g": -0.01 * uniform(),
            "beta": uniform(),
            "state": torch.randn(sequences, heads, SIZE, SIZE, device="cuda"),
        }

    def reference(inputs: Inputs) -> Sequence[Tensor]:
        q, k = inputs["q"].double(), inputs["k"].double()
        if op == "gated_delta_decode":
            q, k = unit(q), unit(k)
        return exact_rule(q, k, inputs["v"], inputs["g"], inputs["beta"], inputs["state"])

    problem = {"op": op, "sequences": sequences, "length": length, "dtype": dtype}
    problem |= {"key_heads": key_heads, "value_heads": heads, "key_dim": SIZE, "value_dim": SIZE}
    peers = {"fla": _decode_by_fla} if op == "gated_delta_decode" else peers_for(by_channel=False)
    contenders = {name: partial(_rule_by_peer, rule) for name, rule in peers.items()}
    contenders["lathe"] = partial(_rule_by_lathe, op)
    return Case(op, shape, problem, make_inputs, reference, {**contenders}, activation="v")


def convolve(x: Tensor, weight: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    whole = torch.cat([state.mT, x], 1)
    taps = [whole[:, j : j + x.shape[1]] * weight[:, j] for j in range(WIDTH)]
    out = functional.silu(sum(taps[1:], taps[0])).to(x.dtype)
    return out, whole[:, 1 - WIDTH :].mT.contiguous()


def _conv_by_lathe(inputs: Inputs) -> Call:
    (x,), starts = _packed(inputs["x"])
    states, final = pooled(inputs["state"])
    run = partial(lathe.causal_conv1d, x, inputs["weight"], silu=True, cu_seqlens=starts, **states)
    return lambda: (run().view_as(inputs["x"]), final)


def _conv_by_pytorch(inputs: Inputs) -> Call:
    def run() -> tuple[Tensor, Tensor]:
        whole = torch.cat([inputs["state"], inputs["x"].mT], 2)
        out = functional.conv1d(whole, inputs["weight"][:, None], groups=whole.shape[1])
        return functional.silu(out).mT, whole[..., 1 - WIDTH :].contiguous()

    return run


def _conv_case(op: str, shape: str, dtype: str, sequences: int, length: int, channels: int) -> Case:
    normal = partial(torch.randn, device="cuda", dtype=getattr(torch, dtype))

    def make_inputs() -> Inputs:
        return {
            "x": normal(sequences, length, channels),
            "weight": normal(channels, WIDTH),
            "state": normal(sequences, channels, WIDTH - 1),
        }

    fused = compiled(convolve)
    problem = {"op": op, "sequences": sequences, "length": length, "channels": channels}
    return Case(
        op,
        shape,
        {**problem, "dtype": dtype, "silu": True},
        make_inputs,
        lambda inputs: convolve(**{name: tensor.double() for name, tensor in inputs.items()}),
        {
            "lathe": _conv_by_lathe,
            "eager": _conv_by_pytorch,
            "compile": lambda inputs: partial(fused(), **inputs),
        },
    )


def _make_case(op: str, shape: str, dtype: str) -> Case:
    last = "CHANNELS" if op == "causal_conv1d" else "HEADS"
    make = _conv_case if op == "causal_conv1d" else rule_case
    return make(op, shape, dtype, *sizes_of(op, shape, f"SEQUENCESxLENGTHx{last}"))


FAMILY = Family(_SHAPES, _make_case)
