"""GPU kernels for language models, compiled for the exact shape.

Importing this touches neither CUDA nor PyTorch.
"""

from lathe import _native
from lathe._nvrtc import register_wheels as _register_wheels
from lathe.errors import ArgumentError, Error
from lathe.norm import layer_norm, layer_norm_backward, rms_norm, rms_norm_backward
from lathe.tools import Counters, bench, configure, counters, doctor, explain, warmup

__version__: str = _native.version
__all__ = [
    "ArgumentError",
    "Counters",
    "Error",
    "bench",
    "configure",
    "counters",
    "doctor",
    "explain",
    "layer_norm",
    "layer_norm_backward",
    "rms_norm",
    "rms_norm_backward",
    "warmup",
]

_register_wheels()
