"""Qwen3.5's delta-rule layer in SGLang, with its norm.

The backend's hooks never see the norm, and the model copies the rows on their way to them.
"""

import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor

from lathe._engines.layer import ONE_CALL, LayerForm, norm_of
from lathe._engines.plugin import Plugin, require_signature
from lathe._engines.trial import gate_from, load_kernels
from lathe.sglang._backend import BackendHooks, step_of
from lathe.sglang._batches import Step
from lathe.sglang._trial import compare

_MODULE = "sglang.srt.models.qwen3_5"


class _Changed:
    """An object with some other attributes."""

    def __init__(self, original: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _kind_of(batch: Any) -> str | None:
    if batch.logical_forward_mode is not batch.forward_mode:
        return None
    if batch.forward_mode.is_target_verify():
        return "drafts"
    if batch.forward_mode.is_decode():
        return "decode"
    # A graph of prefill is broken around the backend's call, which must stay outside it.
    is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]
    return (
        "prefill"
        if batch.forward_mode.is_extend_without_speculative() and not is_captured
        else None
    )


@dataclass
class QwenLayers:
    plugin: Plugin
    hooks: BackendHooks
    own_forward: Any = None

    def replace_forward(self) -> None:
        """Only once SGLang has imported that model."""
        if _MODULE not in sys.modules or self.own_forward is not None:
            return
        try:
            layer_class = sys.modules[_MODULE].Qwen3_5GatedDeltaNet
            require_signature(layer_class.forward, "self hidden_states forward_batch")
        except Exception as error:  # another release may differ in any way
            self.plugin.decline(ONE_CALL, error)
            return

        def forward(module: Any, hidden_states: Any, forward_batch: Any) -> Any:
            kind = step = None
            if not torch.compiler.is_compiling() and not is_batch_invariant_mode_enabled():
                try:
                    kind = _kind_of(forward_batch)
                    step = self._step_for(kind, module, hidden_states, forward_batch)
                except AttributeError as error:
                    self.plugin.decline(ONE_CALL, error)
            if kind is None or step is None:
                return self.own_forward(module, hidden_states, forward_batch)
            return self._run(kind, step, module, hidden_states)

        self.own_forward, layer_class.forward = layer_class.forward, forward

    @staticmethod
    @torch.no_grad()
    def _run(kind: str, step: Step, module: Any, hidden: Tensor) -> Any:
        projections = module._forward_input_proj(hidden)
        return module.out_proj(step.with_norm(kind, norm_of(module), *projections).flatten(1))[0]

    def _step_for(self, kind: str | None, module: Any, hidden: Any, batch: Any) -> Step | None:
        """None where SGLang's code is to run."""
        backend = get_attn_backend().linear_attn_backend
        if kind is None or not isinstance(hidden, Tensor):
            return None
        form = self.hooks.served_form(kind, backend, module.attn, hidden.dtype)
        metadata = backend.forward_metadata
        # With data parallelism there may be more rows than tokens, which SGLang's code pads.
        if (
            form is None
            or (kind == "decode" and len(hidden) != len(metadata.mamba_cache_indices))
            or (kind == "prefill" and len(hidden) != metadata.logical_num_tokens)
        ):
            return None
        weight, _, gate_mode = norm_of(module)
        whole = (kind, type(module).__qualname__, form, weight.dtype, gate_mode)
        if not self.plugin.admits(ONE_CALL, whole, partial(self._vet, kind, form, backend, module)):
            return None
        return step_of(form, backend, module.attn, batch)

    def _vet(self, kind: str, form: LayerForm, backend: Any, module: Any) -> None:
        def without_projections(twin: Any, x: Tensor, a: Tensor, b: Tensor) -> _Changed:
            gate = gate_from(x, form.value_heads, form.value_dim).flatten(1)
            return _Changed(
                module,
                _forward_input_proj=lambda _: (torch.cat([x, gate], 1), torch.cat([b, a], 1)),
                attn=partial(self.hooks.own[kind], twin, module.attn),
                out_proj=lambda rows: (rows[None], None),
            )

        def ours(twin: Any, layer: Any, batch: Any, *rows: Tensor) -> Any:
            step = step_of(form, twin, layer, batch)
            return self._run(kind, step, without_projections(twin, *rows), rows[0])

        def theirs(twin: Any, _layer: Any, batch: Any, *rows: Tensor) -> Any:
            return self.own_forward(without_projections(twin, *rows), rows[0], batch)

        if form.fuses:
            load_kernels([form.fused_entry(norm_of(module))], module.norm.weight.device)
        compare(kind, backend, module.attn, form, ours, theirs)
