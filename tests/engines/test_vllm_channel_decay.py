"""The layers of Kimi Linear and GLM-5, with vLLM's own kernels as the oracle."""

from types import SimpleNamespace

import pytest

pytest.importorskip("vllm")

from bench.engines.vllm_rig import Rig
from tests.engines import interpreter
from tests.engines.checks import HIDDEN, ON_GPU, normal, with_wrong_gate
from tests.engines.test_vllm import BATCHES, DRAFT_BATCHES, LAYER, check_batch, config, drafting

# isort: split
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.models.glm5next.common.kda import Glm5NextLinearAttention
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

interpreter.adapt("vllm.models.kimi_k3", "vllm.models.glm5next")


def started(layer_class, config):
    config.additional_config = dict.fromkeys(
        ("kda_prefill_backend", "kda_decode_backend"), "triton"
    )
    rig = Rig(config, 16, layer_class, MODEL)
    rig.forward(None, normal(4, HIDDEN))
    return rig


@pytest.mark.parametrize("layer_class", [KimiGatedDeltaNetAttention, Glm5NextLinearAttention])
def test_batches_give_what_vllm_gives(plugin, layer_class):
    rig = started(layer_class, drafting)
    check_batch(rig, BATCHES["checkpoints"][0], [LAYER])
    check_batch(rig, DRAFT_BATCHES["around a prompt"][0], [LAYER])
    assert not plugin.said


def test_if_lathe_differs_vllm_runs_with_one_warning(plugin):
    with with_wrong_gate():
        rig = started(KimiGatedDeltaNetAttention, config)
    check_batch(rig, BATCHES["decode"][0], [])
    (warning,) = plugin.said
    assert "the KDA layer to vLLM: for decode, lathe's output is" in warning
