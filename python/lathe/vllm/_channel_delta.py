"""The layers of Kimi Linear, Kimi K3 and GLM-5 in vLLM, which have a decay for each channel."""

import math
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.mamba.gdn.base import GatedDeltaNetAttention
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata

from lathe._engines.layer import GatedNorm, LayerForm
from lathe._engines.norm import gate_mode_of
from lathe._engines.plugin import NewFields, Plugin, Unfit, require_signature
from lathe._engines.trial import gate_from, load_kernels
from lathe.vllm._batches import KNOWN_FIELDS, Rows, metadata_of, step_of
from lathe.vllm._trial import compare

_WHAT = "the KDA layer"
_CHECKPOINT_ALIGNMENT = 64  # tokens; vLLM's own kernels may take 16
# For each class, the parameters of its core, and the name of its gates' bound.
_LAYERS = {
    "KimiGatedDeltaNetAttention": ("mixed_qkv g1 g2 beta core_attn_out", "gate_lower_bound"),
    "KimiK3DeltaAttention": ("mixed_qkv g1 g2 beta core_attn_out", "gate_lower_bound"),
    "Glm5NextLinearAttention": ("qkv_proj_states g1 beta core_attn_out g2", "kda_lower_bound"),
}


def _form_of(layer: Any) -> LayerForm:
    if not hasattr(layer, "_lathe_form"):
        weight, bias, heads = layer.conv1d.weight, layer.conv1d.bias, layer.local_num_heads
        layer._lathe_form = LayerForm(
            heads, heads, layer.head_dim, layer.head_dim, layer.conv_size, True, False,
            layer.model_config.dtype, weight.dtype, None if bias is None else bias.dtype,
            *layer.get_state_dtype(),
        )._replace(
            channel_decay=True, lower_bound=getattr(layer, _LAYERS[type(layer).__name__][1])
        )  # fmt: skip
    form: LayerForm = layer._lathe_form
    return form


def _norm_of(layer: Any) -> GatedNorm:
    return GatedNorm(layer.o_norm.weight, layer.o_norm.eps, gate_mode_of(layer.o_norm.activation))


@torch.no_grad()
def _run(layer: Any, rows: Rows) -> None:
    step_of(layer, _form_of(layer), _norm_of(layer)).run(rows)


def _vet(layer: Any, own: Any, new_fields: NewFields) -> None:
    form = _form_of(layer)
    if len(layer.get_state_dtype()) != 2:
        raise Unfit("it has more pools than windows and states")
    if getattr(layer, "use_recoverssm", False):
        raise Unfit("it verifies drafts with RecoverSSM")

    def ours(twin: Any, x: Tensor, b: Tensor, a: Tensor, out: Tensor) -> None:
        _run(twin, Rows(x, a, b, out, gate_from(x, form.value_heads, form.value_dim)))

    def theirs(twin: Any, x: Tensor, b: Tensor, a: Tensor, out: Tensor) -> None:
        z = gate_from(x, form.value_heads, form.value_dim)
        own._forward(twin, x, g1=a[None], g2=z, beta=b[None], core_attn_out=out[None])

    load_kernels([form.fused_entry(_norm_of(layer))], layer.A_log.device)
    new_fields.accept(compare(layer, form, ours, theirs))


def install(plugin: Plugin) -> None:
    new_fields = NewFields(GDNAttentionMetadata, KNOWN_FIELDS)

    def serves(layer: Any, own: Any) -> bool:
        """The first call is the one by which vLLM measures its memory."""
        try:
            key = (own, _form_of(layer), layer.num_spec, _norm_of(layer).weight.dtype)
        except (AttributeError, TypeError) as error:
            plugin.decline(_WHAT, error)
            return False
        is_admitted = plugin.admits(_WHAT, key, lambda: _vet(layer, own, new_fields))
        metadata = metadata_of(layer)
        return (
            is_admitted and metadata is not None and new_fields.are_unset(plugin, _WHAT, metadata)
        )

    @cache
    def subclass_of(own: Any) -> Any:
        names = _LAYERS[own.__name__][0].split()
        require_signature(own._forward, " ".join(["self", *names]))

        def core(self: Any, *values: Tensor, **keywords: Tensor) -> None:
            if torch.compiler.is_compiling() or not serves(self, own):
                own._forward(self, *values, **keywords)
                return
            given = dict(zip(names, values, strict=False)) | keywords
            a, b, out = (given[name][0] for name in ("g1", "beta", "core_attn_out"))
            _run(self, Rows(given[names[0]], a, b, out, given["g2"]))

        def checkpoint_alignment(self: Any) -> int | None:
            alignment: int | None = own.get_cache_checkpoint_alignment(self)
            return alignment and math.lcm(alignment, _CHECKPOINT_ALIGNMENT)

        members = {
            "_forward": eager_break_during_capture(core),
            "_norm_in_forward": True,  # GLM's layer then leaves its norm to the core
            "get_cache_checkpoint_alignment": checkpoint_alignment,
        }
        return type(own.__name__, (own,), {"__module__": __name__, **members})

    own_init = GatedDeltaNetAttention.__init__
    require_signature(own_init, "self config vllm_config prefix")

    # vLLM's registry of layers would need these classes now, and so their models' imports.
    @wraps(own_init)
    def construct(self: Any, config: Any, vllm_config: Any, prefix: str = "") -> None:
        own_init(self, config, vllm_config, prefix)
        if type(self).__name__ in _LAYERS and type(self).__module__ != __name__:
            try:
                self.__class__, self.vllm_config = subclass_of(self.__class__), vllm_config
            except (Unfit, AttributeError) as error:
                plugin.decline(_WHAT, error)

    GatedDeltaNetAttention.__init__ = construct
