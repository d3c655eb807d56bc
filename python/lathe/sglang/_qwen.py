"""Qwen3.5's delta-rule layer in SGLang, with its norm, for batches with no prompt.

The backend's hooks never see the norm, and the model copies the rows on their way to them.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor

from lathe._engines.layer import ONE_LAUNCH, LayerForm, norm_of
from lathe._engines.plugin import Plugin, require_signature
from lathe._engines.trial import gate_from, load_kernels
from lathe.sglang._batches import Step
from lathe.sglang._trial import Forward, compare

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
    return "decode" if batch.forward_mode.is_decode() else None


@dataclass
class QwenLayers:
    plugin: Plugin
    own_cores: dict[str, Forward]  # the backend's function for each kind of batch
    served_form: Callable[[str, Any, Any, torch.dtype], LayerForm | None]
    step_of: Callable[[LayerForm, Any, Any, Any], Step]
    own_forward: Any = None

    def replace_forward(self) -> None:
        """Only once SGLang has imported that model."""
        if _MODULE not in sys.modules or self.own_forward is not None:
            return
        try:
            layer_class = sys.modules[_MODULE].Qwen3_5GatedDeltaNet
            require_signature(layer_class.forward, "self hidden_states forward_batch")
        except Exception as error:  # another release may differ in any way
            self.plugin.decline(ONE_LAUNCH, error)
            return

        def forward(module: Any, hidden_states: Any, forward_batch: Any) -> Any:
            step = None
            if not torch.compiler.is_compiling() and not is_batch_invariant_mode_enabled():
                try:
                    step = self._step_for(module, hidden_states, forward_batch)
                except AttributeError as error:
                    self.plugin.decline(ONE_LAUNCH, error)
            if step is None:
                return self.own_forward(module, hidden_states, forward_batch)
            return self._run(step, module, hidden_states, forward_batch)

        self.own_forward, layer_class.forward = layer_class.forward, forward

    @staticmethod
    @torch.no_grad()
    def _run(step: Step, module: Any, hidden: Tensor, batch: Any) -> Any:
        kind, projections = str(_kind_of(batch)), module._forward_input_proj(hidden)
        return module.out_proj(step.with_norm(kind, norm_of(module), *projections).flatten(1))[0]

    def _step_for(self, module: Any, hidden: Any, batch: Any) -> Step | None:
        """None where SGLang's code is to run."""
        kind, backend = _kind_of(batch), get_attn_backend().linear_attn_backend
        if kind is None or not isinstance(hidden, Tensor):
            return None
        form = self.served_form(kind, backend, module.attn, hidden.dtype)
        # With data parallelism there may be more rows than tokens, which SGLang's code pads.
        if form is None or (
            kind == "decode" and len(hidden) != len(backend.forward_metadata.mamba_cache_indices)
        ):
            return None
        weight, _, gate_mode = norm_of(module)
        whole = (kind, type(module).__qualname__, form, weight.dtype, gate_mode)
        if not self.plugin.admits(
            ONE_LAUNCH, whole, partial(self._vet, kind, form, backend, module)
        ):
            return None
        return self.step_of(form, backend, module.attn, batch)

    def _vet(self, kind: str, form: LayerForm, backend: Any, module: Any) -> None:
        def without_projections(twin: Any, x: Tensor, a: Tensor, b: Tensor) -> _Changed:
            gate = gate_from(x, form.value_heads, form.value_dim).flatten(1)
            return _Changed(
                module,
                _forward_input_proj=lambda _: (torch.cat([x, gate], 1), torch.cat([b, a], 1)),
                attn=partial(self.own_cores[kind], twin, module.attn),
                out_proj=lambda rows: (rows[None], None),
            )

        def ours(twin: Any, layer: Any, batch: Any, *rows: Tensor) -> Any:
            step = self.step_of(form, twin, layer, batch)
            return self._run(step, without_projections(twin, *rows), rows[0], batch)

        def theirs(twin: Any, _layer: Any, batch: Any, *rows: Tensor) -> Any:
            return self.own_forward(without_projections(twin, *rows), rows[0], batch)

        if form.fuses:
            load_kernels([form.fused_entry(norm_of(module))], module.norm.weight.device)
        compare(kind, backend, module.attn, form, ours, theirs)
