"""GPU kernels for language models, compiled for the exact shape.

Importing this touches neither CUDA nor PyTorch.
"""

from lathe import _native
from lathe._nvrtc import register_wheels as _register_wheels
from lathe.beam import BeamSearch, BeamStep, Hypotheses, log_softmax_topk
from lathe.conv import causal_conv1d, causal_conv1d_backward
from lathe.delta import gated_delta_decode, gated_delta_prefill
from lathe.delta_backward import gated_delta_backward
from lathe.delta_layer import gated_delta_layer
from lathe.delta_replay import gated_delta_advance, gated_delta_flush
from lathe.errors import ArgumentError, Error
from lathe.kernel import Kernel
from lathe.mhc import mhc_fused, mhc_head, mhc_post, mhc_pre
from lathe.mhc_backward import (
    mhc_fused_backward,
    mhc_head_backward,
    mhc_post_backward,
    mhc_pre_backward,
)
from lathe.norm import layer_norm, layer_norm_backward, rms_norm, rms_norm_backward
from lathe.quant import Quantised
from lathe.tools import (
    Counters,
    bench,
    configure,
    counters,
    doctor,
    explain,
    model_manifest,
    prepare,
    warmup,
)

__version__: str = _native.version
__all__ = [
    "ArgumentError",
    "BeamSearch",
    "BeamStep",
    "Counters",
    "Error",
    "Hypotheses",
    "Kernel",
    "Quantised",
    "bench",
    "causal_conv1d",
    "causal_conv1d_backward",
    "configure",
    "counters",
    "doctor",
    "explain",
    "gated_delta_advance",
    "gated_delta_backward",
    "gated_delta_decode",
    "gated_delta_flush",
    "gated_delta_layer",
    "gated_delta_prefill",
    "layer_norm",
    "layer_norm_backward",
    "log_softmax_topk",
    "mhc_fused",
    "mhc_fused_backward",
    "mhc_head",
    "mhc_head_backward",
    "mhc_post",
    "mhc_post_backward",
    "mhc_pre",
    "mhc_pre_backward",
    "model_manifest",
    "prepare",
    "rms_norm",
    "rms_norm_backward",
    "warmup",
]

_register_wheels()
