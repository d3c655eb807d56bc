"""Compares lathe's layer with vLLM's on small batches, which vLLM's own builder describes."""

import copy
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata

from lathe._engines.layer import LayerForm
from lathe._engines.trial import Draws, require_same
from lathe.vllm._replay import draw_rings

_POOLS = ("window", "state", "ring of u", "ring of k", "ring of g", "cursors")
Core = Callable[[Any, Tensor, Tensor, Tensor, Tensor], None]


class Request(NamedTuple):
    tokens: int
    computed: int = 0  # tokens before these
    accepted: int = 0  # of its last drafts; 0 if it has none now
    checkpoint: int = 0  # after so many of these tokens


def describe(
    builder: Any, requests: Sequence[Request], slots: Tensor, checkpoint_slots: Sequence[int]
) -> Any:
    """`slots` has a row for each request: its slot, and then those of its drafts."""
    device, lengths = slots.device, [request.tokens for request in requests]
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
    totals = torch.tensor(
        [r.computed + r.tokens for r in requests], dtype=torch.int32, device="cpu"
    )
    offsets = {row: r.checkpoint for row, r in enumerate(requests) if r.checkpoint > 0}
    common = CommonAttentionMetadata(
        query_start_loc=starts.to(device),
        query_start_loc_cpu=starts,
        seq_lens=totals.to(device),
        seq_lens_cpu_upper_bound=totals,
        num_reqs=len(requests),
        num_actual_tokens=sum(lengths),
        max_query_len=max(lengths),
        max_seq_len=int(totals.max()),
        block_table_tensor=slots,
        slot_mapping=slots.new_zeros(sum(lengths), dtype=torch.int64),
        is_prefilling=torch.tensor(
            [r.tokens > 0 and r.computed == 0 for r in requests], device="cpu"
        ),
        mamba_prefill_checkpoints={row: (n, checkpoint_slots[row]) for row, n in offsets.items()},
    )
    drafts = [r.tokens - 1 if r.accepted > 0 else -1 for r in requests]
    accepted = slots.new_tensor([max(request.accepted, 1) for request in requests])
    builder.mamba_aligned_state_indices = slots  # Kimi K3's builder is given them by the runner
    return builder.build(0, common, accepted, torch.tensor(drafts, device="cpu"))


def make_builder(layer: Any, device: torch.device) -> Any:
    """Its blocks are longer than any request, so that each row of slots is used as it is."""
    config = layer.vllm_config
    spec = layer.get_kv_cache_spec(config).copy_with_new_block_size(1 << 30)
    return layer.get_attn_backend().get_builder_cls()(spec, [layer.prefix], config, device)


def _cases(drafts: int) -> dict[str, list[Request]]:
    decode, prompts = Request(1, 9), [Request(67, 5, checkpoint=64), Request(2)]
    cases = {"decode": [decode, decode], "decode beside prompts": [decode, *prompts]}
    if drafts > 0:
        verifying = [Request(drafts + 1, 9, accepted=2), Request(drafts, 9, accepted=1)]
        cases |= {"drafts": verifying, "drafts beside a prompt": [verifying[0], prompts[1]]}
    return cases


def compare(layer: Any, form: LayerForm, ours: Core, theirs: Core) -> list[Any]:
    """Returns the metadata of the batches, on all of which they agree."""
    device, width = layer.A_log.device, layer.num_spec + 1
    compared = []

    def results(core: Core, metadata: Any, slot_count: int) -> dict[str, Tensor]:
        draws, twin, tokens = Draws(device), copy.copy(layer), metadata.num_actual_tokens
        kinds = zip(layer.get_state_shape(), layer.get_state_dtype(), (1, 0.1), strict=False)
        twin.kv_cache = [
            draws.normal((slot_count, *shape), dtype, size) for shape, dtype, size in kinds
        ]
        if form.record_dtype is not None:
            twin.kv_cache += draw_rings(layer, slot_count, draws)
            twin._plans_replayssm_decode = True
        x = draws.normal((tokens, form.channels), form.dtype)
        b, a = (
            draws.normal((tokens, *shape), form.dtype) for shape in (form.decays[:1], form.decays)
        )
        out = x.new_zeros(tokens, form.value_heads, form.value_dim)
        context = copy.copy(get_forward_context())
        context.attn_metadata = {layer.prefix: metadata}
        with override_forward_context(context):
            core(twin, x, b, a, out)
        # Slot 0 is vLLM's for padding, and may hold anything.
        pools = zip(_POOLS, twin.kv_cache, strict=False)
        return {"output": out} | {name: pool[1:] for name, pool in pools}

    for name, requests in _cases(layer.num_spec).items():
        spare = 1 + len(requests) * width
        slots = torch.arange(spare - 1, 0, -1, dtype=torch.int32, device=device).view(-1, width)
        metadata = describe(make_builder(layer, device), requests, slots, [spare] * len(requests))
        require_same(name, results(ours, metadata, spare + 1), results(theirs, metadata, spare + 1))
        compared.append(metadata)
    return compared
