"""The ops in plain PyTorch, with the options that a patched model uses. They are slow."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lathe._plain_delta import plain_conv, plain_rule
from lathe._plain_mhc import plain_mhc
from lathe._plain_norm import plain_norm


def _site(op: str, *outputs: str) -> Callable[..., Any]:
    def run(streams: Tensor, *mixed: Any, **given: Any) -> Any:
        given |= zip(("x", "post", "comb"), mixed, strict=False)
        results = [*map(plain_mhc(op, streams, **given).get, outputs)]
        return results[0] if len(results) == 1 else tuple(results)

    return staticmethod(run)


class PlainOps:
    """They stand in for the kernels in a trial, which then needs no GPU and compiles nothing."""

    serves = staticmethod(lambda *_: True)
    causal_conv1d = staticmethod(lambda *inputs, **options: plain_conv(*inputs, **options)[0])
    mhc_pre = _site("mhc_pre", "post_out", "comb_out", "out")
    mhc_post = _site("mhc_post", "residual_out")
    mhc_fused = _site("mhc_fused", "residual_out", "post_out", "comb_out", "out")
    mhc_head = _site("mhc_head", "out")

    @staticmethod
    def gated_delta_decode(*inputs: Tensor, final_state: Any, **options: Any) -> Tensor:
        out, state = plain_rule(*inputs, **options)
        if final_state is not None:
            final_state.copy_(state)
        return out

    gated_delta_prefill = gated_delta_decode

    @staticmethod
    def gated_delta_layer(x: Tensor, z: Tensor, g: Tensor, beta: Tensor, **given: Any) -> Tensor:
        windows, states = given["windows"], given["pool"]
        filters = given["conv_weight"], given["conv_bias"]
        mixed, last = plain_conv(x, *filters, silu=True, initial_state=windows)
        windows.copy_(last)
        keys, v = mixed.tensor_split([-z[0, 0].numel()], -1)
        q, k = keys.reshape(*x.shape[:2], -1, states.shape[-1]).chunk(2, -2)
        out = PlainOps.gated_delta_decode(
            q, k, v.reshape(z.shape), g, beta, **given, l2norm=True, initial_state=states,
            final_state=states, gate_form="bounded" if given["lower_bound"] else "raw",
        )  # fmt: skip
        norm = {name: given[name] for name in ("eps", "gate_mode", "rounding")}
        return plain_norm("rms_norm", out, given["norm_weight"], gate=z, **norm)
