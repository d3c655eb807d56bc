"""The norms in vLLM's own model of Qwen3.5, which have no hook."""

import sys
from functools import cache
from typing import Any

from torch import Tensor

from lathe._engines.norm import WHAT, Style, gate_mode_of, serve_norm
from lathe._engines.plugin import Plugin, require_signature

_MODULE = "vllm.models.qwen3_5.nvidia.model"


def replace_qwen_norms(plugin: Plugin) -> None:
    """Only once vLLM has imported that model, which it keeps out of its front process."""
    if _MODULE in sys.modules:
        _replace_once(plugin)


@cache
def _replace_once(plugin: Plugin) -> None:
    try:
        _replace(plugin, sys.modules[_MODULE])
    except Exception as error:  # another release may differ in any way
        plugin.decline(f"Qwen3.5's {WHAT}", error)


def _replace(plugin: Plugin, model: Any) -> None:
    own_forward, own_gated = model.Qwen3_5RMSNorm.forward, model.fused_gdn_gated_rms_norm
    require_signature(own_forward, "self x residual")
    require_signature(
        own_gated, "x z weight out eps num_v_heads head_v_dim norm_before_gate activation scale"
    )

    def forward(self: Any, x: Tensor, residual: Tensor | None = None) -> Any:
        def theirs(x: Tensor, residual: Tensor | None) -> Any:
            return own_forward(self, x, residual)

        style = Style("Qwen3_5RMSNorm", weight_offset=True)
        return serve_norm(plugin, style, theirs, x, residual, self.weight, self.variance_epsilon)

    def gated(x: Tensor, z: Tensor, out: Tensor, **options: Any) -> None:
        if options.get("scale") is not None or not options["norm_before_gate"]:
            plugin.decline(WHAT, "lathe lacks a gated norm that quantises or that gates first")
            own_gated(x=x, z=z, out=out, **options)
            return

        def theirs(x: Tensor, z: Any) -> Tensor:
            result = x.new_empty(x.shape)
            own_gated(x=x.flatten(1), z=z.flatten(1), out=result.flatten(1), **options)
            return result

        shape = (x.shape[0], options["num_v_heads"], options["head_v_dim"])
        x, z, out = x.view(shape), z.view(shape), out.view(shape)
        style = Style("fused_gdn_gated_rms_norm", gate_mode=gate_mode_of(options["activation"]))
        serve_norm(plugin, style, theirs, x, z, options["weight"], options["eps"], out)

    model.Qwen3_5RMSNorm.forward, model.fused_gdn_gated_rms_norm = forward, gated
