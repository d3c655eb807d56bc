"""The `forward` that lathe has for each of transformers' modules. The module comes first."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lathe import delta, mhc, nn, norm

_PLAIN = (
    "Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe", "DeepseekV3", "DeepseekV4",
    "DeepseekV4Unweighted", "Gemma4",
)  # fmt: skip
_HYBRID = ("Qwen3Next", "Qwen3_5", "Qwen3_5Moe")
_OFFSET = ("Gemma", "Gemma2", "Gemma3", *_HYBRID)


def _own(module: Any, *arguments: Any, **keywords: Any) -> Any:
    return type(module).forward(module, *arguments, **keywords)


def _infers(module: Any, x: Tensor) -> bool:
    """Whether ops without a gradient may serve."""
    differentiated = torch.is_grad_enabled() and (
        x.requires_grad or any(parameter.requires_grad for parameter in module.parameters())
    )
    return nn._is_served(x) and x.dtype != torch.float64 and not differentiated


def _eps(module: Any) -> float:
    return float(module.eps if hasattr(module, "eps") else module.variance_epsilon)


def _rows(x: Tensor) -> Tensor:
    """Attention's q and k come as [batch, heads, length, size], which is one stride too many."""
    is_aligned = x.dim() <= 3 and x.stride(-1) == 1 and all(s % 8 == 0 for s in x.stride()[:-1])
    return x if is_aligned else x.contiguous()


def _rms_norm(offset: bool, module: Any, x: Tensor) -> Any:
    if not nn._is_served(x):
        return _own(module, x)
    return norm.rms_norm(
        _rows(x), getattr(module, "weight", None), _eps(module), weight_offset=offset
    )


def _gated_norm(module: Any, x: Tensor, gate: Tensor) -> Any:
    if not nn._is_served(x) or gate.dtype != x.dtype:
        return _own(module, x, gate)
    return norm.rms_norm(x.contiguous(), module.weight, _eps(module), gate=gate.contiguous())


def _layer_norm(module: Any, x: Tensor) -> Any:
    if not nn._is_served(x) or len(module.normalized_shape) != 1 or torch.is_autocast_enabled():
        return _own(module, x)
    return norm.layer_norm(_rows(x), module.weight, module.bias, module.eps)


def _project(module: Any, x: Tensor) -> tuple[Tensor, ...]:
    """The packed q, k and v, the output's gate, and the raw beta and g."""
    if hasattr(module, "in_proj_qkv"):
        return tuple(getattr(module, f"in_proj_{name}")(x) for name in ("qkv", "z", "b", "a"))
    *heads, z, b, a = module.fix_query_key_value_ordering(
        module.in_proj_qkvz(x), module.in_proj_ba(x)
    )
    return torch.cat([part.flatten(2) for part in heads], -1), z, b, a


def _delta_net(
    state_dtype: torch.dtype,
    module: Any,
    hidden_states: Tensor,
    cache_params: Any = None,
    attention_mask: Tensor | None = None,
    **keywords: Any,
) -> Any:
    x, cache, index = hidden_states, cache_params, module.layer_idx
    goes_on = cache is not None and cache.has_previous_state(index, 0)
    keeps_past = cache is not None and cache.layers[index].record_past
    is_packed = keywords.get("cu_seq_lens_q") is not None or keywords.get("seq_idx") is not None
    if keeps_past or is_packed or module.activation != "silu" or not _infers(module, x):
        return _own(module, x, cache, attention_mask, **keywords)
    if attention_mask is not None:
        x = (x * attention_mask[:, :, None]).to(x.dtype)
    packed, z, beta, g = _project(module, x)

    # The cache's window has one column more than the convolution needs.
    window = cache.layers[index].conv_states[0][..., 1:] if goes_on else None
    mixed = delta.causal_conv1d(
        packed,
        module.conv1d.weight,
        module.conv1d.bias,
        silu=True,
        initial_state=window,
        final_state=window,
    )
    q, k, v = mixed.split([module.key_dim, module.key_dim, module.value_dim], -1)
    q, k = (part.unflatten(-1, (-1, module.head_k_dim)) for part in (q, k))
    v = v.unflatten(-1, (-1, module.head_v_dim))

    # The cache's state is [K, V]. It is given as a transposed view, and so is updated in place.
    cached = cache.layers[index].recurrent_states[0].mT if goes_on else None
    state = None
    if cached is not None:
        state = cached.to(state_dtype).contiguous()
    elif cache is not None:
        state = x.new_empty(len(x), *v.shape[2:], module.head_k_dim, dtype=state_dtype)
    rule = delta.gated_delta_decode if x.shape[1] == 1 else delta.gated_delta_prefill
    out = rule(
        q, k, v, g, beta, gate_form="raw", A_log=module.A_log, dt_bias=module.dt_bias, l2norm=True,
        initial_state=state if goes_on else None, final_state=state,
    )  # fmt: skip
    if cache is not None and not goes_on:
        width = module.conv_kernel_size
        cache.update_conv_state(packed[:, -width:].mT, index, conv_kernel_size=width)
    if state is not None and state is not cached:
        cache.update_recurrent_state(state.mT, index)
    return module.out_proj(module.norm(out, z.reshape(out.shape)).flatten(2))


def _has_streams(module: Any, streams: Tensor) -> bool:
    fits = (
        streams.element_size() == 2 and streams.shape[-2] in (2, 4) and streams.shape[-1] % 8 == 0
    )
    return fits and _infers(module, streams)


def _site(connection: Any, following: Any, dtype: torch.dtype) -> dict[str, Any]:
    return {
        **{name: getattr(connection, name).float() for name in ("fn", "base", "scale")},
        "weight": following.weight.to(dtype),
        "rms_eps": connection.input_norm.eps,
        "pre_eps": connection.hc_eps,
        "sinkhorn_eps": connection.hc_eps,
        "norm_eps": following.variance_epsilon,
        "sinkhorn_iters": connection.hc_sinkhorn_iters,
    }


def _hyper_layer(
    module: Any, hidden_states: Tensor, input_ids: Tensor | None = None, **keywords: Any
) -> Any:
    if not _has_streams(module, hidden_states):
        return _own(module, hidden_states, input_ids, **keywords)
    streams, dtype = hidden_states.contiguous(), hidden_states.dtype
    post, comb, x = mhc.mhc_pre(streams, **_site(module.attn_hc, module.input_layernorm, dtype))
    x = module.self_attn(x, **keywords)[0].to(dtype).contiguous()
    site = _site(module.ffn_hc, module.post_attention_layernorm, dtype)
    streams, post, comb, x = mhc.mhc_fused(streams, x, post, comb, **site)
    x = module.mlp(x, input_ids=input_ids).to(dtype).contiguous()
    return mhc.mhc_post(streams, x, post, comb, residual_out=streams)


def _hyper_head(module: Any, x: Tensor) -> Any:
    if not _has_streams(module, x):
        return _own(module, x)
    fn, base, scale = (
        parameter.float() for parameter in (module.hc_fn, module.hc_base, module.hc_scale)
    )
    return mhc.mhc_head(
        x.contiguous(), fn, base, scale, rms_eps=module.input_norm.eps, pre_eps=module.eps
    )


def replacement_for(module: torch.nn.Module, config: Any) -> tuple[str, Callable[..., Any]] | None:
    """The name of the op and the function, for transformers' own classes alone."""
    if type(module) is torch.nn.LayerNorm:
        return "layer_norm", _layer_norm
    if not type(module).__module__.startswith("transformers.models."):
        return None
    state_dtype = getattr(
        torch, str(getattr(config, "mamba_ssm_dtype", None) or "float32").removeprefix("torch.")
    )
    table: dict[str, tuple[str, Callable[..., Any]]] = {
        **{f"{name}RMSNorm": ("rms_norm", partial(_rms_norm, False)) for name in _PLAIN},
        **{f"{name}RMSNorm": ("rms_norm", partial(_rms_norm, True)) for name in _OFFSET},
        **{f"{name}RMSNormGated": ("gated rms_norm", _gated_norm) for name in _HYBRID},
        **{
            f"{name}GatedDeltaNet": ("gated delta rule", partial(_delta_net, state_dtype))
            for name in _HYBRID
        },
        "DeepseekV4DecoderLayer": ("mHC layer", _hyper_layer),
        "DeepseekV4HyperHead": ("mhc_head", _hyper_head),
    }
    return table.get(type(module).__name__)
