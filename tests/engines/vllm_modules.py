"""What vLLM's tests share: a config, and single modules with random weights."""

import torch

from bench.engines.vllm_rig import make_config
from tests.engines import interpreter
from tests.engines.checks import DEVICE, DTYPE, MODEL

# isort: split
from vllm.config import set_current_vllm_config
from vllm.utils.torch_utils import set_default_torch_dtype

config = make_config(MODEL)
interpreter.adapt("vllm.third_party.flash_linear_attention")


def built(module_class, *values, **keywords):
    with set_current_vllm_config(config), set_default_torch_dtype(DTYPE), torch.device(DEVICE):
        module = module_class(*values, **keywords).requires_grad_(False)
    for tensor in module.parameters():
        tensor.normal_()
    return module
