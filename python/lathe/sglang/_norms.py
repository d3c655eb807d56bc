"""SGLang's RMSNorms."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.layernorm import _fp8_static_input_scale
from torch import Tensor

import lathe
from lathe._engines.norm import WHAT, Style, gate_mode_of, serve_norm
from lathe._engines.plugin import Plugin, require_signature
from lathe._engines.quantised import serve_quantised
from lathe.sglang._hooks import function_at, wrap

Forward = Callable[..., Any]

_LAYERS = "sglang.srt.layers.layernorm"
_GATED = "sglang.kernels.ops.attention.fla"


def _plain(
    plugin: Plugin,
    forward: Forward,
    norm: Any,
    x: Tensor,
    residual: Tensor | None = None,
    post_residual_addition: Tensor | None = None,
    quant_linear: Any = None,
) -> Any:
    if _fp8_static_input_scale(quant_linear or norm._quant_linear) is not None:
        # That leads on to the next hook.
        return forward(norm, x, residual, post_residual_addition, quant_linear)
    lacking = {
        "post_residual_addition": post_residual_addition is not None,
        "var_hidden_size": norm.variance_size_override is not None,
        "fp32_residual": norm.fp32_residual,
        "override_orig_dtype": norm.override_orig_dtype is not None,
    }
    if name := next((name for name, is_used in lacking.items() if is_used), None):
        plugin.decline(WHAT, f"lathe does not serve {name}")
        return forward(norm, x, residual, post_residual_addition, quant_linear)
    style = Style("RMSNorm", rounding="twice" if norm.cast_x_before_out_mul else "once")
    theirs = partial(forward, norm)
    return serve_norm(plugin, style, theirs, x, residual, norm.weight, norm.variance_epsilon)


def _quantising(
    plugin: Plugin,
    forward: Forward,
    norm: Any,
    x: Tensor,
    scale: Tensor,
    residual: Tensor | None = None,
    post_residual_addition: Tensor | None = None,
    fp8_dtype: torch.dtype = torch.float8_e4m3fn,
) -> Any:
    if residual is not None and post_residual_addition is not None:
        residual = residual + post_residual_addition

    def theirs(x: Tensor, residual: Any, scale: Tensor) -> Any:
        return forward(norm, x, scale, residual, None, fp8_dtype)

    def ours(x: Tensor, residual: Any, scale: Tensor) -> Any:
        results: Any = lathe.rms_norm(
            x, norm.weight.data, norm.variance_epsilon, residual=residual, residual_out=residual,
            quant="fp8_tensor", given_scale=scale.data,
        )  # fmt: skip
        if residual is None:
            return results.codes, scale, x.dtype
        return (results[0].codes, scale, x.dtype), residual

    if fp8_dtype != torch.float8_e4m3fn or x.dim() < 2:
        return theirs(x, residual, scale)
    inputs = (x, residual, scale)
    return serve_quantised(
        plugin, Style("RMSNorm"), "fp8_tensor", norm.weight, ours, theirs, inputs
    )


def _gemma(
    plugin: Plugin,
    forward: Forward,
    norm: Any,
    x: Tensor,
    residual: Tensor | None = None,
    post_residual_addition: Tensor | None = None,
) -> Any:
    if residual is not None and post_residual_addition is not None:
        residual = residual + post_residual_addition
    style, theirs = Style("GemmaRMSNorm", weight_offset=True), partial(forward, norm)
    return serve_norm(plugin, style, theirs, x, residual, norm.weight, norm.variance_epsilon)


def _gemma3(
    plugin: Plugin, forward: Forward, norm: Any, x: Tensor, residual: Tensor | None = None
) -> Any:
    style, theirs = Style("Gemma3RMSNorm", weight_offset=True), partial(forward, norm)
    return serve_norm(plugin, style, theirs, x, residual, norm.weight, norm.eps)


def _gated(plugin: Plugin, forward: Forward, norm: Any, x: Tensor, z: Tensor | None = None) -> Any:
    if z is None or norm.group_size is not None or not norm.norm_before_gate:
        plugin.decline(WHAT, "lathe serves a gated norm only with one group and a gate after it")
        return forward(norm, x, z)
    style = Style("RMSNormGated", gate_mode=gate_mode_of(norm.activation))
    # Prefill gives x as [tokens * heads, size], and z as [tokens, heads, size].
    rows = x.reshape(z.shape)
    result = serve_norm(plugin, style, partial(forward, norm), rows, z, norm.weight, norm.eps)
    return result.reshape(x.shape)


def _fused_gated(
    plugin: Plugin, forward: Forward, norm: Any, x: Tensor, g: Tensor, *more: Any, **named: Any
) -> Any:
    if more or named:
        plugin.decline(WHAT, "lathe serves FusedRMSNormGated only with x and g")
        return forward(norm, x, g, *more, **named)
    style = Style("FusedRMSNormGated", gate_mode=gate_mode_of(norm.activation))
    return serve_norm(plugin, style, partial(forward, norm), x, g, norm.weight, norm.eps)


_HOOKS: dict[str, tuple[Forward, str]] = {
    f"{_LAYERS}.RMSNorm.forward_cuda": (_plain, "residual post_residual_addition quant_linear"),
    f"{_LAYERS}.RMSNorm.forward_with_per_tensor_quant_fusion": (
        _quantising,
        "scale residual post_residual_addition fp8_dtype",
    ),
    f"{_LAYERS}.GemmaRMSNorm.forward_cuda": (_gemma, "residual post_residual_addition"),
    f"{_LAYERS}.Gemma3RMSNorm.forward_cuda": (_gemma3, "residual"),
    f"{_GATED}.layernorm_gated.RMSNorm.forward_triton": (_gated, "z"),
    f"{_GATED}.fused_norm_gate.FusedRMSNormGated.forward": (
        _fused_gated,
        "g residual prenorm residual_in_fp32",
    ),
}


def install(plugin: Plugin) -> None:
    for path, (_, parameters) in _HOOKS.items():
        require_signature(function_at(path), f"self x {parameters}")
    for path, (hook, _) in _HOOKS.items():
        wrap(plugin, path, partial(hook, plugin))
