"""The convolution and the delta rule in plain PyTorch, which can be differentiated any number of
times. They take the ops' keywords, and return the output and the final state. They are slow."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Batched = Callable[[list[Tensor], Tensor], tuple[Tensor, Tensor]]


def _over_sequences(
    run: Batched, rows: list[Tensor], states: Tensor, own_axes: int, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`run` takes rows of [sequences, length, ...]. The first has `own_axes` after the tokens'."""
    tokens = rows[0].shape[:-own_axes]
    flat = [row.reshape(tokens.numel(), *row.shape[len(tokens) :]) for row in rows]
    if cu_seqlens is None:
        out, final = run([torch.unflatten(row, 0, (len(states), -1)) for row in flat], states)
        return out.reshape(*tokens, *out.shape[2:]), final
    bounds = cu_seqlens.tolist()
    results = [
        run([row[None, start:end] for row in flat], states[n, None])
        for n, (start, end) in enumerate(pairwise(bounds))
    ]
    out = torch.cat([out[0] for out, _ in results])
    out = functional.pad(out, (0, 0) * own_axes + (bounds[0], tokens.numel() - bounds[-1]))
    return torch.unflatten(out, 0, tokens), torch.cat([final for _, final in results])


def _widened(*tensors: Tensor) -> list[Tensor]:
    return [tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in tensors]


def _first_states(given: dict[str, Any], like: Tensor, *shape: int) -> Tensor:
    if given.get("initial_state") is not None:
        return _widened(given["initial_state"])[0]
    bounds = given.get("cu_seqlens")
    return like.new_zeros(len(like) if bounds is None else len(bounds) - 1, *shape)


def plain_conv(x: Tensor, weight: Tensor, bias: Any = None, **given: Any) -> tuple[Tensor, Tensor]:
    x, taps = _widened(x, weight.flatten(1))
    width = taps.shape[1]

    def run(rows: list[Tensor], windows: Tensor) -> tuple[Tensor, Tensor]:
        length, whole = rows[0].shape[1], torch.cat([windows.mT, rows[0]], 1)
        out = sum((whole[:, j : j + length] * taps[:, j] for j in range(width)), x.new_zeros(()))
        out = out if bias is None else out + bias
        return functional.silu(out) if given.get("silu") else out, whole[:, length:].mT

    windows = _first_states(given, x, len(taps), width - 1)
    return _over_sequences(run, [x], windows, 1, given.get("cu_seqlens"))


def _gates(g: Any, beta: Any, ones: Tensor, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """alpha with a last axis for the channels, and beta."""
    form = given.get("gate_form") or "log"
    is_raw = form in ("raw", "bounded")
    if beta is None:
        beta = ones
    elif is_raw:
        beta = (2 if given.get("double_beta") else 1) * beta.to(ones.dtype).sigmoid()
    if g is None:
        return ones[..., None], beta.to(ones.dtype)
    g = g.to(ones.dtype) if g.dim() > ones.dim() else g.to(ones.dtype)[..., None]
    if is_raw:
        rate, bias = given["A_log"].to(ones.dtype).exp()[:, None], given.get("dt_bias")
        g = g if bias is None else g + bias.reshape(g.shape[-2:])
        is_bounded = form == "bounded"
        g = (
            given["lower_bound"] * (rate * g).sigmoid()
            if is_bounded
            else -rate * functional.softplus(g)
        )
    return g if form == "linear" else g.exp(), beta.to(ones.dtype)


def plain_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Any = None, beta: Any = None, **given: Any
) -> tuple[Tensor, Tensor]:
    q, k, v = _widened(q, k, v)
    heads, size = max(q.shape[-2], v.shape[-2]), q.shape[-1]
    if given.get("l2norm"):
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))

    def for_each_head(x: Tensor) -> Tensor:
        if given.get("head_map") == "cyclic":
            return x.tile(heads // x.shape[-2], 1)
        return x.repeat_interleave(heads // x.shape[-2], -2)

    def run(rows: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        outs = [rows[2][:, :0]]
        for query, key, value, alpha, strength in zip(*(x.unbind(1) for x in rows), strict=True):
            state = state * alpha[..., None, :]
            u = strength[..., None] * (value - (state * key[..., None, :]).sum(-1))
            state = state + u[..., None] * key[..., None, :]
            outs.append((state * query[..., None, :]).sum(-1)[:, None])
        return torch.cat(outs, 1) * (given.get("scale") or size**-0.5), state

    rows = [
        *map(for_each_head, (q, k, v)),
        *_gates(g, beta, q.new_ones(*q.shape[:-2], heads), given),
    ]
    states = _first_states(given, q, heads, v.shape[-1], size)
    return _over_sequences(run, rows, states, 2, given.get("cu_seqlens"))
