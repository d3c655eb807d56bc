"""Stands in for hyper-connections (mHC): one alone, the head, and a whole layer with two."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lathe.transformers._attach import Entries, can_bypass, own_class
from lathe.transformers._kernels import (
    PACKING_KEYWORDS,
    Kernels,
    is_half_precision,
    keywords_of,
    knows,
    require_kernels,
)
from lathe.transformers._plain_ops import PlainOps
from lathe.transformers._twins import Draws, require_agreement, twin_of

_SITES = (("attn_hc", "input_layernorm"), ("ffn_hc", "post_attention_layernorm"))


def _eps(norm: Any) -> float:
    return float(norm.eps if hasattr(norm, "eps") else norm.variance_epsilon)


def _comb_form(connection: Any) -> str:
    return "sinkhorn" if hasattr(connection, "hc_sinkhorn_iters") else "none"


def _site(connection: Any, following: Any = None) -> dict[str, Any]:
    """The arguments of `mhc_pre`, with the norm that follows fused in."""
    site = {name: getattr(connection, name).float() for name in ("fn", "base", "scale")}
    site |= {"rms_eps": _eps(connection.input_norm), "pre_eps": connection.hc_eps}
    if _comb_form(connection) == "none":
        site |= {"comb_form": "none", "post_mult": connection.hc_post_magnitude}
    else:
        site |= {"sinkhorn_iters": connection.hc_sinkhorn_iters, "sinkhorn_eps": connection.hc_eps}
    if following is not None:
        site |= {"weight": following.weight, "norm_eps": _eps(following)}
    return site


def _entry(op: str, module: Any, dtype: torch.dtype) -> dict[str, Any]:
    fn = module.hc_fn if op == "mhc_head" else module.fn
    sizes = {"hidden": fn.shape[1] // module.hc_mult, "streams": module.hc_mult}
    return {"op": op, **sizes, "dtype": dtype, "comb_form": _comb_form(module)}


def _are_served(ops: Any, streams: Any, *weights: Tensor) -> bool:
    return bool(ops.serves(streams, *weights) and streams.dim() == 4)


@dataclass(frozen=True)
class Connection:
    own: Callable[..., Any]
    op: str  # mhc_pre, or mhc_head for the one after the last layer
    ops: Any = Kernels

    def __call__(self, module: Any, /, *inputs: Any, **keywords: Any) -> Any:
        if (
            keywords
            or len(inputs) != 1
            or not _are_served(self.ops, inputs[0], *module.parameters())
            or not can_bypass(module.children())
        ):
            return self.own(module, *inputs, **keywords)
        return self._run(module, inputs[0].contiguous())

    def _run(self, module: Any, streams: Tensor) -> Any:
        if self.op == "mhc_pre":
            return tuple(x for x in self.ops.mhc_pre(streams, **_site(module)) if x is not None)
        head = {name: getattr(module, f"hc_{name}").float() for name in ("fn", "base", "scale")}
        return self.ops.mhc_head(
            streams, **head, rms_eps=_eps(module.input_norm), pre_eps=module.eps
        )

    def entries(self, module: Any, parent: Any, dtype: torch.dtype) -> Entries:
        return [_entry(self.op, module, dtype)]


@dataclass(frozen=True)
class MeanHead(Connection):
    """It has no weight that would tell its sizes."""

    streams: int = 0
    hidden: int = 0

    def _run(self, module: Any, streams: Tensor) -> Any:
        if streams.shape[2:] != (self.streams, self.hidden):
            return self.own(module, streams)
        return self.ops.mhc_head(streams, pre_form="mean")

    def entries(self, module: Any, parent: Any, dtype: torch.dtype) -> Entries:
        sizes = {"hidden": self.hidden, "streams": self.streams}
        return [{"op": self.op, **sizes, "dtype": dtype, "pre_form": "mean"}]


def _is_linear(module: Any) -> bool:
    return getattr(module, "block_type", None) == "linear_attention"


@dataclass(frozen=True)
class HyperLayer:
    """It also fuses the layer's norms and the updates of the streams."""

    own: Callable[..., Any]
    keywords: tuple[str, ...]
    # Set for a layer that also returns the tokens that its sparse attention chose.
    attention_defaults: tuple[tuple[str, Any], ...]
    ops: Any = Kernels
    op = "mHC layer"

    def _serves(self, module: Any, streams: Tensor) -> bool:
        for names in _SITES:
            connection, norm = (module._modules[name] for name in names)
            if not (
                _are_served(self.ops, streams, connection.fn, norm.weight)
                and can_bypass((connection, connection.input_norm, norm))
                and streams.dtype == norm.weight.dtype
            ):
                return False
        # A hook on attention or the MLP could bring in something that needs a gradient.
        return not torch.is_grad_enabled() or is_half_precision(streams)

    def __call__(self, module: Any, /, hidden_states: Tensor, *rest: Any, **keywords: Any) -> Any:
        if rest or not self._serves(module, hidden_states) or not knows(keywords, self.keywords):
            return self.own(module, hidden_states, *rest, **keywords)
        routing = {} if self.attention_defaults else {"input_ids": keywords.pop("input_ids", None)}
        streams, dtype = hidden_states.contiguous(), hidden_states.dtype
        post, comb, x = self.ops.mhc_pre(streams, **_site(module.attn_hc, module.input_layernorm))
        x, chosen = self._attend(module, x, keywords)
        site = _site(module.ffn_hc, module.post_attention_layernorm)
        streams, post, comb, x = self.ops.mhc_fused(
            streams, x.to(dtype).contiguous(), post, comb, **site
        )
        x = module.mlp(x, **routing).to(dtype).contiguous()
        streams = self.ops.mhc_post(
            streams, x, post, comb, comb_form=site.get("comb_form"),
            residual_out=None if torch.is_grad_enabled() else streams,
        )  # fmt: skip
        return (streams, chosen) if self.attention_defaults else streams

    def _attend(self, module: Any, x: Tensor, keywords: dict[str, Any]) -> tuple[Tensor, Any]:
        if not self.attention_defaults:
            return module.self_attn(x, **keywords)[0], None
        named = {name: keywords.pop(name, default) for name, default in self.attention_defaults}
        if _is_linear(module):
            cache, mask = named["past_key_values"], named["attention_mask"]
            out = module.self_attn(
                hidden_states=x, cache_params=cache, attention_mask=mask, **keywords
            )
            return out, None
        out, _, chosen = module.self_attn(hidden_states=x, **named, **keywords)
        return out, chosen

    def entries(self, module: Any, parent: Any, dtype: torch.dtype) -> Entries:
        return [_entry(op, module.attn_hc, dtype) for op in ("mhc_pre", "mhc_fused", "mhc_post")]


class _Sublayer(torch.nn.Module):
    """In place of attention or an MLP. It keeps the keywords that it is given."""

    def __init__(self, *other_results: str) -> None:
        super().__init__()
        self.other_results = other_results
        self.given: dict[str, Any] = {}

    def forward(self, hidden_states: Tensor, **keywords: Any) -> Any:
        self.given = keywords
        out = hidden_states.flip(-1).tanh()
        return (out, *self.other_results) if self.other_results else out


def _layer_trials(module: Any, layer: HyperLayer, forward: Any) -> Iterator[Any]:
    results = ("weights", "chosen") if layer.attention_defaults else ("weights",)
    attention = _Sublayer() if _is_linear(module) else _Sublayer(*results)
    twin = twin_of(module, Draws(0), self_attn=attention, mlp=_Sublayer())
    streams = Draws(1).rows(twin.attn_hc.hc_mult, len(twin.input_layernorm.weight))
    yield forward(twin, streams, **{name: f"the {name}" for name in (*layer.keywords, "use_cache")})
    yield twin.self_attn.given, twin.mlp.given


def _connection_trials(module: Any, sizes: dict[str, Any], forward: Any) -> Iterator[Any]:
    yield forward(twin_of(module, Draws(0)), Draws(1).rows(sizes["streams"], sizes["hidden"]))


def _layer(module: Any, own: Callable[..., Any]) -> HyperLayer:
    names, parameters = keywords_of(module), inspect.signature(own).parameters
    is_sparse = "prev_topk_indices" in names
    defaults = tuple((name, parameters[name].default) for name in names if is_sparse)
    known = (*names, *keywords_of(module.self_attn), *PACKING_KEYWORDS)
    return HyperLayer(own, tuple(name for name in known if name != "cache_params"), defaults)


def recognise(module: Any, config: Any) -> Connection | HyperLayer | None:
    own = own_class(module).forward
    stand_in: Connection | HyperLayer
    if all(name in module._modules for site in _SITES for name in site):
        stand_in = _layer(module, own)
    elif hasattr(module, "hc_mult") and not module._parameters.keys().isdisjoint(("fn", "hc_fn")):
        stand_in = Connection(own, "mhc_head" if "hc_fn" in module._parameters else "mhc_pre")
    elif type(module).__name__.endswith("HyperHead") and hasattr(config, "hc_mult"):
        stand_in = MeanHead(own, "mhc_head", streams=config.hc_mult, hidden=config.hidden_size)
    else:
        return None
    entries = stand_in.entries(module, None, torch.bfloat16)
    if isinstance(stand_in, HyperLayer):
        trials = partial(_layer_trials, module, stand_in)
    else:
        trials = partial(_connection_trials, module, entries[0])
    require_agreement(trials, replace(stand_in, ops=PlainOps), own)
    require_kernels(entries)
    return stand_in
