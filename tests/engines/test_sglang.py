"""SGLang's own kernels and PyTorch code are the oracle."""

import contextlib
import functools
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("sglang")

from bench.engines import seed_weights, sglang_rig, without_plugin
from bench.engines.sglang_rig import Request, Rig, make_batch
from tests.engines import interpreter
from tests.engines.checks import (
    DEVICE,
    DTYPE,
    HIDDEN,
    MODEL,
    ON_GPU,
    assert_as_the_engine,
    assert_bake_is_exact,
    assert_rows_close,
    captured,
    normal,
    site,
    with_wrong_gate,
    without_checkpoints,
)

# isort: split
from sglang.kernels.ops.attention import triton_gdn_fused_proj
from sglang.kernels.ops.attention.fla import fused_norm_gate, layernorm_gated
from sglang.kernels.ops.layernorm import hy4_ihc, mhc, mhc_head
from sglang.srt.layers import layernorm
from sglang.srt.layers.attention.linear import gdn_backend
from sglang.srt.models import qwen3_5

from lathe._engines.mhc import StandIn
from lathe._engines.plugin import Unfit
from lathe.sglang._qwen import QwenLayers
from lathe.sglang._replay import ONE_STEP, RING

ENGINE = "SGLang"
CONV, DECODE, PREFILL, NORM = (
    "causal_conv1d", "gated_delta_decode", "gated_delta_prefill", "rms_norm",
)  # fmt: skip
LAYER = "gated_delta_layer"

interpreter.adapt("sglang.kernels.ops.attention")
if not ON_GPU:
    # As SGLang would be on a GPU.
    torch.cpu.device = lambda _: contextlib.nullcontext()
    vars(gdn_backend).update(
        {n: f for n, f in vars(triton_gdn_fused_proj).items() if "qkvzba" in n}
    )
    qwen3_5._gdn_decode_fused_proj_conv = True
    layernorm_gated.RMSNorm._resolve_forward_method = lambda self: self.forward_cuda
    layernorm_gated.calc_rows_per_block = lambda *_: 4


def pools_of(rig, kind):
    """After drafts, SGLang replaces the live window with that of the last one accepted."""
    cache = rig.cache
    records = [pool for name in RING | ONE_STEP if (pool := getattr(cache, name, None)) is not None]
    if kind != "drafts":
        return [cache.conv[0], cache.temporal, *records]
    states = () if cache.intermediate_ssm is None else cache.intermediate_ssm.unbind(1)
    return [cache.temporal, *states, *records, *cache.intermediate_conv_window[0].unbind(1)]


def check_batch(rig, kind, requests, ops):
    batch = rig.describe(kind, requests)
    hidden, windows = normal(len(batch.input_ids), HIDDEN), rig.cache.conv[0].clone()
    # SGLang clears the slot of a new request.
    rig.cache.temporal[[request.row for request in requests if request.computed == 0]] = 0

    def run():
        rig.cache.conv[0].copy_(windows)
        return rig.forward(batch, hidden)

    assert_as_the_engine(run, pools_of(rig, kind), ops)


BATCHES = {
    "decode": ("decode", [Request(5, 1, 7), Request(2, 1, 90)], DECODE),
    "decode with a checkpoint": ("decode", [Request(5, 1, 63, 7), Request(2, 1, 90)], DECODE),
    "mixed": ("prefill", [Request(3, 70), Request(1, 1, 9), Request(4, 2, 40)], PREFILL),
    "checkpoints": (
        "prefill",
        [Request(3, 131, 5, 6), Request(1, 3), Request(4, 64, 0, 7)],
        PREFILL,
    ),
    "drafts": ("drafts", [Request(5, 3, 9), Request(2, 3, 9)], DECODE),
}


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_gives_what_sglang_gives(plugin, name):
    kind, requests, _ = BATCHES[name]
    rig = Rig(MODEL, DTYPE, 8, drafts=3)
    check_batch(rig, kind, requests, [LAYER])
    assert rig.backend.forward_metadata.has_mamba_track_mask == ("checkpoint" in name)
    assert not plugin.said


@pytest.mark.parametrize(
    ("name", "is_packed"),
    [("decode", False), ("decode", True), ("drafts", False), ("checkpoints", False)],
)
def test_the_backend_alone_as_other_models_call_it(plugin, monkeypatch, name, is_packed):
    monkeypatch.setattr(qwen3_5, "_gdn_decode_fused_proj_conv", is_packed)
    monkeypatch.setattr(QwenLayers, "_step_for", lambda *_: None)
    check_batch(Rig(MODEL, DTYPE, 8, drafts=3), *BATCHES[name][:2], [CONV, BATCHES[name][2], NORM])
    assert not plugin.said


def test_many_drafts_take_the_three_ops(plugin, monkeypatch):
    monkeypatch.setattr("lathe.sglang._batches.MOST_FUSED_DRAFTS", 1)
    check_batch(Rig(MODEL, DTYPE, 8, drafts=3), *BATCHES["drafts"][:2], [CONV, DECODE, NORM])
    assert not plugin.said


def test_if_the_one_call_differs_the_three_ops_run_with_one_warning(plugin):
    plugin._verdicts.clear()
    with with_wrong_gate():
        check_batch(Rig(MODEL, DTYPE, 8), *BATCHES["decode"][:2], [CONV, DECODE, NORM])
    (warning,) = plugin.said
    assert "in one call to SGLang: for decode, lathe's output is" in warning


def test_one_of_two_ranks(plugin):
    rig = Rig(MODEL, DTYPE, 8)
    heads = {name: 2 * count for name, count in MODEL.items() if name.startswith("linear_num")}
    groups = ("tp", "attn_tp", "moe_tp")
    sizes, ranks = ({f"{g}_{what}": n for g in groups} for what, n in (("size", 2), ("rank", 1)))
    with sglang_rig.kit.get_parallel().override(**sizes, **ranks):
        config = sglang_rig.Qwen3_5TextConfig(**MODEL | heads)
        with sglang_rig.set_default_torch_dtype(DTYPE), torch.device(DEVICE):
            rig.layer = qwen3_5.Qwen3_5GatedDeltaNet(config, layer_id=0)
    seed_weights(rig.layer)
    assert rig.layer.attn_tp_size == 2
    check_batch(rig, *BATCHES["checkpoints"][:2], [LAYER])
    check_batch(rig, *BATCHES["decode"][:2], [LAYER])
    assert not plugin.said


def test_a_pool_whose_windows_and_states_share_pages(plugin):
    rig = Rig(MODEL, DTYPE, 8, mamba_envelope_layout=True)
    assert not rig.cache.temporal.is_contiguous()
    check_batch(rig, *BATCHES["checkpoints"][:2], [LAYER])
    assert not plugin.said


def test_drafts_that_have_a_window_each(plugin):
    rig = Rig(MODEL, DTYPE, 8, drafts=3, speculative_eagle_topk=2)
    assert rig.cache.intermediate_conv_window[0].is_contiguous()
    check_batch(rig, *BATCHES["drafts"][:2], [LAYER])
    assert not plugin.said


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "width"), [("decode", 1), ("drafts", 3)])
def test_a_captured_graph_replays_with_other_slots_and_padding(plugin, kind, width):
    rig, hidden = Rig(MODEL, DTYPE, 8, drafts=3), normal(4 * width, HIDDEN)
    rig.backend.init_cuda_graph_state(4, 4 * width)

    def describe(rows, padding):
        batch = make_batch(kind, [Request(row, width, 9) for row in rows], torch.device(DEVICE))
        batch.num_padding = padding
        rig.backend.init_forward_metadata_out_graph(batch, in_capture=padding == 0)
        return batch

    batch = describe([1, 2, 3, 4], 0)
    replay = captured(lambda: rig.forward(batch, hidden))
    batch = describe([7, 5, 0, 0], 2)
    assert rig.backend.forward_metadata.mamba_cache_indices.tolist() == [7, 5, -1, -1]
    pools = [rig.cache.conv[0], *pools_of(rig, kind)]
    start = [pool.clone() for pool in pools]
    got = [tensor.clone() for tensor in (replay()[: 2 * width], *pools[1:])]
    for pool, values in zip(pools, start, strict=True):
        pool.copy_(values)
    with without_plugin():
        expected = (rig.forward(batch, hidden)[: 2 * width], *pools[1:])
    for ours, theirs in zip(got, expected, strict=True):
        assert_rows_close(ours, theirs, 0.015)
    assert not plugin.said


def built(module_class, *values, **keywords):
    with sglang_rig.set_default_torch_dtype(DTYPE), torch.device(DEVICE):
        module = module_class(*values, **keywords).requires_grad_(False)
    module.weight.normal_()
    return module


@pytest.fixture
def without_sgl_kernel(monkeypatch):
    """SGLang's PyTorch code stands in for its compiled norms."""

    def plain(module_class):
        def norm(x, weight, eps):
            module = module_class(len(weight), eps)
            module.requires_grad_(False).weight.data = weight
            return module.forward_native(x)

        def add_norm(x, residual, weight, eps):
            residual += x
            x.copy_(norm(residual, weight, eps))

        return norm, add_norm

    monkeypatch.setattr(layernorm, "_jit_rmsnorm_family_available", lambda _: False)
    for prefix, module_class in (("", layernorm.RMSNorm), ("gemma_", layernorm.GemmaRMSNorm)):
        for name, function in zip(
            ("rmsnorm", "fused_add_rmsnorm"), plain(module_class), strict=True
        ):
            monkeypatch.setattr(layernorm, prefix + name, function, raising=False)


def test_the_engines_bake_is_all_that_it_loads_and_nothing_more(plugin, without_sgl_kernel):
    rig = Rig(MODEL, DTYPE, 8, drafts=3)
    norm, head_norm = (built(layernorm.GemmaRMSNorm, size).forward_cuda for size in (HIDDEN, 64))

    def run(name):
        batch = rig.describe(*BATCHES[name][:2])
        hidden = rig.forward(batch, norm(normal(len(batch.input_ids), HIDDEN)))
        head_norm(norm(hidden, hidden.clone())[0].view(-1, 4, 64))

    assert_bake_is_exact(plugin, "sglang", lambda: run("decode"), lambda: [*map(run, BATCHES)])


def test_if_lathe_differs_sglang_runs_that_kind_with_one_warning(plugin):
    plugin._verdicts.clear()
    rig = Rig(MODEL, DTYPE, 8)
    with without_checkpoints(CONV):
        check_batch(rig, *BATCHES["decode"][:2], [LAYER])
    check_batch(rig, "prefill", [Request(1, 3)], [NORM])
    (warning,) = plugin.said
    assert "layer's prefill to SGLang: for prefill, lathe's window is" in warning


def test_draft_trees_are_left_to_sglang(plugin):
    rig = Rig(MODEL, DTYPE, 8, drafts=3, speculative_eagle_topk=2)
    rig.backend.topk = 2
    batch = make_batch("drafts", [Request(5, 3, 9)], torch.device(DEVICE))
    # Both drafts follow the first token.
    batch.spec_info.retrieve_next_token = batch.input_ids.new_tensor([[1, -1, -1]])
    batch.spec_info.retrieve_next_sibling = batch.input_ids.new_tensor([[-1, 2, -1]])
    rig.backend.init_forward_metadata(batch)
    hidden = normal(3, HIDDEN)
    pools = [rig.cache.conv[0], *pools_of(rig, "drafts")]
    assert_as_the_engine(lambda: rig.forward(batch, hidden), pools, [NORM])
    (warning,) = plugin.said
    assert "draft trees" in warning


def test_drafts_that_leave_records_in_place_of_states(plugin):
    rig = Rig(
        MODEL, DTYPE, 8, drafts=3, speculative_eagle_topk=1, enable_linear_lossless_verify=True
    )
    check_batch(rig, *BATCHES["drafts"][:2], [CONV, DECODE, NORM])
    assert rig.cache.intermediate_ssm_u.any() and not plugin.said


def test_replay_through_a_flush(plugin):
    rig = Rig(MODEL, DTYPE, 8, enable_linear_replayssm=True, linear_replayssm_cache_len=4)
    before = rig.cache.temporal.clone()
    for step in range(5):
        assert torch.equal(rig.cache.temporal, before) == (step < 4)
        check_batch(rig, *BATCHES["decode"][:2], [CONV, DECODE, NORM])
    assert not plugin.said


def test_replay_of_drafts_in_two_parts_that_wrap(plugin):
    rig = Rig(
        MODEL, DTYPE, 8, drafts=3, speculative_eagle_topk=1, enable_linear_replayssm_spec=True
    )
    pool, cache = rig.backend.state_pool, rig.cache
    pool.replayssm_cache_base[:] = 12
    for committed in (0, 3, 5):
        pool.replayssm_spec_write_pos[:] = committed
        check_batch(rig, *BATCHES["drafts"][:2], [CONV, DECODE, NORM])
    # A key has length 1 only with its low part.
    keys = (cache.replayssm_k.double() + cache.replayssm_rawk.double()).norm(dim=-1)
    assert (keys > 0).any() and ((keys[keys > 0] - 1).abs() < torch.finfo(DTYPE).eps / 100).all()
    assert not plugin.said


@pytest.mark.parametrize("name", ["RMSNorm", "GemmaRMSNorm", "Gemma3RMSNorm"])
def test_a_norm_gives_what_sglang_gives(plugin, without_sgl_kernel, name):
    norm = built(getattr(layernorm, name), HIDDEN).forward_cuda
    x, residual, tolerance = normal(7, HIDDEN), normal(7, HIDDEN), torch.finfo(DTYPE).eps
    assert_as_the_engine(lambda: norm(x), [x], [NORM], tolerance)
    assert_as_the_engine(lambda: norm(x, residual), [x, residual], [NORM], tolerance)
    assert not plugin.said


def test_the_norm_with_an_fp8_output_gives_what_sglang_gives(plugin, monkeypatch):
    norm, scale = built(layernorm.RMSNorm, HIDDEN), torch.tensor([0.02], device=DEVICE)
    norm.use_jit_rmsnorm = False

    def quantise(out, x, *_):
        out.copy_((norm.forward_native(x).float() / scale).clamp(-448, 448))

    def add_and_quantise(out, x, residual, *_):
        quantise(out, residual.add_(x))

    vars_of = {"rmsnorm_quant": quantise, "fused_add_rmsnorm_quant": add_and_quantise}
    for name, value in (vars_of | {"rmsnorm_quant_available": True}).items():
        monkeypatch.setattr(layernorm, f"_flashinfer_{name}", value, raising=False)
    monkeypatch.setattr(layernorm, "_is_static_per_tensor_fp8_linear", lambda *_: True)
    norm.fuse_input_quant(SimpleNamespace(quant_method="fp8", input_scale=scale))
    x, residual = normal(7, HIDDEN), normal(7, HIDDEN)
    assert_as_the_engine(lambda: norm.forward_cuda(x)[0], [x], [NORM])
    assert_as_the_engine(lambda: norm.forward_cuda(x, residual)[0][0], [x, residual], [NORM])
    assert norm.forward_cuda(x)[1:] == (scale, DTYPE)
    assert not plugin.said


def test_a_norm_with_an_option_that_lathe_lacks_is_left_to_sglang(plugin, without_sgl_kernel):
    norm, x = built(layernorm.RMSNorm, HIDDEN, var_hidden_size=64), normal(7, HIDDEN)
    assert_as_the_engine(lambda: norm.forward_cuda(x), [], [])
    assert plugin.said == ["lathe leaves RMSNorm to SGLang: lathe does not serve var_hidden_size"]


@pytest.mark.parametrize("activation", ["swish", "sigmoid"])
def test_the_gated_norm_of_qwen3_next(plugin, activation):
    norm = built(fused_norm_gate.FusedRMSNormGated, 64, activation=activation)
    x, gate = normal(9, 64), normal(9, 64)
    assert_as_the_engine(lambda: norm(x.clone(), gate), [], [NORM], torch.finfo(DTYPE).eps)
    assert not plugin.said


def test_mhc_gives_what_sglang_gives(plugin):
    x, residual, post, comb, fn, scale, base = site(DTYPE).values()
    head = (residual, fn[:4], scale[:1], base[:4], 1e-6, 1e-5)
    assert_as_the_engine(lambda: mhc_head.fused_hc_head(*head), [], ["mhc_head"])
    outside = (*head[:4], 0.5, 1e-5)
    assert_as_the_engine(
        lambda: mhc_head.fused_hc_head(*outside, eps_outside_sqrt=True), [], ["mhc_head"]
    )
    assert not plugin.said

    # The others need TileLang, so SGLang's PyTorch code goes behind their signatures.
    def before(norm_weight, norm_eps, n_splits, n_splits_pre, eps_outside_sqrt, **call):
        return mhc._mhc_pre_torch(**call)

    pre = functools.partial(StandIn(plugin, "mhc_pre", mhc.mhc_pre), before)
    after = functools.partial(StandIn(plugin, "mhc_post", mhc.mhc_post), mhc._mhc_post_torch)
    assert_as_the_engine(
        lambda: pre(residual, fn, scale, base, 1e-6, 1e-5, 1e-4, 1.5, 7), [], ["mhc_pre"]
    )
    assert_as_the_engine(lambda: after(x, residual, post, comb), [], ["mhc_post"])
    assert hasattr(mhc.mhc_fused_post_pre, "__wrapped__")


def test_hyper_connections_with_no_comb_give_what_sglang_gives(plugin):
    x, residual, post, _, fn, scale, base = site(DTYPE).values()
    post, norm = post[..., 0], (normal(HIDDEN), 0.1)
    gates = (fn[:8], scale[:2], base[:8], 1.5, 0.2, 0.01, *norm)
    for function, values, op in [
        (hy4_ihc.fused_hy4_ihc_pre, (residual, *gates), "mhc_pre"),
        (hy4_ihc.fused_hy4_ihc_post, (x, residual, post), "mhc_post"),
        (hy4_ihc.fused_hy4_ihc_post_pre, (x, residual, post, *gates), "mhc_fused"),
        (
            hy4_ihc.fused_hy4_ihc_head,
            (residual, fn[:4], scale[:1], base[:4], 0.2, 0.01),
            "mhc_head",
        ),
    ]:
        assert_as_the_engine(functools.partial(function, *values), [], [op])
    assert not plugin.said


def test_an_mhc_function_with_a_new_parameter_is_refused(plugin):
    with pytest.raises(Unfit, match="has the new stream_weights"):
        StandIn(plugin, "mhc_post", lambda x, residual, stream_weights=None: None)
