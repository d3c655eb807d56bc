"""The delta-rule layer of Qwen3-Next and Qwen3.5 in vLLM, between its two projections."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import (
    QwenGatedDeltaNetAttention as Own,
)
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata

import lathe
from lathe._engines.layer import MOST_FUSED_DRAFTS, ONE_CALL, LayerForm, norm_of
from lathe._engines.norm import Style, gate_mode_of, serve_norm
from lathe._engines.plugin import NewFields, Plugin, require_signature
from lathe._engines.trial import gate_from, load_kernels
from lathe.vllm._batches import KNOWN_FIELDS, Rows, metadata_of, step_of
from lathe.vllm._hooks import replace_methods
from lathe.vllm._qwen_norms import replace_qwen_norms
from lathe.vllm._replay import require_known_pools
from lathe.vllm._trial import compare

_WHAT = "the delta-rule layer"


def _form_of(layer: Any) -> LayerForm:
    if not hasattr(layer, "_lathe_form"):
        weight, bias = layer.conv1d.weight, layer.conv1d.bias
        layer._lathe_form = LayerForm(
            layer.num_k_heads // layer.tp_size,
            layer.num_v_heads // layer.tp_size,
            layer.head_k_dim,
            layer.head_v_dim,
            layer.conv_kernel_size,
            layer.activation in ("silu", "swish"),
            layer.beta_scale == 2,
            layer.model_config.dtype,
            weight.dtype,
            None if bias is None else bias.dtype,
            *layer.get_state_dtype()[:3],
        )
    form: LayerForm = layer._lathe_form
    return form


@torch.no_grad()
def _run(layer: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
    step_of(layer, _form_of(layer)).run(Rows(mixed_qkv, a, b, core_attn_out))


@torch.no_grad()
def _run_whole(layer: Any, x: Tensor, b: Tensor, a: Tensor, gate: Tensor, out: Tensor) -> None:
    step_of(layer, _form_of(layer), norm_of(layer)).run(Rows(x, a, b, out, gate))


def _vet_whole(layer: Any) -> None:
    form = _form_of(layer)

    def ours(twin: Any, x: Tensor, b: Tensor, a: Tensor, out: Tensor) -> None:
        _run_whole(twin, x, b, a, gate_from(x, form.value_heads, form.value_dim), out)

    def theirs(twin: Any, x: Tensor, b: Tensor, a: Tensor, out: Tensor) -> None:
        gate = gate_from(x, form.value_heads, form.value_dim)  # before vLLM overwrites x
        Own._forward_core(twin, x, b, a, out)
        Own._rms_norm_gated_cuda(twin, out, gate, out)

    load_kernels([form.fused_entry(norm_of(layer))], layer.A_log.device)
    compare(layer, form, ours, theirs)


def install(plugin: Plugin) -> None:
    require_signature(Own._forward_core, "self mixed_qkv b a core_attn_out")
    require_signature(Own._warmup_prefill_kernels, "self qkv_or_qkvz v_dim")
    require_signature(Own._can_use_fused_gdn_mtp_decode, "self attn_metadata")
    require_signature(Own._rms_norm_gated_cuda, "self x output_gate out")
    require_signature(Own._forward_core_fused_norm, "self mixed_qkv b a output_gate core_attn_out")
    new_fields = NewFields(GDNAttentionMetadata, KNOWN_FIELDS)

    def vet(layer: Any) -> None:
        require_known_pools(layer)
        load_kernels(_form_of(layer).entries(), layer.A_log.device)
        new_fields.accept(compare(layer, _form_of(layer), _run, Own._forward_core))

    def is_admitted(layer: Any) -> bool:
        try:
            form = _form_of(layer)
        except AttributeError as error:
            plugin.decline(_WHAT, error)
            return False
        return plugin.admits(_WHAT, (form, layer.num_spec), lambda: vet(layer))

    def serves(layer: Any, metadata: Any) -> bool:
        if metadata is None or not is_admitted(layer):
            return False
        if layer.use_replayssm and layer.kv_cache[2].stride(0) * layer.kv_cache[2].itemsize % 16:
            plugin.decline(_WHAT, "replay needs pages whose size is a multiple of 16 bytes")
            return False
        return new_fields.are_unset(plugin, _WHAT, metadata)

    def fuses(layer: Any) -> bool:
        form, (weight, _, gate_mode) = _form_of(layer), norm_of(layer)
        whole = (form, layer.num_spec, weight.dtype, gate_mode)
        return form.fuses and plugin.admits(ONE_CALL, whole, lambda: _vet_whole(layer))

    def ask_for_the_norm(layer: Any) -> None:
        """vLLM has a path that hands the core its norm too. In a quantised model it would cost
        the norm its fused quantiser, and for Qwen3-Next's layout there is none."""
        if layer.gqa_interleaved_layout or layer.quant_config is not None:
            return
        form = _form_of(layer)
        entry = form.fused_entry(norm_of(layer))
        check_sizes = partial(lathe.explain, **entry, target="sm_90", plan_only=True)
        if form.fuses and plugin.admits(ONE_CALL, (ONE_CALL, form), check_sizes):
            layer.enable_fused_gdn_spec_decode = True

    def construct(self: Any, *values: Any, **keywords: Any) -> None:
        Own.__init__(self, *values, **keywords)
        replace_qwen_norms(plugin)
        try:
            ask_for_the_norm(self)
        except AttributeError as error:
            plugin.decline(ONE_CALL, error)

    def warm_up(self: Any, qkv_or_qkvz: Tensor, v_dim: int) -> None:
        # vLLM's kernels are warmed up too, for the comparison and for batches that lathe leaves.
        Own._warmup_prefill_kernels(self, qkv_or_qkvz, v_dim)
        if is_admitted(self) and self.enable_fused_gdn_spec_decode:
            form = _form_of(self)
            x = qkv_or_qkvz.new_zeros(1, form.value_heads, form.value_dim)
            gated_norm(self, x, torch.zeros_like(x), x)
            fuses(self)

    def core(self: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        run = _run if serves(self, metadata_of(self)) else Own._forward_core
        run(self, mixed_qkv, b, a, core_attn_out)

    def core_and_norm(
        self: Any,
        mixed_qkv: Tensor,
        b: Tensor,
        a: Tensor,
        output_gate: Tensor,
        core_attn_out: Tensor,
    ) -> None:
        metadata = metadata_of(self)
        is_whole = (
            serves(self, metadata)
            and metadata.num_spec_decodes <= MOST_FUSED_DRAFTS
            and fuses(self)
        )
        run = _run_whole if is_whole else Own._forward_core_fused_norm
        run(self, mixed_qkv, b, a, output_gate, core_attn_out)

    def fuses_drafts(self: Any, attn_metadata: Any) -> bool:
        """If so, a batch of drafts would pass `_forward_core` by."""
        is_theirs = not serves(self, attn_metadata)
        return is_theirs and bool(Own._can_use_fused_gdn_mtp_decode(self, attn_metadata))

    def gated_norm(self: Any, x: Tensor, output_gate: Tensor, out: Tensor) -> None:
        def theirs(x: Tensor, gate: Tensor | None) -> Tensor:
            result = torch.empty_like(x)
            Own._rms_norm_gated_cuda(self, x, gate, result)
            return result

        style = Style("_rms_norm_gated_cuda", gate_mode=gate_mode_of(self.norm.activation))
        serve_norm(plugin, style, theirs, x, output_gate, self.norm.weight, self.norm.eps, out)

    replace_methods(
        Own,
        __init__=construct,
        _warmup_prefill_kernels=warm_up,
        _forward_core=core,
        _forward_core_fused_norm=core_and_norm,
        _can_use_fused_gdn_mtp_decode=fuses_drafts,
        _rms_norm_gated_cuda=gated_norm,
    )
