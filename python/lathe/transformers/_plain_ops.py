"""The manual's formulas in PyTorch, with the options that a patched model uses. They are slow."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lathe._plain_norm import plain_norm


def _normalised(x: Tensor, eps: float) -> Tensor:
    return plain_norm("rms_norm", x, eps=eps)


def _collapsed(streams: Tensor, logits: Tensor, eps: float) -> Tensor:
    return ((logits.sigmoid() + eps)[..., None] * streams).sum(-2)


class PlainOps:
    """They stand in for the kernels in a trial, which then needs no GPU and compiles nothing."""

    serves = serves_streams = staticmethod(lambda *_: True)

    @staticmethod
    def causal_conv1d(
        x: Tensor, weight: Tensor, bias: Any, silu: bool, initial_state: Any
    ) -> Tensor:
        zeros = x.new_zeros(len(x), len(weight), weight.shape[-1] - 1)
        inputs = torch.cat([zeros if initial_state is None else initial_state, x.mT], -1)
        filters = weight.view(len(weight), 1, -1)
        out = functional.conv1d(inputs, filters, bias, groups=len(weight)).mT
        return functional.silu(out) if silu else out

    @staticmethod
    def gated_delta_decode(
        q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any
    ) -> Tensor:
        size, heads = q.shape[-1], v.shape[-2]
        q, k = (x.repeat_interleave(heads // x.shape[-2], -2) for x in (q, k))
        if options["l2norm"]:
            q, k = (_normalised(x, 1e-6 / size) / size**0.5 for x in (q, k))
        if options.get("gate_form") == "raw":
            g = -options["A_log"].exp() * functional.softplus(g + options["dt_bias"])
            beta = beta.sigmoid()
        state, outs = options["initial_state"], []
        if state is None:
            state = v.new_zeros(len(v), *v.shape[2:], size)
        for t in range(v.shape[1]):
            state = state * g[:, t, :, None, None].exp()
            u = beta[:, t, :, None] * (v[:, t] - (state * k[:, t, :, None]).sum(-1))
            state = state + u[..., None] * k[:, t, :, None]
            outs.append((state * q[:, t, :, None]).sum(-1) / size**0.5)
        if options["final_state"] is not None:
            options["final_state"].copy_(state)
        return torch.stack(outs, 1)

    gated_delta_prefill = gated_delta_decode

    @staticmethod
    def gated_delta_layer(x: Tensor, z: Tensor, g: Tensor, beta: Tensor, **given: Any) -> Tensor:
        windows, states = given["windows"], given["pool"]
        mixed = PlainOps.causal_conv1d(x, given["conv_weight"], given["conv_bias"], True, windows)
        windows.copy_(torch.cat([windows, x.mT], -1)[..., x.shape[1] :])
        keys, v = mixed.tensor_split([-z[0, 0].numel()], -1)
        q, k = keys.view(*x.shape[:2], -1, states.shape[-1]).chunk(2, -2)
        out = PlainOps.gated_delta_decode(
            q, k, v.view_as(z), g, beta, **given, gate_form="raw", l2norm=True,
            initial_state=states, final_state=states,
        )  # fmt: skip
        norm = {name: given[name] for name in ("eps", "gate_mode", "rounding")}
        return plain_norm("rms_norm", out, given["norm_weight"], gate=z, **norm)

    @staticmethod
    def mhc_pre(streams: Tensor, **site: Any) -> tuple[Tensor, Tensor, Tensor]:
        n, eps = streams.shape[-2], site["sinkhorn_eps"]
        scales = site["scale"].repeat_interleave(torch.tensor([n, n, n * n]))
        logits = _normalised(streams.flatten(-2), site["rms_eps"]) @ site["fn"].T
        pre, post, comb = (logits * scales + site["base"]).split([n, n, n * n], -1)
        comb = comb.unflatten(-1, (n, n)).softmax(-1) + eps
        for axis in [-2, *[-1, -2] * (site["sinkhorn_iters"] - 1)]:
            comb = comb / (comb.sum(axis, keepdim=True) + eps)
        u = _collapsed(streams, pre, site["pre_eps"])
        if "weight" in site:
            u = _normalised(u, site["norm_eps"]) * site["weight"]
        return 2 * post.sigmoid(), comb, u

    @staticmethod
    def mhc_post(streams: Tensor, x: Tensor, post: Tensor, comb: Tensor, **_: Any) -> Tensor:
        return post[..., None] * x[..., None, :] + comb.mT @ streams

    @staticmethod
    def mhc_fused(streams: Tensor, *mixed: Tensor, **site: Any) -> tuple[Tensor, ...]:
        streams = PlainOps.mhc_post(streams, *mixed)
        return streams, *PlainOps.mhc_pre(streams, **site)

    @staticmethod
    def mhc_head(
        streams: Tensor, fn: Tensor, base: Tensor, scale: Tensor, rms_eps: float, pre_eps: float
    ) -> Tensor:
        logits = _normalised(streams.flatten(-2), rms_eps) @ fn.T
        return _collapsed(streams, logits * scale + base, pre_eps)
