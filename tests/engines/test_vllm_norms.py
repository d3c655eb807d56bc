"""The norms, with vLLM's own kernels and PyTorch code as the oracle."""

import pytest
import torch

pytest.importorskip("vllm")

from bench.engines import without_plugin
from bench.engines.vllm_rig import Rig, make_config, qwen
from tests.engines.checks import DEVICE, DTYPE, HIDDEN, MODEL, assert_as_the_engine, normal
from tests.engines.vllm_modules import built, config

# isort: split
import triton
import triton.language as tl
from vllm import ir
from vllm.model_executor.layers import layernorm
from vllm.models.qwen3_5.nvidia.ops import fused_norm_quant

ENGINE = "vLLM"
NORM = "rms_norm"


@pytest.fixture(autouse=True)
def with_a_layer(device):
    """The plug-in replaces Qwen3.5's norms once one of its layers is built."""
    Rig(config, 2)


NORMS = {
    "plain": lambda: built(layernorm.RMSNorm, HIDDEN),
    "no weight": lambda: built(layernorm.RMSNorm, HIDDEN, has_weight=False),
    "gemma": lambda: built(layernorm.GemmaRMSNorm, HIDDEN),
    "qwen3_5": lambda: built(qwen.Qwen3_5RMSNorm, HIDDEN),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_gives_what_vllm_gives(plugin, name):
    norm, x, residual = NORMS[name](), normal(7, HIDDEN), normal(7, HIDDEN)
    tolerance = torch.finfo(DTYPE).eps
    assert_as_the_engine(lambda: norm(x), [x], [NORM], tolerance)
    assert_as_the_engine(lambda: norm(x.clone(), residual.clone()), [], [NORM], tolerance)
    assert not plugin.said


def test_each_norm_changes_just_the_inputs_that_vllm_lets_it(plugin):
    x, residual = normal(7, HIDDEN), normal(7, HIDDEN)
    gemma, own = NORMS["gemma"](), NORMS["qwen3_5"]()
    assert_as_the_engine(lambda: gemma(x, residual), [x, residual], [NORM])
    assert_as_the_engine(lambda: own(x.clone(), residual), [residual], [NORM])


def test_the_norm_of_heads_in_a_packed_row_has_vllms_bits(plugin):
    norm, heads = built(layernorm.RMSNorm, 64), normal(5, 3 * HIDDEN)[:, :HIDDEN].view(5, -1, 64)
    with without_plugin():
        expected = norm(heads)
    assert (norm(heads) != expected).float().mean() < 0.01


KEYS = {
    "fp8_tensor": qwen.kFp8StaticTensorSym,
    "fp8_token": qwen.kFp8DynamicTokenSym,
    "fp8_group": qwen.kFp8Dynamic128Sym,
    "int8_token": qwen.kInt8DynamicTokenSym,
}


# Triton's interpreter lacks the function that rounds to int8.
@pytest.mark.parametrize(
    "quant", [*list(KEYS)[:3], pytest.param("int8_token", marks=pytest.mark.gpu)]
)
def test_a_quantising_norm_gives_what_vllm_gives(plugin, quant):
    x, residual, weight = normal(7, 4096), normal(7, 4096), normal(4096) / 4
    scale = torch.tensor(0.01, device=DEVICE) if quant == "fp8_tensor" else None

    def run(residual):
        results = qwen.gemma_add_rms_norm_quant(x, residual, weight, 1e-6, scale, KEYS[quant], True)
        assert results[1].stride() == {"fp8_tensor": (), "fp8_group": (1, 7)}.get(quant, (1, 1))
        return [result for result in results if result is not scale]

    assert_as_the_engine(lambda: run(residual), [x, residual], [NORM], 0.04)
    assert_as_the_engine(lambda: run(None), [x], [NORM], 0.005)
    assert not plugin.said


@triton.jit
def reciprocal(x):
    return 1 / x


@triton.jit
def e2m1_of(x):
    size = tl.abs(x)
    code = tl.where(x < 0, 8, 0)
    # Ties go to the even code.
    code += tl.where(size > 0.25, 1, 0) + tl.where(size >= 0.75, 1, 0) + tl.where(size > 1.25, 1, 0)
    code += tl.where(size >= 1.75, 1, 0) + tl.where(size > 2.5, 1, 0) + tl.where(size >= 3.5, 1, 0)
    return code + tl.where(size > 5, 1, 0)


@triton.jit
def e2m1_pair(low, high):
    return (e2m1_of(low) + 16 * e2m1_of(high)).to(tl.uint8)


def test_an_nvfp4_norm_gives_what_vllm_gives(plugin, monkeypatch):
    """vLLM's kernel rounds with an instruction of Blackwell's, which plain code stands in for."""
    monkeypatch.setattr(fused_norm_quant, "_cvt_e2m1x2", e2m1_pair)
    monkeypatch.setattr(fused_norm_quant, "_rcp_approx_ftz", reciprocal)
    x, residual, weight = normal(128, 1024), normal(128, 1024), normal(1024) / 4
    scale, sizes = torch.tensor(300.0, device=DEVICE), x.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def run(residual):
        codes, scales, y = qwen.gemma_add_rms_norm_quant(
            x, residual, weight, 1e-6, scale, qwen.kNvfp4Dynamic, True
        )
        halves = torch.stack([codes & 15, codes >> 4], -1).long()
        return torch.cat([sizes, -sizes])[halves], scales, y

    assert_as_the_engine(lambda: run(residual), [x, residual], [NORM], 0.06)
    assert_as_the_engine(lambda: run(None), [x], [NORM], 0.03)
    assert not plugin.said


def test_the_quantising_gated_norm_gives_what_vllm_gives(plugin):
    x, z, scale = normal(5, 512), normal(5, 1024)[:, 512:], torch.tensor([0.02], device=DEVICE)
    options = {"weight": normal(128), "eps": 1e-6, "num_v_heads": 4, "head_v_dim": 128}
    options |= {"norm_before_gate": True, "activation": "swish", "scale": scale}

    def run():
        codes = torch.empty_like(x, dtype=torch.float8_e4m3fn)
        qwen.fused_gdn_gated_rms_norm(x=x, z=z, out=codes, **options)
        return codes

    assert_as_the_engine(run, [x], [NORM], 0.01)
    assert not plugin.said


def test_a_provider_that_the_user_names_comes_first():
    assert config.kernel_config.ir_op_priority.rms_norm == ["lathe", "native"]
    chosen = make_config(MODEL, ir_op_priority={"rms_norm": ["native"]})
    config.kernel_config.ir_op_priority.set_default()
    assert chosen.kernel_config.ir_op_priority.rms_norm == ["native", "lathe"]


def test_a_traced_norm_still_reaches_lathe(plugin):
    from torch.fx.experimental.proxy_tensor import make_fx

    x, residual, weight = normal(7, HIDDEN), normal(7, HIDDEN), normal(HIDDEN)
    provider = ir.ops.fused_add_rms_norm.impls["lathe"]
    traced = make_fx(lambda *t: provider.func_impl_fn(*t, 1e-6), tracing_mode="symbolic")
    graph = traced(x[:3].clone(), residual[:3].clone(), weight)
    assert_as_the_engine(lambda: graph(x, residual, weight), [x, residual], [NORM])
