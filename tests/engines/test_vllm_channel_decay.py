"""The layers of Kimi Linear, Kimi K3 and GLM-5, with vLLM's own kernels as the oracle."""

from types import SimpleNamespace

import pytest

pytest.importorskip("vllm")

from bench.engines.vllm_rig import Request, Rig
from tests.engines import interpreter
from tests.engines.checks import HIDDEN, ON_GPU, normal, with_wrong_gate
from tests.engines.test_vllm import (
    BATCHES,
    DRAFT_BATCHES,
    LAYER,
    PADDING,
    check_batch,
    config,
    drafting,
)

# isort: split
from vllm.model_executor.layers.mamba.abstract import get_kv_cache_checkpoint_alignment
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.models.glm5next.common.kda import Glm5NextLinearAttention
from vllm.models.kimi_k3.nvidia.kda import KimiK3DeltaAttention
from vllm.models.kimi_k3.nvidia.ops.third_party import kda  # noqa: F401

ENGINE = "vLLM"
HEADS, SIZE = (32, 128) if ON_GPU else (1, 32)
MODEL = SimpleNamespace(
    hidden_size=HIDDEN,
    hidden_act="silu",
    rms_norm_eps=1e-5,
    linear_attn_config={"head_dim": SIZE, "num_heads": HEADS, "short_conv_kernel_size": 4},
    linear_head_dim=SIZE,
    linear_num_heads=HEADS,
    linear_conv_kernel_dim=4,
    linear_lower_bound=-5.0,
)
K3_GATES = {"gate_lower_bound": -5.0, "use_full_rank_gate": True}
K3 = SimpleNamespace(**vars(MODEL) | {"linear_attn_config": MODEL.linear_attn_config | K3_GATES})

interpreter.adapt("vllm.models.kimi_k3", "vllm.models.glm5next")


def built(layer_class, config):
    config.additional_config = dict.fromkeys(
        ("kda_prefill_backend", "kda_decode_backend"), "triton"
    )
    return Rig(config, 16, layer_class, K3 if layer_class is KimiK3DeltaAttention else MODEL)


def started(layer_class, config):
    rig = built(layer_class, config)
    rig.forward(None, normal(4, HIDDEN))
    return rig


@pytest.mark.parametrize("layer_class", [KimiGatedDeltaNetAttention, Glm5NextLinearAttention])
def test_batches_give_what_vllm_gives(plugin, layer_class):
    rig = started(layer_class, drafting)
    check_batch(rig, BATCHES["checkpoints"][0], [LAYER])
    check_batch(rig, DRAFT_BATCHES["around a prompt"][0], [LAYER])
    assert not plugin.said


def test_kimi_k3_with_the_batches_of_its_own_builder(plugin):
    rig = started(KimiK3DeltaAttention, drafting)
    check_batch(rig, [Request(3, 9, 2), Request(1, 9), Request(2, 9, 3), PADDING], [LAYER])
    check_batch(rig, [Request(2), Request(3, 9, 2), Request(1, 9), PADDING], [LAYER])
    assert not plugin.said


@pytest.mark.parametrize("layer_class", [Glm5NextLinearAttention, KimiK3DeltaAttention])
def test_vllm_asks_only_for_checkpoints_that_lathe_stores(plugin, layer_class):
    layer = built(layer_class, config).layer
    layer.kda_prefill_backend = "flashkda"
    assert layer_class.get_cache_checkpoint_alignment(layer) == 16
    assert get_kv_cache_checkpoint_alignment(config) == 64


def test_if_lathe_differs_vllm_runs_with_one_warning(plugin):
    with with_wrong_gate():
        rig = started(KimiGatedDeltaNetAttention, config)
    check_batch(rig, BATCHES["decode"][0], [])
    (warning,) = plugin.said
    assert "the KDA layer to vLLM: for decode, lathe's output is" in warning
