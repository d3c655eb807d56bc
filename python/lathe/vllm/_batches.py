"""Runs one of vLLM's batches through a delta-rule layer, in its own pools."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

import lathe
from lathe._engines.layer import GatedNorm, Layer, LayerForm
from lathe.vllm._replay import Rings

KNOWN_FIELDS = """
    num_prefills num_prefill_tokens num_decodes num_decode_tokens num_spec_decodes
    num_spec_decode_tokens num_actual_tokens checkpoint flashinfer_checkpoint_plan
    aiter_checkpoint_chunk_indices has_initial_state convolve_decodes_separately
    spec_query_start_loc non_spec_query_start_loc spec_state_indices_tensor
    non_spec_state_indices_tensor spec_sequence_masks spec_sequence_masks_cpu spec_token_indx
    non_spec_token_indx num_accepted_tokens uniform_spec_sequence_length chunk_indices chunk_offsets
    prefill_query_start_loc prefill_state_indices prefill_has_initial_state aiter_prefill_metadata
    nums_dict batch_ptr non_spec_query_lens_cpu token_chunk_offset_ptr
    write_pos_d is_flush_d replayssm_seq_lens_d replayssm_align_block_size
"""


class Rows(NamedTuple):
    x: Tensor  # the convolution's input
    a: Tensor
    b: Tensor
    out: Tensor
    z: Any = None  # the gate of the norm, if that is to run too

    def at(self, tokens: Any) -> "Rows":
        return Rows._make(None if rows is None else rows[tokens] for rows in self)

    def between(self, start: int, end: int) -> "Rows":
        return self if start == 0 and end >= self.x.shape[0] else self.at(slice(start, end))


def _prompt_batch(m: Any) -> dict[str, Tensor]:
    """Of the requests with no drafts."""
    if m.num_prefills == 0:
        return {"indices": m.non_spec_state_indices_tensor}
    slots = m.non_spec_state_indices_tensor[: m.non_spec_query_start_loc.shape[0] - 1]
    batch = {"indices": slots, "has_initial_state": m.has_initial_state}
    if m.checkpoint is not None:
        batch["checkpoint_offsets"] = m.checkpoint.checkpoint_offsets
        batch["checkpoint_indices"] = m.checkpoint.state_indices
    return batch


def _mixed_batch(m: Any) -> dict[str, Tensor]:
    """vLLM lists the requests with drafts apart. This has all in the order of their rows."""
    prompts, slots = _prompt_batch(m), m.spec_state_indices_tensor
    others, total = m.non_spec_token_indx, len(m.spec_token_indx) + len(m.non_spec_token_indx)
    if m.num_prefills > 0:  # padding has no tokens, and so begins at the end
        others = pad(others, (0, 1), value=total)[m.non_spec_query_start_loc[:-1]]
    starts, order = torch.cat([m.spec_token_indx[m.spec_query_start_loc[:-1]], others]).sort()

    def merged(drafts: Tensor, prompts: Tensor) -> Tensor:
        return torch.cat([drafts, prompts])[order]

    first_slots = prompts.pop("indices")
    batch = {
        name: merged(values.new_full([len(slots)], name == "has_initial_state"), values)
        for name, values in prompts.items()
    }
    return batch | {
        "is_prompt": order >= len(slots),
        "cu_seqlens": pad(starts, (0, 1), value=total),
        "indices": merged(slots, first_slots[:, None].expand(-1, slots.shape[1])),
        "accepted": merged(m.num_accepted_tokens, torch.ones_like(first_slots)),
    }


class Step(NamedTuple):
    layer: Layer
    metadata: Any
    windows: Tensor  # [slots, channels, columns], with a column more for each draft
    states: Tensor
    rings: Rings | None
    norm: GatedNorm | None  # with it, any batch takes one call

    def run(self, rows: Rows) -> None:
        m = self.metadata
        if m.num_spec_decodes == 0:
            if m.num_prefills > 0:
                self._prompts(rows.between(0, m.num_actual_tokens))
            elif m.num_decodes > 0:
                slots = m.non_spec_state_indices_tensor[: m.num_actual_tokens]
                self._decode(rows.between(0, len(slots)), slots)
        elif m.num_prefills + m.num_decodes == 0:
            self._drafts(rows.between(0, m.num_actual_tokens))
        elif self.norm:
            if not hasattr(m, "_lathe_batch"):  # layers share a step's metadata
                m._lathe_batch = _mixed_batch(m)
            rows = rows.between(0, m.num_actual_tokens)
            self._whole(self.norm, rows, self.windows, **m._lathe_batch)
        elif m.spec_sequence_masks_cpu[: m.num_spec_decodes].all():
            self._drafts(rows.between(0, m.num_spec_decode_tokens))
            self._prompts(rows.between(m.num_spec_decode_tokens, m.num_actual_tokens))
        else:
            # A request as short as a draft has come between two with drafts.
            for part, tokens in (
                (self._drafts, m.spec_token_indx),
                (self._prompts, m.non_spec_token_indx),
            ):
                part(gathered := rows.at(tokens))
                rows.out[tokens] = gathered.out

    def _short_windows(self) -> Tensor:
        return self.windows[:, :, : self.layer.form.width - 1]

    def _whole(self, norm: GatedNorm, rows: Rows, windows: Tensor, **batch: Tensor) -> None:
        x, a, b, out, z = rows
        self.layer.whole(norm, x, z, a, b, windows=windows, pool=self.states, out=out, **batch)

    def _rule(self, rule: Any, rows: Rows, **batch: Any) -> None:
        self.layer.apply(rule, rows.x, rows.a, rows.b, self.states, out=rows.out, **batch)

    def _convolved(self, rows: Rows, windows: Tensor, **batch: Tensor) -> Rows:
        return rows._replace(x=self.layer.convolve(rows.x, windows, **batch))

    def _decode(self, rows: Rows, slots: Tensor) -> None:
        if self.norm:
            return self._whole(self.norm, rows, self._short_windows(), indices=slots)
        self._decode_rule(self._convolved(rows, self._short_windows(), indices=slots), slots)

    def _decode_rule(self, rows: Rows, slots: Tensor) -> None:
        replay = self.rings.for_decode(self.metadata, slots) if self.rings else {}
        self._rule(lathe.gated_delta_decode, rows, indices=slots, **replay)

    def _drafts(self, rows: Rows) -> None:
        m, count = self.metadata, self.metadata.num_spec_decodes
        slots, starts = m.spec_state_indices_tensor[:count], m.spec_query_start_loc[: count + 1]
        batch = {"cu_seqlens": starts, "accepted": m.num_accepted_tokens[:count]}
        if self.norm:
            return self._whole(self.norm, rows, self.windows, indices=slots, **batch)
        rows = self._convolved(rows, self.windows, indices=slots[:, 0], **batch)
        if self.rings:
            slots, batch = slots[:, 0], {"cu_seqlens": starts, **self.rings.for_drafts()}
        self._rule(lathe.gated_delta_decode, rows, indices=slots, **batch)

    def _prompts(self, rows: Rows) -> None:
        """Any requests that decode come first."""
        m, windows = self.metadata, self._short_windows()
        starts, batch = m.non_spec_query_start_loc, _prompt_batch(m)
        if self.norm:
            return self._whole(self.norm, rows, windows, cu_seqlens=starts, **batch)
        rows, decodes = self._convolved(rows, windows, cu_seqlens=starts, **batch), m.num_decodes
        if decodes > 0:
            self._decode_rule(rows.between(0, decodes), batch["indices"][:decodes])
            rows = rows.between(decodes, rows.x.shape[0])
            batch = {name: values[decodes:] for name, values in batch.items()}
        self._rule(lathe.gated_delta_prefill, rows, cu_seqlens=m.prefill_query_start_loc, **batch)
        if self.rings:
            self.rings.empty(m.prefill_state_indices)


def metadata_of(layer: Any) -> Any:
    """None in the run by which vLLM measures its memory."""
    by_layer = get_forward_context().attn_metadata
    return by_layer.get(layer.prefix) if isinstance(by_layer, dict) else None


def step_of(layer: Any, form: LayerForm, norm: GatedNorm | None = None) -> Step:
    windows, states, *records = layer.kv_cache
    weights = (layer.conv1d.weight, layer.conv1d.bias, layer.A_log, layer.dt_bias)
    ours = Layer(form, *weights, first_valid_slot=NULL_BLOCK_ID + 1)
    windows = windows if is_conv_state_dim_first() else windows.mT
    return Step(ours, metadata_of(layer), windows, states, Rings(layer) if records else None, norm)
