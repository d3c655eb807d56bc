"""The norms in vLLM's own model of Qwen3.5, which have no hook."""

import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor

import lathe
from lathe._engines.norm import WHAT, Style, gate_mode_of, serve_norm
from lathe._engines.plugin import Plugin, require_signature
from lathe._engines.quantised import WHAT as QUANTISED
from lathe._engines.quantised import serve_quantised

_MODULE = "vllm.models.qwen3_5.nvidia.model"


def replace_qwen_norms(plugin: Plugin) -> None:
    """Only once vLLM has imported that model, which it keeps out of its front process."""
    if _MODULE in sys.modules:
        _replace_once(plugin)


@cache
def _replace_once(plugin: Plugin) -> None:
    for what, replace in ((WHAT, _replace), (QUANTISED, _replace_quantising)):
        try:
            replace(plugin, sys.modules[_MODULE])
        except Exception as error:  # another release may differ in any way
            plugin.decline(f"Qwen3.5's {what}", error)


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

    def gated(
        x: Tensor, z: Tensor, out: Tensor, scale: Tensor | None = None, **options: Any
    ) -> None:
        if not options["norm_before_gate"]:
            plugin.decline(WHAT, "lathe serves a gated norm only with the gate after it")
            own_gated(x=x, z=z, out=out, scale=scale, **options)
            return
        shape = (x.shape[0], options["num_v_heads"], options["head_v_dim"])
        heads, gates, weight, eps = x.view(shape), z.view(shape), options["weight"], options["eps"]
        mode = gate_mode_of(options["activation"])
        style = Style("fused_gdn_gated_rms_norm", gate_mode=mode)

        def room_for(rows: Tensor) -> Tensor:
            """A trial has rows of its own."""
            return out if rows is heads else out.new_empty(len(rows), out.shape[1])

        def theirs(x: Tensor, z: Any, scale: Tensor | None = None) -> Tensor:
            result = room_for(x)
            own_gated(x=x.flatten(1), z=z.flatten(1), out=result, scale=scale, **options)
            return result if scale is not None else result.view(x.shape)

        def ours(x: Tensor, z: Tensor, scale: Tensor) -> Any:
            return lathe.rms_norm(
                x, weight.data, eps, gate=z, gate_mode=mode, quant="fp8_tensor", quant_axes=2,
                given_scale=scale.data, codes=room_for(x),
            ).codes  # fmt: skip

        if scale is None:
            serve_norm(plugin, style, theirs, heads, gates, weight, eps, out.view(shape))
        else:
            serve_quantised(
                plugin, style, "fp8_tensor", weight, ours, theirs, (heads, gates, scale)
            )

    model.Qwen3_5RMSNorm.forward, model.fused_gdn_gated_rms_norm = forward, gated


def _replace_quantising(plugin: Plugin, model: Any) -> None:
    own = model.gemma_add_rms_norm_quant
    require_signature(own, "x residual weight eps scale key write_y")
    formats: dict[Any, dict[str, Any]] = {
        model.kFp8StaticTensorSym: {"quant": "fp8_tensor"},
        model.kFp8DynamicTokenSym: {"quant": "fp8_token", "max_floor": 1 / 512},
        model.kFp8Dynamic128Sym: {"quant": "fp8_group"},
        model.kInt8DynamicTokenSym: {"quant": "int8_token"},
        model.kNvfp4Dynamic: {"quant": "nvfp4", "scale_layout": "swizzled"},
    }

    def norm(
        x: Tensor,
        residual: Any,
        weight: Tensor,
        eps: float,
        scale: Any,
        key: Any,
        write_y: bool = False,
    ) -> Any:
        def theirs(x: Tensor, residual: Any, scale: Any) -> Any:
            return own(x, residual, weight, eps, scale, key, write_y)

        def ours(x: Tensor, residual: Any, scale: Any) -> Any:
            options: Any = formats[key] | {"given_scale": scale}
            if options["quant"] == "fp8_group":
                # By columns, with no rows to pad them.
                options["scales"] = x.new_empty(x.shape[1] // 128, len(x), dtype=torch.float32).T
            results: Any = lathe.rms_norm(
                x, weight.data, eps, weight_offset=True, residual=residual, residual_out=residual,
                out=write_y, **options,
            )  # fmt: skip
            return tuple(results if residual is None else results[0])

        if key not in formats:
            plugin.decline(QUANTISED, f"lathe does not know {key}")
            return theirs(x, residual, scale)
        style, quant = Style("gemma_add_rms_norm_quant", weight_offset=True), formats[key]["quant"]
        return serve_quantised(plugin, style, quant, weight, ours, theirs, (x, residual, scale))

    model.gemma_add_rms_norm_quant = norm
