"""mHC in plain PyTorch, which can be differentiated any number of times. It is slow."""

from typing import Any

import torch
from torch import Tensor

from lathe._plain_norm import plain_norm


def _sinkhorn(logits: Tensor, eps: float, iterations: int) -> Tensor:
    comb = logits.softmax(-1) + eps
    for axis in [-2, *[-1, -2] * (iterations - 1)]:
        comb = comb / (comb.sum(axis, keepdim=True) + eps)
    return comb


def _gates(streams: Tensor, given: dict[str, Any]) -> dict[str, Tensor]:
    n, flat, fn = streams.shape[-2], streams.flatten(-2), given["fn"].to(streams.dtype)
    mean, eps = flat.square().mean(-1, keepdim=True), given["rms_eps"]
    z = flat @ fn.T / (mean.sqrt() + eps if given.get("eps_outside") else (mean + eps).sqrt())
    parts = (torch.arange(len(fn), device=fn.device) // n).clamp(max=2)
    logits = z * given["scale"][parts] + given["base"]
    gates = {"pre_out": logits[..., :n].sigmoid() + given["pre_eps"]}
    if len(fn) > n:
        gates["post_out"] = (given.get("post_mult") or 2) * logits[..., n : 2 * n].sigmoid()
    if len(fn) == 2 * n:
        gates["post_out"] = gates["post_out"] + given["pre_eps"]
    elif len(fn) > n:
        square = logits[..., 2 * n :].unflatten(-1, (n, n))
        comb = _sinkhorn(square, given["sinkhorn_eps"], given.get("sinkhorn_iters") or 20)
        gates["comb_out"] = comb.mT if given.get("comb_form") == "transposed" else comb
    return gates


def plain_mhc(op: str, residual: Tensor, **given: Any) -> dict[str, Tensor]:
    """It takes an op's arguments, and gives its outputs by their names, unrounded."""
    streams, results = residual.to(torch.promote_types(residual.dtype, torch.float32)), {}
    gate_shape = streams.shape[:-1]
    if op in ("mhc_post", "mhc_fused"):
        if given.get("comb") is not None:
            streams = given["comb"].mT @ streams
        streams = streams + given["post"].reshape(*gate_shape, 1) * given["x"][..., None, :]
        results["residual_out"] = streams
    if op == "mhc_post":
        return results
    if given.get("fn") is not None:
        results |= _gates(streams, given)
    if given.get("pre_form") == "mean":
        u = streams.mean(-2)
    else:
        pre = given.get("pre") if given.get("pre_form") == "shifted" else results["pre_out"]
        u = streams[..., 0, :] if pre is None else (pre.reshape(*gate_shape, 1) * streams).sum(-2)
    if given.get("weight") is not None:
        u = plain_norm("rms_norm", u, given["weight"], eps=given["norm_eps"])
    return results | {"out": u}
