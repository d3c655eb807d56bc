"""SGLang's mHC functions."""

from lathe._engines.mhc import StandIn
from lathe._engines.plugin import Plugin
from lathe.sglang._hooks import function_at, wrap

_PATHS = {
    "mhc_pre": "sglang.kernels.ops.layernorm.mhc.mhc_pre",
    "mhc_post": "sglang.kernels.ops.layernorm.mhc.mhc_post",
    "mhc_fused": "sglang.kernels.ops.layernorm.mhc.mhc_fused_post_pre",
    "mhc_head": "sglang.kernels.ops.layernorm.mhc_head.fused_hc_head",
}


def install(plugin: Plugin) -> None:
    stand_ins = {path: StandIn(plugin, op, function_at(path)) for op, path in _PATHS.items()}
    for path, stand_in in stand_ins.items():
        wrap(plugin, path, stand_in)
