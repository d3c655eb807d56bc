"""The backend of Kimi Linear and GLM-5, with SGLang's own kernels as the oracle."""

import pytest
import torch

pytest.importorskip("sglang")

from bench.engines.sglang_rig import usual_kernels
from tests.engines import interpreter
from tests.engines.checks import DEVICE, DTYPE, ON_GPU, assert_as_the_engine, normal
from tests.engines.test_sglang import BATCHES, CONV, make_batch

# isort: split
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.test.kits.attention_unittest.attention_methods import kda_attention as kit

ENGINE = "SGLang"
HEADS, SIZE = (32, 128) if ON_GPU else (1, 32)


def make_backend(monkeypatch):
    """The kit's own convolution has two taps."""
    create = kit.KimiLinearStateShape.create
    monkeypatch.setattr(
        kit.KimiLinearStateShape,
        "create",
        lambda **sizes: create(**sizes | {"conv_kernel_size": 4}),
    )
    case = kit.KDAAttentionCase(
        "rig", "torch_native", ForwardMode.TARGET_VERIFY, HEADS, HEADS, 1, (0,), (3,)
    )
    runner = kit.MockKDAModelRunner(
        model_config=kit.TinyKDAModelConfig(num_heads=1, head_dim=16, context_len=64),
        case=case, dtype=DTYPE, device=DEVICE, max_context_len=64, head_dim=16,
        head_k_dim=SIZE, head_v_dim=SIZE, runner_batch_size=8,
    )  # fmt: skip
    rows = runner.req_to_token_pool.req_index_to_mamba_index_mapping
    rows.copy_(torch.arange(len(rows)))
    with kit.get_model().override(linear_attn_backends=usual_kernels()):
        backend = kit.KDAAttnBackend(runner)
    interpreter.adapt("sglang.kernels.ops.attention")
    return backend


@pytest.mark.parametrize(
    ("name", "bound"), [("decode", None), ("checkpoints", -5.0), ("drafts", -5.0)]
)
def test_a_batch_gives_what_sglang_gives(plugin, monkeypatch, name, bound):
    backend, wide = make_backend(monkeypatch), torch.float32
    layer = RadixLinearAttention(
        0, HEADS, HEADS, HEADS, SIZE, SIZE, SIZE, normal(3 * HEADS * SIZE, 4, dtype=wide) / 2,
        A_log=normal(1, 1, HEADS, 1, dtype=wide) / 2, dt_bias=normal(HEADS * SIZE, dtype=wide) - 4,
        lower_bound=bound,
    )  # fmt: skip
    kind, requests, rule = BATCHES[name]
    batch, cache = make_batch(kind, requests, torch.device(DEVICE)), backend.state_layer_cache(0)
    backend.init_forward_metadata(batch)
    tokens, windows = len(batch.input_ids), cache.conv[0].normal_().clone()
    x, a, b = (
        normal(tokens, 3 * HEADS * SIZE),
        normal(tokens, HEADS * SIZE),
        normal(1, tokens, HEADS),
    )
    a = a[None] if kind == "prefill" else a
    forward = backend.forward_decode if kind == "decode" else backend.forward_extend

    def run():
        cache.conv[0].copy_(windows)
        return forward(layer, batch, x.clone(), a, b)[0]

    drafted = [*cache.intermediate_ssm.unbind(1), *cache.intermediate_conv_window[0].unbind(1)]
    pools = [cache.temporal.normal_(0, 0.1), *(drafted if kind == "drafts" else cache.conv)]
    assert_as_the_engine(run, pools, [CONV, rule])
    assert not plugin.said
