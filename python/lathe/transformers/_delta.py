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
from lathe.transformers._delta_parts import Parts, parts_of, project
from lathe.transformers._functions import WIDEST_FILTER, Functions, plain_forward
from lathe.transformers._kernels import (
    PACKING_KEYWORDS,
    Kernels,
    is_half_precision,
    keywords_of,
    knows,
    require_kernels,
)
from lathe.transformers._norms import Norm
from lathe.transformers._norms import recognise as recognise_norm
from lathe.transformers._plain_ops import PlainOps
from lathe.transformers._twins import Draws, Objection, require_agreement, twin_of


@dataclass(frozen=True)
class DeltaLayer:
    functions: Functions
    cache_keyword: str
    cache_layer_type: type
    apply_mask: Callable[[Tensor, Any], Tensor]
    norm: Norm | None = None  # with it, all between the projections is one call
    ops: Any = Kernels
    op = "gated delta rule"

    def __call__(self, module: Any, /, hidden_states: Tensor, *rest: Any, **keywords: Any) -> Any:
        cache, parts = keywords.get(self.cache_keyword), parts_of(module)
        bounds, known = keywords.get(PACKING_KEYWORDS[0]), (self.cache_keyword, "attention_mask")
        if (
            rest
            or not self._serves(module, parts.gates, hidden_states)
            or not knows(keywords, known if bounds is None else known + PACKING_KEYWORDS)
            or (cache is not None and not self._knows_cache(cache, module.layer_idx))
        ):
            return self.functions(module, hidden_states, *rest, **keywords)
        goes_on = cache is not None and cache.has_previous_state(module.layer_idx, 0)
        if bounds is not None and (goes_on or len(hidden_states) > 1):
            return self.functions(module, hidden_states, **keywords)
        x = self.apply_mask(hidden_states, keywords.get("attention_mask"))
        return parts.project_out(self._run(module, parts, x, cache, goes_on, bounds).flatten(2))

    def _serves(self, module: Any, gates: Any, x: Tensor) -> bool:
        return (
            self.ops.serves(x, module.conv1d.weight, gates.A_log, gates.dt_bias)
            # A hook on any projection could bring in something that needs a gradient.
            and (not torch.is_grad_enabled() or is_half_precision(x))
            and not moves_weights(module.conv1d)
            and (gates is module or can_bypass([gates]))
        )

    def _knows_cache(self, cache: Any, index: int) -> bool:
        layers = getattr(cache, "layers", ())
        is_tried = index < len(layers) and type(layers[index]) is self.cache_layer_type
        return is_tried and not layers[index].record_past

    def _run(
        self, module: Any, parts: Parts, x: Tensor, cache: Any, goes_on: bool, bounds: Any
    ) -> Tensor:
        index, sizes = module.layer_idx, parts.sizes
        packed, z, beta, g = project(module, x)
        z = z.reshape(*x.shape[:2], sizes["value_heads"], sizes["value_dim"])
        windows = states = cached = None
        if goes_on:
            # The cache's window has a column more than the convolution needs, and is left to the
            # cache, which may count its tokens. Its state is [K, V], and is updated through a view.
            windows = cache.layers[index].conv_states[0][..., 1:].clone()
            cached = cache.layers[index].recurrent_states[0].mT
            states = cached.float().contiguous()
        elif cache is not None:
            count = len(x) if bounds is None else len(bounds) - 1
            windows = packed.new_zeros(count, packed.shape[-1], module.conv_kernel_size - 1)
            states = z.new_zeros(count, *z.shape[2:], sizes["key_dim"], dtype=torch.float32)
        call = {"A_log": parts.gates.A_log.flatten(), "dt_bias": parts.gates.dt_bias}
        call |= {"lower_bound": parts.lower_bound, "cu_seqlens": bounds}
        inputs = (module.conv1d, parts, packed, z, g, beta, windows, states)
        gated = None if states is None else self._in_one_call(*inputs, call)
        if gated is None:
            gated = self._in_stages(*inputs, call)
        if states is not None:
            cache.update_conv_state(packed.mT, index, conv_kernel_size=module.conv_kernel_size)
            if states is not cached:
                cache.update_recurrent_state(states[-len(x) :].mT, index)
        return gated

    def _in_stages(self, conv: Any, parts: Parts, x: Tensor, z: Tensor, *rest: Any) -> Tensor:
        g, beta, windows, states, call = rest
        mixed = self.ops.causal_conv1d(
            x, conv.weight, conv.bias, silu=True, initial_state=windows,
            cu_seqlens=call["cu_seqlens"],
        )  # fmt: skip
        keys = (parts.sizes["key_heads"], parts.sizes["key_dim"])
        q, k, v = mixed.split([keys[0] * keys[1]] * 2 + [z.shape[2] * z.shape[3]], -1)
        decodes = x.shape[1] == 1 and not torch.is_grad_enabled()
        out = (self.ops.gated_delta_decode if decodes else self.ops.gated_delta_prefill)(
            q.unflatten(-1, keys), k.unflatten(-1, keys), v.unflatten(-1, z.shape[2:]), g, beta,
            gate_form="raw" if parts.lower_bound is None else "bounded", l2norm=True,
            initial_state=states, final_state=states, **call,
        )  # fmt: skip
        gated: Tensor = parts.norm(out.flatten(0, 2), z.flatten(0, 2))
        return gated.reshape(z.shape)

    def _in_one_call(self, conv: Any, parts: Parts, x: Tensor, z: Tensor, *rest: Any) -> Any:
        """None where the separate ops are to run."""
        g, beta, windows, states, call = rest
        norm = self._norm_options(parts.norm, x.dtype)
        if (
            norm is None
            or torch.is_grad_enabled()
            or not self.ops.serves(x, norm["norm_weight"], windows, states)
            or windows.dtype != x.dtype
            or not can_bypass(parts.norm.modules())
            or torch._C._is_any_autocast_enabled()
        ):
            return None
        try:
            return self.ops.gated_delta_layer(
                x, z, g, beta, conv_weight=conv.weight, conv_bias=conv.bias, windows=windows,
                pool=states, **norm, **call,
            )  # fmt: skip
        except Error as error:
            # A cache may have been baked for the separate ops alone.
            if error.status not in ("invalid_argument", "not_cached"):
                raise
            return None

    def _norm_options(self, norm: Any, dtype: torch.dtype) -> dict[str, Any] | None:
        if self.norm is None or own_class(norm).forward is not self.norm.own:
            return None
        call = self.norm.arguments(norm)
        rounding = self.norm.roundings.get((dtype, call["weight"].dtype))
        # A trial is in fp32, which the kernel lacks.
        if rounding is None or (dtype.itemsize != 2 and self.ops is Kernels):
            return None
        options = {name: call[name] for name in ("eps", "gate_mode")}
        return options | {"norm_weight": call["weight"], "rounding": rounding}

    def entries(self, module: Any, parent: Any, dtype: torch.dtype) -> Entries:
        entries, conv = self.functions.entries(module, parent, dtype), module.conv1d
        parts = parts_of(module)
        if (norm := self._norm_options(parts.norm, dtype)) is None:
            return entries
        fused = {
            "op": "gated_delta_layer",
            **parts.sizes,
            "dtype": dtype,
            "width": module.conv_kernel_size,
            "conv_weight": conv.weight.dtype,
            "conv_bias": None if conv.bias is None else conv.bias.dtype,
            "norm_weight": norm["norm_weight"].dtype,
            "prompts": True,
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
        return _with_one_call(layer, module, trials)
    return layer


def _with_one_call(layer: DeltaLayer, module: Any, trials: Callable[..., Any]) -> DeltaLayer:
    norm = recognise_norm(parts_of(module).norm)
    if norm is None or norm.kernel != "rms_norm" or not norm.weight:
        return layer
    if norm.options.get("gate_mode") not in ("silu", "sigmoid"):
        return layer
    fused = replace(layer, norm=norm)
    require_agreement(trials, replace(fused, ops=PlainOps), plain_forward(own_class(module)))
    # The card is not yet known, and the oldest has the least room.
    require_kernels(fused.entries(module, None, torch.bfloat16), "sm_80")
    return fused
