"""Stands in for hyper-connections (mHC): one alone, the head, and a whole layer with two."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lathe.transformers._attach import Entries, can_bypass, own_class
from lathe.transformers._kernels import Kernels, keywords_of, knows, require_kernels
from lathe.transformers._plain_ops import PlainOps
from lathe.transformers._twins import Draws, require_agreement, twin_of

_SITES = (("attn_hc", "input_layernorm"), ("ffn_hc", "post_attention_layernorm"))


def _eps(norm: Any) -> float:
    return float(norm.eps if hasattr(norm, "eps") else norm.variance_epsilon)


def _site(connection: Any, following: Any = None) -> dict[str, Any]:
    """The arguments of `mhc_pre`, with the norm that follows fused in."""
    site = {name: getattr(connection, name).float() for name in ("fn", "base", "scale")}
    site |= {"rms_eps": _eps(connection.input_norm), "sinkhorn_iters": connection.hc_sinkhorn_iters}
    site |= {"pre_eps": connection.hc_eps, "sinkhorn_eps": connection.hc_eps}
    if following is not None:
        site |= {"weight": following.weight, "norm_eps": _eps(following)}
    return site


def _entries(ops: tuple[str, ...], fn: Tensor, streams: int, dtype: torch.dtype) -> Entries:
    sizes = {"hidden": fn.shape[1] // streams, "streams": streams, "dtype": dtype}
    return [{"op": op, **sizes} for op in ops if dtype.itemsize == 2]


@dataclass(frozen=True)
class Connection:
    own: Callable[..., Any]
    op: str  # mhc_pre, or mhc_head for the one after the last layer
    ops: Any = Kernels

    def __call__(self, module: Any, /, *inputs: Any, **keywords: Any) -> Any:
        if (
            keywords
            or len(inputs) != 1
            or not self.ops.serves(inputs[0], *module.parameters())
            or not self.ops.serves_streams(inputs[0])
            or not can_bypass(module.children())
        ):
            return self.own(module, *inputs, **keywords)
        streams = inputs[0].contiguous()
        if self.op == "mhc_pre":
            return self.ops.mhc_pre(streams, **_site(module))
        weights = (weight.float() for weight in (module.hc_fn, module.hc_base, module.hc_scale))
        eps = {"rms_eps": _eps(module.input_norm), "pre_eps": module.eps}
        return self.ops.mhc_head(streams, *weights, **eps)

    def entries(self, module: Any, parent: Any, dtype: torch.dtype) -> Entries:
        fn = module.fn if self.op == "mhc_pre" else module.hc_fn
        return _entries((self.op,), fn, module.hc_mult, dtype)


@dataclass(frozen=True)
class HyperLayer:
    """It also fuses the layer's norms and the updates of the streams."""

    own: Callable[..., Any]
    keywords: tuple[str, ...]
    ops: Any = Kernels
    op = "mHC layer"

    def _serves(self, module: Any, streams: Tensor) -> bool:
        # A hook on attention or the MLP could bring in something that needs a gradient.
        if torch.is_grad_enabled() or not self.ops.serves(streams):
            return False
        for names in _SITES:
            connection, norm = (module._modules[name] for name in names)
            if not (
                self.ops.serves(streams, connection.fn, norm.weight)
                and can_bypass((connection, connection.input_norm, norm))
                and streams.dtype == norm.weight.dtype
            ):
                return False
        return bool(self.ops.serves_streams(streams))

    def __call__(self, module: Any, /, hidden_states: Tensor, *rest: Any, **keywords: Any) -> Any:
        if rest or not self._serves(module, hidden_states) or not knows(keywords, self.keywords):
            return self.own(module, hidden_states, *rest, **keywords)
        ops, input_ids = self.ops, keywords.pop("input_ids", None)
        streams, dtype = hidden_states.contiguous(), hidden_states.dtype
        post, comb, x = ops.mhc_pre(streams, **_site(module.attn_hc, module.input_layernorm))
        x = module.self_attn(x, **keywords)[0].to(dtype).contiguous()
        site = _site(module.ffn_hc, module.post_attention_layernorm)
        streams, post, comb, x = ops.mhc_fused(streams, x, post, comb, **site)
        x = module.mlp(x, input_ids=input_ids).to(dtype).contiguous()
        return ops.mhc_post(streams, x, post, comb, residual_out=streams)

    def entries(self, module: Any, parent: Any, dtype: torch.dtype) -> Entries:
        ops = ("mhc_pre", "mhc_fused", "mhc_post")
        return _entries(ops, module.attn_hc.fn, module.attn_hc.hc_mult, dtype)


class _Sublayer(torch.nn.Module):
    """In place of attention or an MLP. It keeps the keywords that it is given."""

    def __init__(self, gives_pair: bool) -> None:
        super().__init__()
        self.gives_pair = gives_pair
        self.given: dict[str, Any] = {}

    def forward(self, hidden_states: Tensor, **keywords: Any) -> Any:
        self.given = keywords
        out = hidden_states.flip(-1).tanh()
        return (out, None) if self.gives_pair else out


def _layer_trials(module: Any, names: tuple[str, ...], forward: Any) -> Iterator[Any]:
    twin = twin_of(module, Draws(0), self_attn=_Sublayer(True), mlp=_Sublayer(False))
    streams = Draws(1).rows(twin.attn_hc.hc_mult, len(twin.input_layernorm.weight))
    yield forward(twin, streams, **{name: f"the {name}" for name in (*names, "use_cache")})
    yield twin.self_attn.given, twin.mlp.given


def _connection_trials(module: Any, fn: Tensor, forward: Any) -> Iterator[Any]:
    streams = Draws(1).rows(module.hc_mult, fn.shape[1] // module.hc_mult)
    yield forward(twin_of(module, Draws(0)), streams)


def recognise(module: Any) -> Connection | HyperLayer | None:
    own = own_class(module).forward
    stand_in: Connection | HyperLayer
    if all(name in module._modules for site in _SITES for name in site):
        names = (*keywords_of(module), *keywords_of(module.self_attn))
        stand_in = HyperLayer(own, names)
        trials = partial(_layer_trials, module, names)
    elif hasattr(module, "hc_mult") and not module._parameters.keys().isdisjoint(("fn", "hc_fn")):
        is_head = "hc_fn" in module._parameters
        stand_in = Connection(own, "mhc_head" if is_head else "mhc_pre")
        trials = partial(_connection_trials, module, module.hc_fn if is_head else module.fn)
    else:
        return None
    require_agreement(trials, replace(stand_in, ops=PlainOps), own)
    require_kernels(stand_in.entries(module, None, torch.bfloat16))
    return stand_in
