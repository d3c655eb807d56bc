"""The delta-rule layer and the plug-in's start, with vLLM's own kernels as the oracle."""

import dataclasses
import functools
from unittest import mock

import pytest
import torch

pytest.importorskip("vllm")

from bench.engines import vllm_rig, without_plugin
from bench.engines.vllm_rig import QWEN3_5, Request, Rig, make_config, qwen
from tests.engines import interpreter
from tests.engines.checks import (
    HIDDEN,
    MODEL,
    ON_GPU,
    assert_as_the_engine,
    assert_bake_is_exact,
    assert_rows_close,
    captured,
    normal,
    with_wrong_gate,
    without_checkpoints,
)
from tests.engines.vllm_modules import built, config

# isort: split
from vllm.distributed import get_tp_group
from vllm.model_executor.layers import layernorm
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.model_executor.layers.mamba.ops import causal_conv1d
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata

from lathe._engines.plugin import NewFields
from lathe.vllm._batches import KNOWN_FIELDS

ENGINE = "vLLM"
CONV, DECODE, PREFILL, NORM = (
    "causal_conv1d", "gated_delta_decode", "gated_delta_prefill", "rms_norm",
)  # fmt: skip
Layer = vllm_rig.qwen_gdn_linear_attn.QwenGatedDeltaNetAttention
LAYER = "gated_delta_layer"
PADDING = Request(0)

drafting = make_config(MODEL, drafts=2)
if not ON_GPU:
    causal_conv1d._causal_conv1d_fwd_kernel = interpreter.OnACopy(
        causal_conv1d._causal_conv1d_fwd_kernel
    )


def started(config, **options):
    rig = Rig(config, 16, **options)
    rig.forward(None, normal(4, HIDDEN))
    return rig


def check_batch(rig, requests, ops):
    """Slots are dealt out backwards, and checkpoints go to the last ones."""
    width = rig.layer.num_spec + 1
    slots = [
        [12 - row * width - column if request.tokens else 0 for column in range(width)]
        for row, request in enumerate(requests)
    ]
    metadata = rig.describe(requests, slots, [15, 14, 13, 0])
    tokens = sum(request.tokens for request in requests)
    hidden = normal(tokens + 3, HIDDEN)
    pools = [pool[1:] for pool in rig.layer.kv_cache]
    assert_as_the_engine(lambda: rig.forward(metadata, hidden)[:tokens], pools, ops)
    return metadata


def with_norm(ops):
    """vLLM hands its core the norm only in bf16, which the interpreter lacks."""
    return [LAYER] if ON_GPU else [*ops, NORM]


@torch.no_grad()
def core_and_norm(rig, metadata, hidden):
    layer = rig.layer
    out = hidden.new_zeros(len(hidden), layer.num_v_heads, layer.head_v_dim)
    with rig.running(metadata):
        projections = (layer.in_proj_qkvz(hidden)[0], layer.in_proj_ba(hidden)[0])
        layer._forward_core_fused_norm_packed(*projections, out)
    return out


BATCHES = {
    "decode": ([Request(1, 7), Request(1, 90)], [CONV, DECODE]),
    "prompts": ([Request(70), Request(1), Request(3, 40)], [CONV, PREFILL]),
    "checkpoints": (
        [Request(1, 7), Request(131, 5, checkpoint=64), Request(65, checkpoint=64)],
        [CONV, DECODE, PREFILL],
    ),
    "padded prompts": ([Request(1, 7), Request(9), PADDING], [CONV, DECODE, PREFILL]),
}
DRAFT_BATCHES = {
    "ragged": ([Request(3, 9, 2), Request(2, 9, 3), Request(1, 9, 1)], [CONV, DECODE]),
    "padded": ([Request(3, 9, 3), PADDING], [CONV, DECODE]),
    "none drafted": ([Request(1, 9), Request(1, 9)], [CONV, DECODE]),
    "before prompts": (
        [Request(3, 9, 2), Request(1, 9), Request(70, checkpoint=64)],
        [CONV, DECODE, CONV, PREFILL],
    ),
    "around a prompt": (
        [Request(3, 9, 2), Request(2), Request(3, 9, 3)],
        [CONV, DECODE, CONV, PREFILL],
    ),
}


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_gives_what_vllm_gives(plugin, name):
    requests, ops = BATCHES[name]
    metadata = check_batch(started(config, **QWEN3_5), requests, with_norm(ops))
    assert (metadata.checkpoint is not None) == (name == "checkpoints")
    assert not plugin.said


@pytest.mark.parametrize("name", DRAFT_BATCHES)
def test_drafts_give_what_vllm_gives(plugin, name):
    requests, ops = DRAFT_BATCHES[name]
    check_batch(started(drafting, **QWEN3_5), requests, with_norm(ops))
    assert not plugin.said


def test_one_of_two_ranks_of_qwen3_next_with_its_windows_the_other_way(plugin, monkeypatch):
    monkeypatch.setattr(get_tp_group(), "world_size", 2)
    monkeypatch.setattr(mamba_utils, "get_conv_state_layout", lambda: "DS")
    heads = {name: 2 * count for name, count in MODEL.items() if name.startswith("linear_num")}
    rig = started(make_config(MODEL | heads), gqa_interleaved_layout=True, reduce_results=False)
    assert rig.layer.kv_cache[0].shape[2] == 3
    assert rig.layer.kv_cache[1].shape[1] == MODEL["linear_num_value_heads"]
    requests, ops = BATCHES["checkpoints"]
    check_batch(rig, requests, [*ops, NORM])
    assert not plugin.said


def test_drafts_are_kept_from_the_kernel_that_would_pass_lathe_by(plugin, monkeypatch):
    gdn = vllm_rig.qwen_gdn_linear_attn
    rig = started(drafting)
    rig.layer.gdn_decode_kernel = "cuda"
    monkeypatch.setattr(gdn, "supports_fused_mtp_decode", lambda: True)
    fused = mock.Mock()
    monkeypatch.setattr(gdn, "fused_mtp_decode_impl", lambda: fused)
    metadata = rig.describe([Request(3, 9, 2)], [[1, 2, 3]])
    run = functools.partial(core_and_norm, rig, metadata, normal(3, HIDDEN))
    with without_plugin():
        run()
    assert fused.call_count == 1
    run()
    assert fused.call_count == 1
    rig.layer.gdn_decode_kernel = "triton"
    assert_as_the_engine(run, rig.layer.kv_cache, [LAYER])
    monkeypatch.setattr("lathe.vllm._delta.MOST_FUSED_DRAFTS", 0)
    assert_as_the_engine(run, rig.layer.kv_cache, [CONV, DECODE, NORM])


@pytest.mark.parametrize(
    "name", ["decode", "ragged", "padded", "checkpoints", "before prompts", "around a prompt"]
)
def test_with_its_norm_the_layer_is_one_call(plugin, name):
    rig = started(config if name in BATCHES else drafting, **QWEN3_5)
    requests, width = (BATCHES | DRAFT_BATCHES)[name][0], rig.layer.num_spec + 1
    slots = [
        [(9 - 3 * row - i) * (request.tokens > 0) for i in range(width)]
        for row, request in enumerate(requests)
    ]
    metadata = rig.describe(requests, slots, [15, 14, 13])
    run = functools.partial(
        core_and_norm, rig, metadata, normal(metadata.num_actual_tokens + 1, HIDDEN)
    )
    assert_as_the_engine(run, [pool[1:] for pool in rig.layer.kv_cache], [LAYER])
    assert rig.layer.enable_fused_gdn_spec_decode and not plugin.said


def test_if_the_one_call_differs_the_three_ops_run_with_one_warning(plugin):
    plugin._verdicts.clear()
    with with_wrong_gate():
        rig = started(config, **QWEN3_5)
    run = functools.partial(
        core_and_norm, rig, rig.describe([Request(1, 9)], [[1]]), normal(1, HIDDEN)
    )
    assert_as_the_engine(run, rig.layer.kv_cache, [CONV, DECODE, NORM])
    (warning,) = plugin.said
    assert "in one call to vLLM: for decode, lathe's output is" in warning


@pytest.mark.gpu
@pytest.mark.parametrize("drafts", [0, 2])
def test_a_captured_graph_replays_with_other_slots_and_padding(plugin, drafts):
    rig, width = started(drafting if drafts else config, **QWEN3_5), drafts + 1
    request, hidden = Request(width, 9, accepted=drafts), normal(4 * width, HIDDEN)
    slots = torch.arange(1, 4 * width + 1).view(4, width).tolist()
    metadata = rig.describe([request] * 4, slots)
    replay = captured(lambda: rig.forward(metadata, hidden))
    # The builder writes into the buffers that the graph reads.
    others = [slots[3], slots[0], [0] * width, [0] * width]
    metadata = rig.describe([request, request, PADDING, PADDING], others)
    start = rig.pages.clone()
    with without_plugin():
        expected = [t.clone() for t in (rig.forward(metadata, hidden), *rig.layer.kv_cache)]
    rig.pages.copy_(start)
    assert_rows_close(replay()[: 2 * width], expected[0][: 2 * width], 0.015)
    for pool, theirs in zip(rig.layer.kv_cache, expected[1:], strict=True):
        assert_rows_close(pool[1:], theirs[1:], 0.015)
    assert not plugin.said


def test_the_engines_bake_is_all_that_it_loads_and_nothing_more(plugin):
    rig = Rig(drafting, 16, **QWEN3_5)
    norm, head_norm = built(qwen.Qwen3_5RMSNorm, HIDDEN), built(layernorm.GemmaRMSNorm, 64)

    def norms(rows):
        norm(norm(normal(rows, HIDDEN)), normal(rows, HIDDEN))
        head_norm(normal(rows, 2, 64))

    def start():
        rig.forward(None, normal(4, HIDDEN))
        norms(4)

    def serve():
        for requests, _ in DRAFT_BATCHES.values():
            slots = [[1 + 3 * row + i for i in range(3)] for row in range(len(requests))]
            metadata = rig.describe(requests, slots, [15, 14, 13])
            rig.forward(metadata, normal(metadata.num_actual_tokens, HIDDEN))
        norms(300)

    assert_bake_is_exact(plugin, "vllm", start, serve)


def test_if_lathe_differs_vllm_runs_with_one_warning(plugin):
    plugin._verdicts.clear()
    with without_checkpoints(PREFILL):
        rig = started(config, **QWEN3_5)
    check_batch(rig, BATCHES["padded prompts"][0], [NORM])
    (warning,) = plugin.said
    assert "for decode beside prompts, lathe's state is" in warning


def test_replay_through_a_flush_and_a_new_prompt(plugin):
    rig = started(make_config(MODEL, use_replayssm=True, replayssm_buffer_len=4), **QWEN3_5)
    for step in range(5):
        check_batch(rig, [Request(1, 7 + step), Request(1, 90 + step)], [CONV, DECODE, NORM])
    assert rig.layer._replayssm_ring_start[[12, 11]].tolist() == [1, 1]
    check_batch(rig, [Request(1, 12), Request(9), PADDING], [CONV, DECODE, PREFILL, NORM])
    assert rig.layer._replayssm_ring_start[[12, 11]].tolist() == [2, 0]
    assert not plugin.said
    rig.allocate_pages(16, alignment=8)
    check_batch(rig, [Request(1, 7)], [NORM])
    (warning,) = plugin.said
    assert "multiple of 16 bytes" in warning


def test_replay_of_drafts_through_a_flush_and_a_wrap(plugin):
    replaying = make_config(MODEL, drafts=2, use_replayssm=True, replayssm_buffer_len=4)
    rig = started(replaying, **QWEN3_5)
    for start, committed in [(0, 0), (0, 2), (2, 3), (5, 1)]:
        rig.layer._replayssm_ring_start[:] = start
        rig.layer._replayssm_prev_num_accepted[:] = committed
        requests, ops = DRAFT_BATCHES["before prompts" if start == 5 else "ragged"]
        check_batch(rig, requests, [*ops, NORM])
    assert not plugin.said


def test_a_batch_with_a_field_that_lathe_does_not_serve_is_left_to_vllm(plugin):
    fields = NewFields(GDNAttentionMetadata, KNOWN_FIELDS.replace("is_flush_d", ""))
    rig = started(config, **QWEN3_5)
    metadata = rig.describe([Request(1, 9)], [[1]])
    metadata = dataclasses.replace(metadata, is_flush_d=torch.zeros(1))
    hidden = normal(1, HIDDEN)
    with mock.patch.object(NewFields, "set_in", lambda _, m, own=fields.set_in: own(m)):
        assert_as_the_engine(lambda: rig.forward(metadata, hidden), rig.layer.kv_cache, [NORM])
    (warning,) = plugin.said
    assert "is_flush_d" in warning


def test_a_changed_signature_leaves_that_part_alone(plugin, monkeypatch):
    monkeypatch.setattr(Layer, "_forward_core", lambda self, mixed_qkv, a, b, core_attn_out: None)
    plugin.install("99", {"the layer": "lathe.vllm._delta"})
    (warning,) = plugin.said
    assert "takes (self mixed_qkv a b core_attn_out)" in warning
