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
from lathe.sglang._replay import LOW_PARTS, ONE_STEP, RING

Forward = Callable[..., Any]

_SLOTS = 5
# Of the numbers in the pools that only some settings have.
_DEVIATIONS = {"intermediate_ssm": 1.0, "replayssm_d": 0.1, "replayssm_k": 0.1, "replayssm_g": 0.02}
_DEVIATIONS |= dict.fromkeys(ONE_STEP, 1.0) | dict.fromkeys(LOW_PARTS, 1e-4)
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
    tokens = cache.intermediate_conv_window[0].shape[1] if kind == "drafts" else 1
    return [Request(2, tokens, 9), Request(1, tokens, 9)]


def _small_cache(kind: str, cache: Any, draws: Draws) -> Any:
    pools: dict[str, Any] = {
        "conv": [draws.slots_like(cache.conv[0], _SLOTS)],
        "temporal": draws.slots_like(cache.temporal, _SLOTS, 0.1),
    }
    if kind == "drafts":
        pools["intermediate_conv_window"] = [draws.slots_like(cache.intermediate_conv_window[0], 3)]
    for name, deviation in _DEVIATIONS.items():
        if (pool := getattr(cache, name, None)) is not None:
            is_scratch = name.startswith("intermediate")
            pools[name] = draws.slots_like(pool, 3 if is_scratch else _SLOTS, deviation)
    if kind == "prefill":
        pools["temporal"][1] = 0  # as SGLang clears the slot of a new request
    return dataclasses.replace(cache, **pools)


class _PoolWithOwnCursors:
    """In it, request 1 has a ring that is half full and wraps, and request 2 is due for a flush."""

    def __init__(self, pool: Any, device: torch.device) -> None:
        self._pool, length = pool, pool.linear_replayssm_cache_len
        for name, values in {
            "replayssm_write_pos": (length // 2, length - 1),
            "replayssm_spec_write_pos": (length // 2, 1),
            "replayssm_cache_base": (length - 2, 0),
            "replayssm_is_flush": (0, 0),
        }.items():
            if (real := getattr(pool, name)) is not None:
                cursors = torch.tensor([0, *values, 0, 0], dtype=real.dtype, device=device)
                setattr(self, name, cursors)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)


def _twin(backend: Any, cache: Any) -> Any:
    """It has these pools in place of the real ones, and each request's slot is its row."""
    twin = copy.copy(backend)
    twin.req_to_token_pool = SimpleNamespace(get_mamba_indices=lambda rows: rows.int(), size=_SLOTS)
    twin.state_pool = _PoolWithOwnCursors(backend.state_pool, cache.temporal.device)
    twin._request_ids = SimpleNamespace(ids=lambda rows: rows)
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
        a, b = (
            draws.normal((tokens, *shape), form.dtype) for shape in (form.decays, form.decays[:1])
        )
        if form.channel_decay:
            a, b = a[None] if kind == "prefill" else a.flatten(1), b[None]
        found = {"state": cache.temporal}
        if kind == "packed_decode":
            gate = draws.normal((tokens, form.value_heads * form.value_dim), form.dtype)
            packed = (torch.cat([x, gate], 1), torch.cat([b, a], 1))
            out, found["gate"] = forward(twin, layer, batch, packed, packed[1], packed[1])
        else:
            out = forward(twin, layer, batch, x, a, b)
        found["output"] = out[0]
        # The low parts are rounding errors, and so differ altogether.
        records = {name: getattr(cache, name, None) for name in (*RING, *ONE_STEP)}
        found |= {name: pool for name, pool in records.items() if pool is not None}
        if kind != "drafts":
            return found | {"window": cache.conv[0]}, described
        # SGLang also shifts the live window, which it then replaces with that of a draft.
        if cache.intermediate_ssm is not None:
            found["drafts' states"] = cache.intermediate_ssm.flatten(0, 1)
        found["drafts' windows"] = cache.intermediate_conv_window[0].flatten(0, 1)
        return found, described

    (got, metadata), (expected, _) = results(ours), results(theirs)
    require_same(kind, got, expected)
    return metadata
