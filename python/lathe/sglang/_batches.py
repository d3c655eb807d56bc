"""Runs one of SGLang's batches through a delta-rule layer, in its own pools."""

from typing import Any

import torch
from sglang.srt.layers.attention.linear.utils import select_verify_intermediate_state_indices
from torch import Tensor

import lathe
from lathe._engines.layer import MOST_FUSED_DRAFTS, GatedNorm, Layer
from lathe.sglang import _replay

KNOWN_FIELDS = """
    query_start_loc query_start_loc_i64 mamba_cache_indices conv_block_table logical_num_tokens
    mamba_cache_indices_gdn mamba_track_indices request_rows request_units verify_scratch_rows
    retrieve_next_token retrieve_next_sibling retrieve_parent_token track_conv_indices
    track_ssm_h_src track_ssm_h_dst track_ssm_final_src track_ssm_final_dst track_chunk_idx
    track_ssm_h_batch_src state_checkpoint_cu_starts num_state_checkpoints
    state_checkpoint_every_n_tokens state_checkpoint_indices is_target_verify draft_token_num
    has_mamba_track_mask mamba_track_mask_indices conv_states_mask_indices prefill_state_staging
    arena_verify_indices replayssm_write_pos replayssm_force_flush
"""


class Step:
    """The methods take SGLang's arguments, and give what its own functions give."""

    def __init__(self, ours: Layer, backend: Any, layer_id: int, cache: Any, batch: Any) -> None:
        self._ours, self._backend, self._layer_id = ours, backend, layer_id
        self._cache, self._batch, self._metadata = cache, batch, backend.forward_metadata
        self._windows = self._by_channel(cache.conv[0])

    def _by_channel(self, windows: Tensor) -> Tensor:
        """The backend for a decay in each channel has the channels last."""
        return windows.mT if self._ours.form.channel_decay else windows

    def packed_decode(self, projections: tuple[Tensor, Tensor], *_: Tensor, **__: Any) -> Any:
        """Qwen3.5 gives its two projections whole, and wants the output's gate back."""
        x, z, a, b = self._parts(*projections)
        return self.decode(x, a, b), z

    def with_norm(self, kind: str, norm: GatedNorm, rows: Tensor, gates: Tensor) -> Any:
        """From Qwen3.5's two projections to the input of its third."""
        x, z, a, b = self._parts(rows, gates)
        cache, slots = self._cache, self._metadata.mamba_cache_indices
        if not self._ours.form.fuses or (kind == "drafts" and len(slots) > MOST_FUSED_DRAFTS):
            out = getattr(self, kind)(x, a, b)[0]
            return lathe.rms_norm(out, norm.weight, norm.eps, gate=z, gate_mode=norm.gate_mode)
        pools = {"windows": self._windows, "pool": cache.temporal}
        if kind == "prefill":
            continues, batch = self._describe_prompts()
            return self._ours.whole(norm, x, z, a, b, **pools, **batch, has_initial_state=continues)
        if kind == "drafts":
            batch, scratch_rows, windows = self._describe_drafts()
            return self._ours.whole(
                norm, x, z, a, b, **pools, **batch, write_indices=scratch_rows,
                draft_windows=windows, draft_pool=cache.intermediate_ssm,
            )  # fmt: skip
        out = self._ours.whole(norm, x, z, a, b, **pools, indices=slots)
        self._backend._track_mamba_state_decode(self._batch, *pools.values(), slots, self._layer_id)
        return out

    def _parts(self, rows: Tensor, gates: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """x, z, a and b."""
        form = self._ours.form
        heads, channels = form.value_heads, form.channels
        z = rows[:, channels:].view(-1, heads, form.value_dim)
        return rows[:, :channels], z, gates[:, heads : 2 * heads], gates[:, :heads]

    def decode(self, x: Tensor, a: Tensor, b: Tensor, **_: Any) -> Tensor:
        windows, states = self._cache.conv[0], self._cache.temporal
        slots = self._metadata.mamba_cache_indices
        x = self._ours.convolve(x, self._windows, indices=slots)
        replay = _replay.for_decode(self._cache, self._metadata)
        out = self._ours.apply(lathe.gated_delta_decode, x, a, b, states, indices=slots, **replay)
        self._backend._track_mamba_state_decode(self._batch, windows, states, slots, self._layer_id)
        return out[None]

    def prefill(
        self, x: Tensor, a: Tensor, b: Tensor, linear_attn_output: Tensor | None = None, **_: Any
    ) -> Tensor:
        metadata, cache = self._metadata, self._cache
        continues, batch = self._describe_prompts()
        x = self._ours.convolve(x, self._windows, has_initial_state=continues, **batch)
        out = None if linear_attn_output is None else linear_attn_output[0]
        out = self._ours.apply(lathe.gated_delta_prefill, x, a, b, cache.temporal, out=out, **batch)
        if metadata.logical_num_tokens < x.shape[0]:
            out[metadata.logical_num_tokens :] = 0
        return out[None]

    def _describe_prompts(self) -> tuple[Tensor, dict[str, Tensor]]:
        """Once for all layers."""
        metadata, given = self._metadata, self._batch
        if not hasattr(metadata, "lathe_prompts"):
            batch = {
                "cu_seqlens": metadata.query_start_loc,
                "indices": metadata.mamba_cache_indices,
            }
            if metadata.has_mamba_track_mask:
                offsets = given.mamba_track_aligned_lens()
                batch["checkpoint_offsets"] = torch.where(given.mamba_track_mask, offsets, 0)
                batch["checkpoint_indices"] = metadata.mamba_track_indices
            metadata.lathe_prompts = given.extend_prefix_lens > 0, batch
        prompts: tuple[Tensor, dict[str, Tensor]] = metadata.lathe_prompts
        return prompts

    def _describe_drafts(self) -> tuple[dict[str, Any], Tensor, Tensor]:
        """Their keywords, their rows of the scratch pools, and the pool of their windows."""
        backend, metadata, cache = self._backend, self._metadata, self._cache
        count = metadata.query_start_loc.shape[0] - 1
        slots = metadata.mamba_cache_indices[:count]
        rows = select_verify_intermediate_state_indices(
            backend.verify_intermediate_state_indices,
            self._batch.req_pool_indices,
            lambda: slots >= 0,
            backend.req_to_token_pool.size,
            metadata.verify_scratch_rows,
        )
        batch = {"cu_seqlens": metadata.query_start_loc, "indices": slots}
        return (
            batch,
            rows[:count],
            _without_repeats(self._by_channel(cache.intermediate_conv_window[0])),
        )

    def drafts(self, x: Tensor, a: Tensor, b: Tensor, **_: Any) -> Tensor:
        backend, metadata, cache = self._backend, self._metadata, self._cache
        batch, rows, windows = self._describe_drafts()
        x = self._ours.convolve(x, self._windows, draft_pool=windows, write_indices=rows, **batch)
        if cache.intermediate_ssm is None:
            batch |= _replay.for_drafts(cache, backend.state_pool, metadata.request_units, rows)
        else:
            batch |= {"draft_pool": cache.intermediate_ssm, "write_indices": rows}
        return self._ours.apply(lathe.gated_delta_decode, x, a, b, cache.temporal, **batch)[None]


def _without_repeats(windows: Tensor) -> Tensor:
    """[rows, drafts, channels, width - 1] may be a view of one long window for each row."""
    (rows, drafts, channels, kept), strides = windows.shape, windows.stride()
    if strides[1] != strides[3]:
        return windows
    return windows.as_strided((rows, channels, drafts + kept - 1), (strides[0], *strides[2:]))
