"""The `forward` that lathe has for each of transformers' modules.

Each takes the ops to compute with, then the module, and then the arguments of the module's own.
"""

import inspect
import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from lathe import conv, delta, mhc, nn, norm

_log = logging.getLogger("lathe.transformers")

_PLAIN = (
    "Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe", "DeepseekV3", "DeepseekV4",
    "DeepseekV4Unweighted", "Gemma4",
)  # fmt: skip
_HYBRID = ("Qwen3Next", "Qwen3_5", "Qwen3_5Moe")
_OFFSET = ("Gemma", "Gemma2", "Gemma3", *_HYBRID)
# Models hand these down to every layer, and they mean nothing to the layers that lathe replaces.
_INERT_KEYWORDS = frozenset({
    "cache_position", "num_items_in_batch", "output_attentions", "output_hidden_states",
    "output_router_logits", "position_ids", "return_dict", "use_cache",
})  # fmt: skip


class Kernels:
    """The ops in a patched model. A probe puts `PlainOps` in their place."""

    rms_norm = staticmethod(norm.rms_norm)
    layer_norm = staticmethod(norm.layer_norm)
    causal_conv1d = staticmethod(conv.causal_conv1d)
    gated_delta_decode = staticmethod(delta.gated_delta_decode)
    gated_delta_prefill = staticmethod(delta.gated_delta_prefill)
    mhc_pre = staticmethod(mhc.mhc_pre)
    mhc_post = staticmethod(mhc.mhc_post)
    mhc_fused = staticmethod(mhc.mhc_fused)
    mhc_head = staticmethod(mhc.mhc_head)

    @staticmethod
    def serves(x: Tensor) -> bool:
        return nn._is_served(x)

    @staticmethod
    def serves_streams(streams: Tensor) -> bool:
        count, hidden = streams.shape[-2:]
        return streams.element_size() == 2 and count in (2, 4) and hidden % 8 == 0


def _own(module: Any, *arguments: Any, **keywords: Any) -> Any:
    return type(module).forward(module, *arguments, **keywords)


def _on_tensors(
    count: int, forward: Callable[..., Any], ops: Any, module: Any, *arguments: Any, **keywords: Any
) -> Any:
    """For a `forward` that takes so many tensors, by position, and nothing else."""
    is_usual = not keywords and len(arguments) == count and arguments[-1] is not None
    if is_usual and ops.serves(arguments[0]):
        return forward(ops, module, *arguments)
    return _own(module, *arguments, **keywords)


@cache
def _report_keyword(kind: str, name: str) -> None:
    _log.warning(f"lathe does not know {name}=, so {kind} runs its own code with it.")


def _knows(module: Any, keywords: dict[str, Any], known: tuple[str, ...]) -> bool:
    """Any other keyword may change the result, as those of packed sequences do."""
    for name, value in keywords.items():
        if value is not None and name not in known and name not in _INERT_KEYWORDS:
            if not torch.compiler.is_compiling():
                _report_keyword(type(module).__name__, name)
            return False
    return True


def _infers(ops: Any, module: Any, x: Tensor) -> bool:
    """Whether ops without a gradient may serve."""
    differentiated = torch.is_grad_enabled() and (
        x.requires_grad or any(parameter.requires_grad for parameter in module.parameters())
    )
    return ops.serves(x) and x.dtype != torch.float64 and not differentiated


def _eps(module: Any) -> float:
    return float(module.eps if hasattr(module, "eps") else module.variance_epsilon)


def _rows(x: Tensor) -> Tensor:
    """Attention's q and k come as [batch, heads, length, size], which is one stride too many."""
    is_aligned = x.dim() <= 3 and x.stride(-1) == 1 and all(s % 8 == 0 for s in x.stride()[:-1])
    return x if is_aligned else x.contiguous()


def _rms_norm(offset: bool, ops: Any, module: Any, x: Tensor) -> Any:
    weight = getattr(module, "weight", None)
    return ops.rms_norm(_rows(x), weight, _eps(module), weight_offset=offset)


def _gated_norm(ops: Any, module: Any, x: Tensor, gate: Tensor) -> Any:
    if gate.dtype != x.dtype:
        return _own(module, x, gate)
    return ops.rms_norm(x.contiguous(), module.weight, _eps(module), gate=gate.contiguous())


def _layer_norm(ops: Any, module: Any, x: Tensor) -> Any:
    if len(module.normalized_shape) != 1 or torch.is_autocast_enabled():
        return _own(module, x)
    return ops.layer_norm(_rows(x), module.weight, module.bias, module.eps)


def _project(module: Any, x: Tensor) -> tuple[Tensor, ...]:
    """The packed q, k and v, the output's gate, and the raw beta and g."""
    if hasattr(module, "in_proj_qkv"):
        return tuple(getattr(module, f"in_proj_{name}")(x) for name in ("qkv", "z", "b", "a"))
    *heads, z, b, a = module.fix_query_key_value_ordering(
        module.in_proj_qkvz(x), module.in_proj_ba(x)
    )
    return torch.cat([part.flatten(2) for part in heads], -1), z, b, a


@dataclass(frozen=True)
class _DeltaLayer:
    """What a release of transformers and a config settle about a delta-rule layer."""

    cache_keyword: str
    cache_layer_type: type
    apply_mask: Callable[[Tensor, Any], Tensor]
    state_dtype: torch.dtype

    def can_use(self, cache: Any, index: int) -> bool:
        layers = getattr(cache, "layers", ())
        is_probed = index < len(layers) and type(layers[index]) is self.cache_layer_type
        return is_probed and not layers[index].record_past


def _delta_net(
    layer: _DeltaLayer, ops: Any, module: Any, hidden_states: Tensor, *rest: Any, **keywords: Any
) -> Any:
    cache: Any = keywords.get(layer.cache_keyword)
    index = module.layer_idx
    if (
        rest
        or not _infers(ops, module, hidden_states)
        or not _knows(module, keywords, (layer.cache_keyword, "attention_mask"))
        or (cache is not None and not layer.can_use(cache, index))
    ):
        return _own(module, hidden_states, *rest, **keywords)
    x = layer.apply_mask(hidden_states, keywords.get("attention_mask"))
    packed, z, beta, g = _project(module, x)

    # The cache's window has one column more than the convolution needs.
    goes_on = cache is not None and cache.has_previous_state(index, 0)
    window = cache.layers[index].conv_states[0][..., 1:] if goes_on else None
    mixed = ops.causal_conv1d(
        packed, module.conv1d.weight, module.conv1d.bias, silu=True, initial_state=window
    )
    if cache is not None:
        cache.update_conv_state(packed.mT, index, conv_kernel_size=module.conv_kernel_size)
    q, k, v = mixed.split([module.key_dim, module.key_dim, module.value_dim], -1)
    q, k = (part.unflatten(-1, (-1, module.head_k_dim)) for part in (q, k))
    v = v.unflatten(-1, (-1, module.head_v_dim))

    # The cache's state is [K, V]. It is given as a transposed view, and so is updated in place.
    cached = cache.layers[index].recurrent_states[0].mT if goes_on else None
    state = None
    if cached is not None:
        state = cached.to(layer.state_dtype).contiguous()
    elif cache is not None:
        state = x.new_empty(len(x), *v.shape[2:], module.head_k_dim, dtype=layer.state_dtype)
    rule = ops.gated_delta_decode if x.shape[1] == 1 else ops.gated_delta_prefill
    out = rule(
        q, k, v, g, beta, gate_form="raw", A_log=module.A_log, dt_bias=module.dt_bias, l2norm=True,
        initial_state=state if goes_on else None, final_state=state,
    )  # fmt: skip
    if state is not None and state is not cached:
        cache.update_recurrent_state(state.mT, index)
    return module.out_proj(module.norm(out, z.reshape(out.shape)).flatten(2))


def _site(connection: Any, following: Any, dtype: torch.dtype) -> dict[str, Any]:
    return {
        **{name: getattr(connection, name).float() for name in ("fn", "base", "scale")},
        "weight": following.weight.to(dtype),
        "rms_eps": _eps(connection.input_norm),
        "pre_eps": connection.hc_eps,
        "sinkhorn_eps": connection.hc_eps,
        "norm_eps": _eps(following),
        "sinkhorn_iters": connection.hc_sinkhorn_iters,
    }


def _hyper_layer(
    named: tuple[str, ...],
    ops: Any,
    module: Any,
    hidden_states: Tensor,
    *rest: Any,
    **keywords: Any,
) -> Any:
    serves = ops.serves_streams(hidden_states) and _infers(ops, module, hidden_states)
    if rest or not serves or not _knows(module, keywords, named):
        return _own(module, hidden_states, *rest, **keywords)
    input_ids = keywords.pop("input_ids", None)
    streams, dtype = hidden_states.contiguous(), hidden_states.dtype
    post, comb, x = ops.mhc_pre(streams, **_site(module.attn_hc, module.input_layernorm, dtype))
    x = module.self_attn(x, **keywords)[0].to(dtype).contiguous()
    site = _site(module.ffn_hc, module.post_attention_layernorm, dtype)
    streams, post, comb, x = ops.mhc_fused(streams, x, post, comb, **site)
    x = module.mlp(x, input_ids=input_ids).to(dtype).contiguous()
    return ops.mhc_post(streams, x, post, comb, residual_out=streams)


def _hyper_head(ops: Any, module: Any, x: Tensor) -> Any:
    if not ops.serves_streams(x) or not _infers(ops, module, x):
        return _own(module, x)
    fn, base, scale = (
        parameter.float() for parameter in (module.hc_fn, module.hc_base, module.hc_scale)
    )
    return ops.mhc_head(
        x.contiguous(), fn, base, scale, rms_eps=_eps(module.input_norm), pre_eps=module.eps
    )


_OPS = {
    **{f"{name}RMSNorm": "rms_norm" for name in (*_PLAIN, *_OFFSET)},
    **{f"{name}RMSNormGated": "gated rms_norm" for name in _HYBRID},
    **{f"{name}GatedDeltaNet": "gated delta rule" for name in _HYBRID},
    "DeepseekV4DecoderLayer": "mHC layer",
    "DeepseekV4HyperHead": "mhc_head",
}


def op_for(module: torch.nn.Module) -> str | None:
    """For PyTorch's and transformers' own classes alone."""
    if type(module) is torch.nn.LayerNorm:
        return "layer_norm"
    is_theirs = type(module).__module__.startswith("transformers.models.")
    return _OPS.get(type(module).__name__) if is_theirs else None


def keywords_of(module: torch.nn.Module) -> tuple[str, ...]:
    """The names of the parameters that follow the input in its own `forward`."""
    parameters = [*inspect.signature(type(module).forward).parameters.values()][2:]
    return tuple(p.name for p in parameters if p.kind is not p.VAR_KEYWORD)


def new_cache(config: Any) -> Any:
    import transformers

    return transformers.DynamicCache(config=config.get_text_config())


def forward_for(
    op: str, module: Any, config: Any, state_dtype: object = None
) -> Callable[..., Any]:
    """It may raise anything on a release that lathe does not know."""
    if op == "gated delta rule":
        state_dtype = state_dtype or getattr(config.get_text_config(), "mamba_ssm_dtype", None)
        layer = _DeltaLayer(
            keywords_of(module)[0],
            type(new_cache(config).layers[module.layer_idx]),
            sys.modules[type(module).__module__].apply_mask_to_padding_states,
            getattr(torch, str(state_dtype or "float32").removeprefix("torch.")),
        )
        return partial(_delta_net, layer)
    if op == "mHC layer":
        return partial(_hyper_layer, (*keywords_of(module), *keywords_of(module.self_attn)))
    if op == "gated rms_norm":
        return partial(_on_tensors, 2, _gated_norm)
    has_offset = type(module).__name__.removesuffix("RMSNorm") in _OFFSET
    others = {"layer_norm": _layer_norm, "mhc_head": _hyper_head}
    return partial(_on_tensors, 1, others.get(op, partial(_rms_norm, has_offset)))
