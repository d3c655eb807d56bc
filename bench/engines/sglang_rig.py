"""One of SGLang's delta-rule layers, with its backend and pools, and no server around it.

The runner is that of SGLang's own test kit. SGLang runs its Triton kernels.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from sglang.srt.plugins import load_plugins

load_plugins()

from sglang.srt.configs.mamba_utils import (
    Mamba2CacheParams,
    Mamba2StateDType,
    Mamba2StateShape,
)
from sglang.srt.configs.qwen3_5 import Qwen3_5TextConfig
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models.qwen3_5 import Qwen3_5GatedDeltaNet
from sglang.test.kits.attention_unittest.attention_methods import gdn_attention as kit
from torch import Tensor

from bench.engines import DEVICE, seed_weights
from lathe.sglang._trial import Request, make_batch


def _make_runner(config: Any, dtype: torch.dtype, slots: int, drafts: int, **pool: Any) -> Any:
    key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
    key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
    mode = ForwardMode.TARGET_VERIFY if drafts > 0 else ForwardMode.DECODE
    case = kit.GDNAttentionCase("rig", "torch_native", mode, key_heads, heads, 1, (0,), (drafts,))
    shape = Mamba2StateShape.create(
        tp_world_size=1, intermediate_size=heads * value_dim, n_groups=key_heads, num_heads=heads,
        head_dim=value_dim, state_size=key_dim, conv_kernel=config.linear_conv_kernel_dim,
    )  # fmt: skip
    dtypes = Mamba2StateDType(conv=dtype, temporal=torch.float32)
    pool["cache_params"] = Mamba2CacheParams(shape=shape, layers=[0], dtype=dtypes)
    own_pool = kit.HybridReqToTokenPool
    with mock.patch.object(kit, "HybridReqToTokenPool", lambda **usual: own_pool(**usual | pool)):
        return kit.MockGDNModelRunner(
            model_config=kit.TinyGDNModelConfig(num_heads=1, head_dim=16, context_len=64),
            case=case, dtype=dtype, device=DEVICE, max_context_len=64, head_dim=16,
            head_k_dim=key_dim, head_v_dim=value_dim, runner_batch_size=slots,
        )  # fmt: skip


def usual_kernels() -> Any:
    return kit.select_linear_attn_backends(
        launch=kit.LinearAttnLaunch.from_published(),
        model=kit.LinearAttnModelFacts(family=kit.LinearAttnFamily.OTHER),
        platform=kit.LinearAttnPlatformFacts.probe(),
    )


class Rig:
    def __init__(
        self, model: dict[str, Any], dtype: torch.dtype, slots: int, drafts: int = 0, **pool: Any
    ) -> None:
        """`drafts` counts all tokens that a request verifies. Each request's slot is its row."""
        config, self.dtype = Qwen3_5TextConfig(**model), dtype
        runner = _make_runner(config, dtype, slots, drafts, **pool)
        rows = runner.req_to_token_pool.req_index_to_mamba_index_mapping
        rows.copy_(torch.arange(len(rows)))
        with kit.get_model().override(linear_attn_backends=usual_kernels()):
            self.backend = kit.GDNAttnBackend(runner)
        attention = kit.ATTENTION_BACKENDS["torch_native"](runner)
        hybrid = kit.HybridLinearAttnBackend(attention, self.backend, full_attn_layers=[])
        self._running = partial(forward_context, ForwardContext(attn_backend=hybrid))
        with set_default_torch_dtype(dtype), torch.device(DEVICE):
            self.layer = Qwen3_5GatedDeltaNet(config, layer_id=0)
        seed_weights(self.layer)
        self.cache = self.backend.state_layer_cache(0)
        self.cache.conv[0].normal_()
        self.cache.temporal.normal_(0, 0.1)

    def describe(self, kind: str, requests: Sequence[Request]) -> Any:
        batch = make_batch(kind, requests, torch.device(DEVICE))
        self.backend.init_forward_metadata(batch)
        return batch

    @torch.no_grad()
    def forward(self, batch: Any, hidden: Tensor) -> Any:
        with self._running(), kit.get_parallel().override(tp_group=None):
            return self.layer(hidden, batch)
