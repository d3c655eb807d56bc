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
_PATHS_WITH_NO_COMB = {
    op: f"sglang.kernels.ops.layernorm.hy4_ihc.fused_hy4_ihc_{name}"
    for op, name in zip(_PATHS, ("pre", "post", "post_pre", "head"), strict=True)
}


def install(plugin: Plugin) -> None:
    for paths in (_PATHS, _PATHS_WITH_NO_COMB):
        stand_ins = {
            path: StandIn(plugin, op, function_at(path), has_comb=paths is _PATHS)
            for op, path in paths.items()
        }
        for path, stand_in in stand_ins.items():
            wrap(plugin, path, stand_in)
