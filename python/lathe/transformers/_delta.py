"""Stands in for a whole layer of the gated delta rule, which saves its many small kernels.

Whenever it cannot, the layer's own code runs, with lathe in the functions that it calls.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lathe.errors import Error
from lathe.transformers._attach import Entries, can_bypass, moves_weights, own_class
from lathe.transformers._functions import WIDEST_FILTER, Functions, plain_forward
from lathe.transformers._kernels import Kernels, keywords_of, knows, require_kernels
from lathe.transformers._norms import Norm
from lathe.transformers._norms import recognise as recognise_norm
from lathe.transformers._plain_ops import PlainOps
from lathe.transformers._twins import Draws, Objection, require_agreement, twin_of


def _project(module: Any, x: Tensor) -> tuple[Tensor, ...]:
    """The packed q, k and v, the output's gate, and the raw beta and g."""
    if hasattr(module, "in_proj_qkv"):
        return tuple(getattr(module, f"in_proj_{name}")(x) for name in ("qkv", "z", "b", "a"))
    *heads, z, b, a = module.fix_query_key_value_ordering(
        module.in_proj_qkvz(x), module.in_proj_ba(x)
    )
    return torch.cat([part.flatten(2) for part in heads], -1), z, b, a


@dataclass(frozen=True)
class DeltaLayer:
    functions: Functions
    cache_keyword: str
    cache_layer_type: type
    apply_mask: Callable[[Tensor, Any], Tensor]
    norm: Norm | None = None  # with it, a step of decode is one launch
    ops: Any = Kernels
    op = "gated delta rule"

    def __call__(self, module: Any, /, hidden_states: Tensor, *rest: Any, **keywords: Any) -> Any:
        cache, conv = keywords.get(self.cache_keyword), module.conv1d
        # A hook on any projection could bring in something that needs a gradient.
        if (
            rest
            or torch.is_grad_enabled()
            or moves_weights(conv)
            or not self.ops.serves(hidden_states, conv.weight, module.A_log, module.dt_bias)
            or not knows(keywords, (self.cache_keyword, "attention_mask"))
            or (cache is not None and not self._knows_cache(cache, module.layer_idx))
        ):
            return self.functions(module, hidden_states, *rest, **keywords)
        x = self.apply_mask(hidden_states, keywords.get("attention_mask"))
        return self._run(module, x, cache)

    def _knows_cache(self, cache: Any, index: int) -> bool:
        layers = getattr(cache, "layers", ())
        is_tried = index < len(layers) and type(layers[index]) is self.cache_layer_type
        return is_tried and not layers[index].record_past

    def _run(self, module: Any, x: Tensor, cache: Any) -> Any:
        ops, index = self.ops, module.layer_idx
        packed, z, beta, g = _project(module, x)

        goes_on = cache is not None and cache.has_previous_state(index, 0)
        if goes_on and x.shape[1] == 1:
            gated = self._decode(module, cache.layers[index], packed, z, g, beta)
            if gated is not None:
                cache.update_conv_state(packed.mT, index, conv_kernel_size=module.conv_kernel_size)
                return module.out_proj(gated.flatten(2))

        # The cache's window has one column more than the convolution needs.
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
            state = cached.float().contiguous()
        elif cache is not None:
            state = x.new_empty(len(x), *v.shape[2:], module.head_k_dim, dtype=torch.float32)
        rule = ops.gated_delta_decode if x.shape[1] == 1 else ops.gated_delta_prefill
        out = rule(
            q, k, v, g, beta, gate_form="raw", A_log=module.A_log, dt_bias=module.dt_bias,
            l2norm=True, initial_state=state if goes_on else None, final_state=state,
        )  # fmt: skip
        if state is not None and state is not cached:
            cache.update_recurrent_state(state.mT, index)
        gated = module.norm(out.flatten(0, 2), z.reshape(-1, module.head_v_dim))
        return module.out_proj(gated.reshape(*x.shape[:2], -1))

    def _decode(self, module: Any, cached: Any, x: Tensor, z: Tensor, *gates: Tensor) -> Any:
        """None where the separate ops are to run. It leaves the cache's window to the cache,
        which may count its tokens."""
        norm = self._norm_options(module, x.dtype)
        windows, states = cached.conv_states[0], cached.recurrent_states[0].mT
        if (
            norm is None
            or not self.ops.serves(x, norm["norm_weight"], windows, states)
            or (windows.dtype, states.dtype) != (x.dtype, torch.float32)
            or not states.is_contiguous()
            or not can_bypass(module.norm.modules())
            or torch._C._is_any_autocast_enabled()
        ):
            return None
        try:
            return self.ops.gated_delta_layer(
                x, z.reshape(*x.shape[:2], -1, module.head_v_dim), *gates, **norm,
                conv_weight=module.conv1d.weight, conv_bias=module.conv1d.bias, A_log=module.A_log,
                dt_bias=module.dt_bias, windows=windows[..., 1:].clone(), pool=states,
            )  # fmt: skip
        except Error as error:
            # A cache may have been baked for the separate ops alone.
            if error.status not in ("invalid_argument", "not_cached"):
                raise
            return None

    def _norm_options(self, module: Any, dtype: torch.dtype) -> dict[str, Any] | None:
        if self.norm is None or own_class(module.norm).forward is not self.norm.own:
            return None
        call = self.norm.arguments(module.norm)
        rounding = self.norm.roundings.get((dtype, call["weight"].dtype))
        # A trial is in fp32, which the kernel lacks.
        if rounding is None or (dtype.itemsize != 2 and self.ops is Kernels):
            return None
        options = {name: call[name] for name in ("eps", "gate_mode")}
        return options | {"norm_weight": call["weight"], "rounding": rounding}

    def entries(self, module: Any, parent: Any, dtype: torch.dtype) -> Entries:
        entries, conv = self.functions.entries(module, parent, dtype), module.conv1d
        if (norm := self._norm_options(module, dtype)) is None:
            return entries
        fused = {
            "op": "gated_delta_layer",
            "key_heads": module.num_k_heads,
            "value_heads": module.num_v_heads,
            "key_dim": module.head_k_dim,
            "value_dim": module.head_v_dim,
            "dtype": dtype,
            "width": module.conv_kernel_size,
            "conv_weight": conv.weight.dtype,
            "conv_bias": None if conv.bias is None else conv.bias.dtype,
            "norm_weight": norm["norm_weight"].dtype,
        }
        return [*entries, fused]


def _new_cache(config: Any) -> Any:
    import transformers

    return transformers.DynamicCache(config=config.get_text_config())


def _trials(module: Any, config: Any, forward: Callable[..., Any]) -> Iterator[Any]:
    """With no cache; then a padded prompt, more of it, and two steps of decode."""
    twin, draw = twin_of(module, Draws(0)), Draws(1)
    yield forward(twin, draw(2, 3, twin.hidden_size))
    cache, keyword = _new_cache(config), keywords_of(twin)[0]
    padding = torch.tensor([[1, 1, 1], [0, 1, 1]])
    for length, mask in ((3, padding), (5, None), (1, None), (1, None)):
        x = draw(2, length, twin.hidden_size)
        yield forward(twin, x, attention_mask=mask, **{keyword: cache})
        yield vars(cache.layers[twin.layer_idx])


def whole_layer(module: Any, config: Any, functions: Functions) -> DeltaLayer:
    """It raises anything for a layer that is built in another way."""
    kind = own_class(module)
    layer = DeltaLayer(
        functions,
        keywords_of(module)[0],
        type(_new_cache(config).layers[module.layer_idx]),
        inspect.unwrap(kind.forward).__globals__["apply_mask_to_padding_states"],
    )
    trials = partial(_trials, module, config)
    require_agreement(trials, replace(layer, ops=PlainOps), plain_forward(kind))
    require_kernels(layer.entries(module, None, torch.bfloat16))
    if not 2 <= module.conv_kernel_size <= WIDEST_FILTER:
        raise ValueError("the convolution is too wide")
    with suppress(Objection, Error):
        return _with_one_launch(layer, module, trials)
    return layer


def _with_one_launch(layer: DeltaLayer, module: Any, trials: Callable[..., Any]) -> DeltaLayer:
    norm = recognise_norm(module.norm)
    if norm is None or norm.kernel != "rms_norm" or not norm.weight:
        return layer
    if norm.options.get("gate_mode") not in ("silu", "sigmoid"):
        return layer
    fused = replace(layer, norm=norm)
    require_agreement(trials, replace(fused, ops=PlainOps), plain_forward(own_class(module)))
    # The card is not yet known, and the oldest has the least room.
    require_kernels(fused.entries(module, None, torch.bfloat16), "sm_80")
    return fused
