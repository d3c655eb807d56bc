"""Runs one of vLLM's batches through a delta-rule layer, in its own pools."""

from typing import Any

from torch import Tensor

import lathe
from lathe._engines.layer import GatedNorm, Layer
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


class Step:
    """The methods take rows of the convolution's input, of the two gates and of the output."""

    def __init__(
        self, layer: Layer, metadata: Any, windows: Tensor, states: Tensor, rings: Rings | None
    ) -> None:
        """`windows` is [slots, channels, columns], with a column more for each draft."""
        self._layer, self._metadata, self._windows, self._states = layer, metadata, windows, states
        self._rings = rings

    def run(self, *rows: Tensor) -> None:
        m = self._metadata
        if m.spec_sequence_masks is None:
            if m.num_prefills > 0:
                self._prompts(*_between(rows, 0, m.num_actual_tokens))
            elif m.num_decodes > 0:
                self._decode(*_between(rows, 0, len(self._decode_slots())))
        elif m.num_prefills == 0:
            self._drafts(*_between(rows, 0, m.num_actual_tokens))
        elif m.spec_sequence_masks_cpu[: m.num_spec_decodes].all():
            self._drafts(*_between(rows, 0, m.num_spec_decode_tokens))
            self._prompts(*_between(rows, m.num_spec_decode_tokens, m.num_actual_tokens))
        else:
            # A request as short as a draft has come between two with drafts.
            x, a, b, out = rows
            for part, tokens in (
                (self._drafts, m.spec_token_indx),
                (self._prompts, m.non_spec_token_indx),
            ):
                results = out.new_empty(len(tokens), *out.shape[1:])
                part(x[tokens], a[tokens], b[tokens], results)
                out[tokens] = results

    def run_whole(self, norm: GatedNorm, *rows: Tensor) -> None:
        """For a batch with no prompt. The rows are x, the output's gate, a, b and the output."""
        m = self._metadata
        if m.spec_sequence_masks is None:
            batch = {"indices": self._decode_slots(), "windows": self._short_windows()}
            count = len(batch["indices"])
        else:
            batch, count = self._draft_batch() | {"windows": self._windows}, m.num_actual_tokens
        *inputs, out = _between(rows, 0, count)
        self._layer.decode_whole(norm, *inputs, pool=self._states, out=out, **batch)

    def _decode_slots(self) -> Tensor:
        slots: Tensor = self._metadata.non_spec_state_indices_tensor
        return slots[: self._metadata.num_actual_tokens]

    def _draft_batch(self) -> dict[str, Tensor]:
        m, count = self._metadata, self._metadata.num_spec_decodes
        return {
            "indices": m.spec_state_indices_tensor[:count],
            "cu_seqlens": m.spec_query_start_loc[: count + 1],
            "accepted": m.num_accepted_tokens[:count],
        }

    def _short_windows(self) -> Tensor:
        return self._windows[:, :, : self._layer.form.width - 1]

    def _decode(self, x: Tensor, a: Tensor, b: Tensor, out: Tensor) -> None:
        slots = self._decode_slots()
        x = self._layer.convolve(x, self._short_windows(), indices=slots)
        self._decode_rule(slots, x, a, b, out)

    def _decode_rule(self, slots: Tensor, x: Tensor, a: Tensor, b: Tensor, out: Tensor) -> None:
        replay = self._rings.for_decode(self._metadata, slots) if self._rings else {}
        self._layer.apply(
            lathe.gated_delta_decode, x, a, b, self._states, indices=slots, out=out, **replay
        )

    def _drafts(self, x: Tensor, a: Tensor, b: Tensor, out: Tensor) -> None:
        batch = self._draft_batch()
        slots = batch.pop("indices")
        x = self._layer.convolve(x, self._windows, indices=slots[:, 0], **batch)
        if self._rings:
            slots, batch = (
                slots[:, 0],
                {"cu_seqlens": batch["cu_seqlens"], **self._rings.for_drafts()},
            )
        self._layer.apply(
            lathe.gated_delta_decode, x, a, b, self._states, indices=slots, out=out, **batch
        )

    def _prompts(self, x: Tensor, a: Tensor, b: Tensor, out: Tensor) -> None:
        """Any requests that decode come first, and share the convolution's launch."""
        m, layer = self._metadata, self._layer
        requests, decodes = m.non_spec_query_start_loc.shape[0] - 1, m.num_decodes
        slots = m.non_spec_state_indices_tensor[:requests]
        batch = {"indices": slots, "has_initial_state": m.has_initial_state}
        if m.checkpoint is not None:
            batch["checkpoint_offsets"] = m.checkpoint.checkpoint_offsets
            batch["checkpoint_indices"] = m.checkpoint.state_indices
        x = layer.convolve(x, self._short_windows(), cu_seqlens=m.non_spec_query_start_loc, **batch)
        if decodes > 0:
            self._decode_rule(slots[:decodes], *_between((x, a, b, out), 0, decodes))
            x, a, b, out = _between((x, a, b, out), decodes, x.shape[0])
            batch = {name: values[decodes:] for name, values in batch.items()}
        starts = m.prefill_query_start_loc
        layer.apply(
            lathe.gated_delta_prefill, x, a, b, self._states, cu_seqlens=starts, out=out, **batch
        )
        if self._rings:
            self._rings.empty(m.prefill_state_indices)


def _between(tensors: tuple[Tensor, ...], start: int, end: int) -> tuple[Tensor, ...]:
    if start == 0 and end >= tensors[0].shape[0]:
        return tensors
    return tuple(tensor[start:end] for tensor in tensors)
