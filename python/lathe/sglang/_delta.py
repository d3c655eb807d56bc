"""The delta-rule layer of Qwen3-Next and Qwen3.5 in SGLang, between its two projections."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
from sglang.srt.layers.attention.mamba.mamba2_metadata import ForwardMetadata
from torch import Tensor

from lathe._engines.layer import Layer, LayerForm
from lathe._engines.plugin import NewFields, Plugin, Unfit, require_signature
from lathe._engines.trial import load_kernels
from lathe.sglang._batches import KNOWN_FIELDS, Step
from lathe.sglang._hooks import wrap
from lathe.sglang._qwen import QwenLayers
from lathe.sglang._replay import LOW_PARTS, ONE_STEP, RING, updates_in
from lathe.sglang._trial import compare

Forward = Callable[..., Any]

# The kinds of batch, as the methods of Step.
_WHAT = {
    kind: f"the delta-rule layer's {kind.replace('_', ' ')}"
    for kind in ("decode", "packed_decode", "prefill", "drafts")
}
_BACKEND = "sglang.srt.layers.attention.linear.gdn_backend.GDNAttnBackend"
_KNOWN_KEYWORDS = frozenset({"q", "k", "v", "save_kv_cache", "linear_attn_output"})
_PLAIN_POOLS = ("conv", "temporal", "intermediate_ssm", "intermediate_conv_window")
_KNOWN_POOLS = (*_PLAIN_POOLS, *RING, *LOW_PARTS, *ONE_STEP)


def _form_of(layer: Any, cache: Any, dtype: torch.dtype) -> LayerForm:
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
    )


def _step_of(form: LayerForm, backend: Any, layer: Any, batch: Any) -> Step:
    ours = Layer(form, layer.conv_weights, layer.bias, layer.A_log, layer.dt_bias, 0)
    return Step(ours, backend, layer.layer_id, backend.state_layer_cache(layer.layer_id), batch)


@torch.no_grad()
def _run(
    kind: str, form: LayerForm, backend: Any, layer: Any, batch: Any, *rows: Any, **keywords: Any
) -> Any:
    return getattr(_step_of(form, backend, layer, batch), kind)(*rows, **keywords)


def _pools_in(cache: Any) -> tuple[str, ...]:
    return tuple(name for name, pool in vars(cache).items() if pool is not None)


def _require_known_pools(kind: str, backend: Any, cache: Any) -> None:
    if others := [name for name in _pools_in(cache) if name not in _KNOWN_POOLS]:
        raise Unfit(f"lathe does not know its pool {', '.join(others)}")
    if kind == "drafts" and backend.state_pool.verify_scratch_by_request_unit:
        raise Unfit("with unified memory, their states lie among the live ones")


def _lacking_feature(kind: str, backend: Any, keywords: dict[str, Any]) -> str | None:
    if type(backend) is not GDNAttnBackend:
        return type(backend).__name__
    if backend._round_beta_to_input_dtype:
        return "gdn_round_beta_to_input_dtype"
    if kind == "drafts" and backend.forward_metadata.retrieve_parent_token is not None:
        return "draft trees"
    if kind == "prefill" and backend.mis_metadata is not None:
        return "multi-item scoring"
    if kind == "prefill" and backend.prefill_graph_metadata is not None:
        return "SGLANG_ENABLE_GDN_PREFILL_GRAPH_EXTEND"
    return next((f"{name}=" for name in keywords.keys() - _KNOWN_KEYWORDS), None)


def install(plugin: Plugin) -> None:
    own = {"decode": GDNAttnBackend.forward_decode, "prefill": GDNAttnBackend.forward_extend}
    own |= {"packed_decode": own["decode"], "drafts": own["prefill"]}
    for function in own.values():
        require_signature(function, "self layer forward_batch mixed_qkv a b kwargs")
    require_signature(
        GDNAttnBackend._track_mamba_state_decode,
        "self forward_batch conv_states ssm_states cache_indices layer_id",
    )
    new_fields = NewFields(ForwardMetadata, KNOWN_FIELDS)

    def vet(kind: str, backend: Any, layer: Any, cache: Any, form: LayerForm) -> None:
        _require_known_pools(kind, backend, cache)
        # Records may be for drafts alone, and the other kinds then need no kernel of replay.
        replays = kind == "drafts" or backend.state_pool.enable_linear_replayssm
        needed = form if replays else form._replace(record_dtype=None)
        load_kernels(needed.entries(), cache.temporal.device)
        new_fields.accept(
            [compare(kind, backend, layer, form, partial(_run, kind, form), own[kind])]
        )

    def admitted_form(
        kind: str, backend: Any, layer: Any, cache: Any, dtype: torch.dtype
    ) -> LayerForm | None:
        """Every kind of batch is vetted with the first, which comes before any capture."""
        form = _form_of(layer, cache, dtype)
        has_drafts, pools, verdicts = hasattr(cache, "intermediate_ssm"), _pools_in(cache), {}
        for each in dict.fromkeys(["prefill", "decode", *["drafts"] * has_drafts, kind]):
            trial = partial(vet, each, backend, layer, cache, form)
            verdicts[each] = plugin.admits(_WHAT[each], (each, form, pools), trial)
        return form if verdicts[kind] else None

    def served_form(
        kind: str, backend: Any, layer: Any, dtype: torch.dtype, **keywords: Any
    ) -> LayerForm | None:
        """None where SGLang's code is to run."""
        try:
            form = None
            if not (lacking := _lacking_feature(kind, backend, keywords)):
                cache = backend.state_layer_cache(layer.layer_id)
                form = admitted_form(kind, backend, layer, cache, dtype)
                lacking = ", ".join(new_fields.set_in(backend.forward_metadata)) if form else None
        except AttributeError as error:
            plugin.decline(_WHAT[kind], error)
            return None
        if lacking:
            plugin.decline(_WHAT[kind], f"lathe does not serve {lacking}")
        return None if lacking else form

    def forward(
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
        form = served_form(kind, backend, layer, a.dtype, **keywords)
        return theirs(*call, **keywords) if form is None else _run(kind, form, *call, **keywords)

    def construct(theirs: Forward, *values: Any, **keywords: Any) -> None:
        theirs(*values, **keywords)
        qwen.replace_forward()

    qwen = QwenLayers(plugin, own, served_form, _step_of)
    wrap(plugin, f"{_BACKEND}.__init__", construct)
    wrap(plugin, f"{_BACKEND}.forward_decode", partial(forward, True))
    wrap(plugin, f"{_BACKEND}.forward_extend", partial(forward, False))
