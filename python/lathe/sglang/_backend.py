"""Takes over the calls of one of SGLang's backends for linear attention."""

from functools import partial
from typing import Any

import torch
from sglang.srt.layers.attention.mamba.mamba2_metadata import ForwardMetadata
from torch import Tensor

from lathe._engines.layer import Layer, LayerForm
from lathe._engines.plugin import NewFields, Plugin, Unfit, require_signature
from lathe._engines.trial import load_kernels
from lathe.sglang._batches import KNOWN_FIELDS, Step
from lathe.sglang._hooks import wrap
from lathe.sglang._replay import updates_in
from lathe.sglang._trial import Forward, compare

_KNOWN_KEYWORDS = frozenset({"q", "k", "v", "save_kv_cache", "linear_attn_output"})
PLAIN_POOLS = ("conv", "temporal", "intermediate_ssm", "intermediate_conv_window")


def _pools_in(cache: Any) -> tuple[str, ...]:
    return tuple(name for name, pool in vars(cache).items() if pool is not None)


def step_of(form: LayerForm, backend: Any, layer: Any, batch: Any) -> Step:
    ours = Layer(form, layer.conv_weights, layer.bias, layer.A_log, layer.dt_bias, 0)
    return Step(ours, backend, layer.layer_id, backend.state_layer_cache(layer.layer_id), batch)


@torch.no_grad()
def _run(
    kind: str, form: LayerForm, backend: Any, layer: Any, batch: Any, *rows: Any, **keywords: Any
) -> Any:
    x, a, b = rows
    if form.channel_decay:
        a, b = a.view(-1, *form.decays), b.view(-1, form.value_heads)
    return getattr(step_of(form, backend, layer, batch), kind)(x, a, b, **keywords)


class BackendHooks:
    """The kinds of batch are the methods of `Step`."""

    own_class: Any
    subject: str  # for warnings
    known_pools: tuple[str, ...] = PLAIN_POOLS
    channel_decay = False

    def __init__(self, plugin: Plugin) -> None:
        self.plugin, own = plugin, self.own_class
        self.path = f"{own.__module__}.{own.__name__}"
        self.own = dict.fromkeys(("decode", "packed_decode"), own.forward_decode)
        self.own |= dict.fromkeys(("prefill", "drafts"), own.forward_extend)
        for function in self.own.values():
            require_signature(function, "self layer forward_batch mixed_qkv a b kwargs")
        require_signature(
            own._track_mamba_state_decode,
            "self forward_batch conv_states ssm_states cache_indices layer_id",
        )
        self._new_fields = NewFields(ForwardMetadata, KNOWN_FIELDS)
        wrap(plugin, f"{self.path}.forward_decode", partial(self._forward, True))
        wrap(plugin, f"{self.path}.forward_extend", partial(self._forward, False))

    def lacking_feature(self, kind: str, backend: Any, layer: Any) -> str | None:
        if type(backend) is not self.own_class:
            return type(backend).__name__
        if kind == "drafts" and backend.forward_metadata.retrieve_parent_token is not None:
            return "draft trees"
        if kind == "prefill" and backend.prefill_graph_metadata is not None:
            return "prefill inside a graph"
        return None

    def _what(self, kind: str) -> str:
        return f"{self.subject}'s {kind.replace('_', ' ')}"

    def _form_of(self, layer: Any, cache: Any, dtype: torch.dtype) -> LayerForm:
        weight, bias, updates = layer.conv_weights, layer.bias, updates_in(cache)
        return LayerForm(
            layer.num_k_heads,
            layer.num_v_heads,
            layer.head_k_dim,
            layer.head_v_dim,
            weight.shape[-1],
            layer.activation in ("silu", "swish"),
            False,
            dtype,
            weight.dtype,
            None if bias is None else bias.dtype,
            cache.conv[0].dtype,
            cache.temporal.dtype,
            None if updates is None else updates.dtype,
            self.channel_decay,
            layer.lower_bound,
        )

    def _vet(self, kind: str, backend: Any, layer: Any, cache: Any, form: LayerForm) -> None:
        if others := [name for name in _pools_in(cache) if name not in self.known_pools]:
            raise Unfit(f"lathe does not know its pool {', '.join(others)}")
        if kind == "drafts" and backend.state_pool.verify_scratch_by_request_unit:
            raise Unfit("with unified memory, their states lie among the live ones")
        # Records may be for drafts alone, and the other kinds then need no kernel of replay.
        replays = kind == "drafts" or backend.state_pool.enable_linear_replayssm
        needed = form if replays else form._replace(record_dtype=None)
        load_kernels(needed.entries(), cache.temporal.device)
        ours = partial(_run, kind, form)
        self._new_fields.accept([compare(kind, backend, layer, form, ours, self.own[kind])])

    def _admitted_form(
        self, kind: str, backend: Any, layer: Any, dtype: torch.dtype
    ) -> LayerForm | None:
        """Every kind of batch is vetted with the first, which comes before any capture."""
        cache = backend.state_layer_cache(layer.layer_id)
        form = self._form_of(layer, cache, dtype)
        has_drafts, pools, verdicts = hasattr(cache, "intermediate_ssm"), _pools_in(cache), {}
        for each in dict.fromkeys(["prefill", "decode", *["drafts"] * has_drafts, kind]):
            trial = partial(self._vet, each, backend, layer, cache, form)
            verdicts[each] = self.plugin.admits(self._what(each), (each, form, pools), trial)
        return form if verdicts[kind] else None

    def served_form(
        self, kind: str, backend: Any, layer: Any, dtype: torch.dtype, **keywords: Any
    ) -> LayerForm | None:
        """None where SGLang's code is to run."""
        unknown = (f"{name}=" for name in keywords.keys() - _KNOWN_KEYWORDS)
        try:
            form = None
            if not (lacking := self.lacking_feature(kind, backend, layer) or next(unknown, None)):
                form = self._admitted_form(kind, backend, layer, dtype)
                lacking = (
                    ", ".join(self._new_fields.set_in(backend.forward_metadata)) if form else None
                )
        except AttributeError as error:
            self.plugin.decline(self._what(kind), error)
            return None
        if lacking:
            self.plugin.decline(self._what(kind), f"lathe does not serve {lacking}")
        return None if lacking else form

    def _forward(
        self,
        decodes: bool,
        theirs: Forward,
        backend: Any,
        layer: Any,
        forward_batch: Any,
        mixed_qkv: Any,
        a: Tensor,
        b: Tensor,
        **keywords: Any,
    ) -> Any:
        call = (backend, layer, forward_batch, mixed_qkv, a, b)
        if torch.compiler.is_compiling():
            return theirs(*call, **keywords)
        if decodes:
            kind = "decode" if isinstance(mixed_qkv, Tensor) else "packed_decode"
        else:
            kind = "drafts" if forward_batch.forward_mode.is_target_verify() else "prefill"
        form = self.served_form(kind, backend, layer, a.dtype, **keywords)
        return theirs(*call, **keywords) if form is None else _run(kind, form, *call, **keywords)
