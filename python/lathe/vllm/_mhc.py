"""vLLM's mHC ops."""

from typing import Any

from vllm.model_executor.layers import mhc

from lathe._engines.mhc import StandIn
from lathe._engines.plugin import Plugin
from lathe.vllm._hooks import replace_methods

_CLASSES = {
    "mhc_pre": mhc.MHCPreOp,
    "mhc_post": mhc.MHCPostOp,
    "mhc_fused": mhc.MHCFusedPostPreOp,
    "mhc_head": mhc.HCHeadOp,
}


def _replace(op_class: Any, stand_in: StandIn) -> None:
    def forward_cuda(*values: Any, **keywords: Any) -> Any:
        return stand_in(op_class.forward_cuda, *values, **keywords)

    replace_methods(op_class, forward_cuda=forward_cuda)


def install(plugin: Plugin) -> None:
    stand_ins = {cls: StandIn(plugin, op, cls.forward_cuda) for op, cls in _CLASSES.items()}
    for op_class, stand_in in stand_ins.items():
        _replace(op_class, stand_in)
