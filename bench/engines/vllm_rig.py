"""One of vLLM's delta-rule layers, made by its own constructor, with no server around it.

vLLM's compiled extensions are not loaded, so it runs its Triton kernels.
"""

import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

os.environ["VLLM_NO_USAGE_STATS"] = "1"

import torch
import vllm.platforms
from torch import Tensor
from vllm.platforms.interface import DeviceCapability, UnspecifiedPlatform

from bench.engines import DEVICE, seed_weights


def _always(value: object) -> Any:
    return classmethod(lambda *_, **__: value)


_PLATFORM = {
    "device_type": DEVICE,
    "device_name": DEVICE,
    "dispatch_key": DEVICE.upper(),
    "import_kernels": _always(None),
    "is_cuda_alike": _always(True),
    "is_arch_support_pdl": _always(DEVICE == "cuda"),
    "is_pin_memory_available": _always(DEVICE == "cuda"),
    "support_hybrid_kv_cache": _always(True),
    "support_static_graph_mode": _always(True),
    "num_compute_units": _always(132),
    "get_device_name": _always(DEVICE),
    "get_device_capability": _always(DeviceCapability(9, 0)),
    "current_device": _always(torch.device(DEVICE)),
    "supported_dtypes": [torch.bfloat16, torch.float16, torch.float32],
}
vllm.platforms.current_platform = type("Bare", (UnspecifiedPlatform,), _PLATFORM)()

from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
from vllm.model_executor.models import ModelRegistry
from vllm.models.qwen3_5.nvidia import model as qwen
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

from lathe.vllm._trial import Request, describe, make_builder

NAME = "model.layers.0.linear_attn"
QWEN_LAYER = qwen_gdn_linear_attn.QwenGatedDeltaNetAttention

# The option with which Qwen3.5 makes its layers.
QWEN3_5 = {"fused_gdn_gated_rms_norm": qwen._fused_gdn_gated_rms_norm_quant}


def make_config(model: dict[str, Any], drafts: int = 0, **options: Any) -> Any:
    """This also loads vLLM's plug-ins, as any start of it does."""
    # Otherwise vLLM would look at the class in another process.
    ModelRegistry.register_model("Qwen3_5ForCausalLM", qwen.Qwen3_5ForCausalLM)
    if drafts > 0:
        options["speculative_config"] = {"method": "ngram", "num_speculative_tokens": drafts}
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(model))
        config = EngineArgs(
            model=folder, skip_tokenizer_init=True, max_model_len=8192, enable_prefix_caching=True,
            compilation_config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}, **options,
        ).create_engine_config()  # fmt: skip
    config.kernel_config.ir_op_priority.set_default()
    if not distributed.model_parallel_is_initialized():
        with set_current_vllm_config(config), tempfile.TemporaryDirectory() as folder:
            distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            distributed.initialize_model_parallel(1, 1)
        init_workspace_manager(torch.device(DEVICE))
    return config


class Rig:
    def __init__(
        self,
        config: Any,
        slots: int,
        layer_class: Any = QWEN_LAYER,
        model: Any = None,
        **options: Any,
    ) -> None:
        """`model` replaces the config's own, and `options` are those of the layer's constructor."""
        self.takes_positions = layer_class is not QWEN_LAYER
        self.config, self.dtype = config, config.model_config.dtype
        config.compilation_config.static_forward_context.clear()
        with (
            set_current_vllm_config(config),
            set_default_torch_dtype(self.dtype),
            torch.device(DEVICE),
        ):
            self.layer = layer_class(
                model or config.model_config.hf_text_config, config, NAME, **options
            )
        seed_weights(self.layer)
        self.allocate_pages(slots)
        self.builder = make_builder(self.layer, torch.device(DEVICE))

    def allocate_pages(self, slots: int, alignment: int = 16) -> None:
        """A slot's window and state share one padded page."""
        kinds = list(zip(self.layer.get_state_shape(), self.layer.get_state_dtype(), strict=True))
        sizes = [torch.Size(shape).numel() * dtype.itemsize for shape, dtype in kinds]
        padding = 512 + -sum(sizes) % alignment
        self.pages = torch.zeros(slots, sum(sizes) + padding, dtype=torch.uint8, device=DEVICE)
        parts = zip(torch.split(self.pages, [*sizes, padding], 1), kinds, strict=False)
        self.layer.kv_cache = [p.view(dtype).view(-1, *shape) for p, (shape, dtype) in parts]
        for pool, deviation in zip(self.layer.kv_cache, (1, 0.1), strict=False):
            pool.normal_(0, deviation)

    def describe(
        self, requests: Sequence[Request], slots: Sequence[Sequence[int]], spare: Sequence[int] = ()
    ) -> Any:
        table = torch.tensor(slots, dtype=torch.int32, device=DEVICE)
        return describe(self.builder, requests, table, spare)

    def running(self, metadata: Any) -> Any:
        """With None, as in the run by which vLLM measures its memory."""
        # Rigs may share a config, in which vLLM looks a layer up by its name.
        self.config.compilation_config.static_forward_context[NAME] = self.layer
        return set_forward_context(None if metadata is None else {NAME: metadata}, self.config)

    @torch.inference_mode()
    def forward(self, metadata: Any, hidden: Tensor) -> Any:
        with self.running(metadata):
            return self.layer(hidden, None) if self.takes_positions else self.layer(hidden)
