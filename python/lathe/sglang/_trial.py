"""Compares lathe's layer with SGLang's on small batches, which SGLang's own builder describes."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import mamba_cache_chunk_size
from torch import Tensor

from lathe._engines.layer import LayerForm
from lathe._engines.trial import Draws, require_same

Forward = Callable[..., Any]

_SLOTS = 5
_MODES = {
    "decode": ForwardMode.DECODE,
    "packed_decode": ForwardMode.DECODE,
    "prefill": ForwardMode.EXTEND,
    "drafts": ForwardMode.TARGET_VERIFY,
}


class Request(NamedTuple):
    row: int  # in SGLang's table of requests
    tokens: int
    computed: int = 0  # tokens before these
    checkpoint_slot: int = 0  # 0 for none


def make_batch(kind: str, requests: Sequence[Request], device: torch.device) -> Any:
    def on_device(values: Sequence[Any], dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=device)

    rows, lengths, computed, checkpoint_slots = (
        list(column) for column in zip(*requests, strict=True)
    )
    totals = [request.computed + request.tokens for request in requests]
    tokens = on_device([0] * sum(lengths), torch.int64)
    batch = ForwardBatch(
        forward_mode=_MODES[kind],
        batch_size=len(requests),
        input_ids=tokens,
        req_pool_indices=on_device(rows, torch.int64),
        seq_lens=on_device(totals),
        seq_lens_cpu=torch.tensor(totals, device="cpu"),
        out_cache_loc=tokens,
        seq_lens_sum=sum(totals),
    )
    if kind == "drafts":
        batch.spec_info = SimpleNamespace(draft_token_num=lengths[0])
    if kind == "prefill":
        batch.extend_seq_lens, batch.extend_seq_lens_cpu = on_device(lengths), lengths
        batch.extend_prefix_lens, batch.extend_prefix_lens_cpu = on_device(computed), computed
        batch.extend_start_loc = on_device([0, *accumulate(lengths)][:-1])
    if any(checkpoint_slots):
        batch.mamba_track_mask = on_device(checkpoint_slots, torch.bool)
        batch.mamba_track_indices = on_device(checkpoint_slots, torch.int64)
        batch.mamba_track_seqlens = on_device(totals, torch.int64)
    return batch


def _requests(kind: str, cache: Any) -> list[Request]:
    if kind == "prefill":
        return [Request(2, mamba_cache_chunk_size() + 3, 5, checkpoint_slot=4), Request(1, 2)]
    tokens = cache.intermediate_ssm.shape[1] if kind == "drafts" else 1
    return [Request(2, tokens, 9), Request(1, tokens, 9)]


def _small_cache(kind: str, cache: Any, draws: Draws) -> Any:
    pools = {
        "conv": [draws.slots_like(cache.conv[0], _SLOTS)],
        "temporal": draws.slots_like(cache.temporal, _SLOTS, 0.1),
    }
    if kind == "drafts":
        pools["intermediate_conv_window"] = [draws.slots_like(cache.intermediate_conv_window[0], 3)]
        pools["intermediate_ssm"] = draws.slots_like(cache.intermediate_ssm, 3)
    return dataclasses.replace(cache, **pools)


def _twin(backend: Any, cache: Any) -> Any:
    """It has these pools in place of the real ones, and each request's slot is its row."""
    twin = copy.copy(backend)
    twin.req_to_token_pool = SimpleNamespace(get_mamba_indices=lambda rows: rows.int(), size=_SLOTS)
    twin._translate_mamba_indices = lambda slots: slots
    twin.state_layer_cache = lambda _: cache
    twin.verify_intermediate_state_indices = torch.arange(
        _SLOTS, dtype=torch.int32, device=cache.temporal.device
    )
    return twin


def compare(
    kind: str, backend: Any, layer: Any, form: LayerForm, ours: Forward, theirs: Forward
) -> Any:
    """Returns the metadata of the batch, on which they agree."""
    real = backend.state_layer_cache(layer.layer_id)
    device = real.temporal.device

    def results(forward: Forward) -> tuple[dict[str, Tensor], Any]:
        draws = Draws(device)
        cache, batch = (
            _small_cache(kind, real, draws),
            make_batch(kind, _requests(kind, real), device),
        )
        twin, tokens = _twin(backend, cache), len(batch.input_ids)
        twin.init_forward_metadata(batch)
        described = copy.copy(twin.forward_metadata)
        x = draws.normal((tokens, form.channels), form.dtype)
        a, b = draws.normal((2, tokens, form.value_heads), form.dtype)
        found = {"state": cache.temporal}
        if kind == "packed_decode":
            gate = draws.normal((tokens, form.value_heads * form.value_dim), form.dtype)
            packed = (torch.cat([x, gate], 1), torch.cat([b, a], 1))
            out, found["gate"] = forward(twin, layer, batch, packed, packed[1], packed[1])
        else:
            out = forward(twin, layer, batch, x, a, b)
        found["output"] = out[0]
        if kind != "drafts":
            return found | {"window": cache.conv[0]}, described
        # SGLang also shifts the live window, which it then replaces with that of a draft.
        found["drafts' states"] = cache.intermediate_ssm.flatten(0, 1)
        found["drafts' windows"] = cache.intermediate_conv_window[0].flatten(0, 1)
        return found, described

    (got, metadata), (expected, _) = results(ours), results(theirs)
    require_same(kind, got, expected)
    return metadata
