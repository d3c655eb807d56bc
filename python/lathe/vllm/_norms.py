"""vLLM's RMSNorms: a provider of its two IR ops, and the classes that those would serve badly."""

from typing import Any

import torch
from torch import Tensor
from vllm import ir
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNormGated
from vllm.platforms import current_platform

from lathe._engines.norm import WHAT, Style, gate_mode_of, serve_norm
from lathe._engines.plugin import Plugin, require_signature
from lathe.vllm._hooks import replace_methods

_PROVIDER = "lathe"
_library = torch.library.Library("lathe_vllm", "DEF")  # type: ignore[no-untyped-call]


def _by_next_provider(op: Any, *values: Any) -> Any:
    names = [name for name in op.get_priority() if name != _PROVIDER]
    providers = (op.impls[name] for name in [*names, "native"])
    return next(p for p in providers if p.supports_args(*values)).impl_fn(*values)


def _define_ops(plugin: Plugin) -> None:
    """These choose between lathe and vLLM, so that compiled graphs do too."""

    def style_for(source: str, weight: Tensor | None) -> Style:
        return Style(source, rounding="once" if weight is None else "twice")

    def norm(out: Tensor, x: Tensor, weight: Tensor | None, eps: float) -> None:
        def theirs(x: Tensor, _: Tensor | None) -> Any:
            return _by_next_provider(ir.ops.rms_norm, x, weight, eps)

        style = style_for("ir.ops.rms_norm", weight)
        serve_norm(plugin, style, theirs, x, None, weight, eps, out)

    def add_norm(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> None:
        def theirs(x: Tensor, residual: Tensor | None) -> Any:
            return _by_next_provider(ir.ops.fused_add_rms_norm, x, residual, weight, eps)

        style = style_for("ir.ops.fused_add_rms_norm", weight)
        results = serve_norm(plugin, style, theirs, x, residual, weight, eps)
        for given, result in zip((x, residual), results, strict=True):
            if result is not given:
                given.copy_(result)

    for function, tensors in (
        (norm, "Tensor(a!) out, Tensor x"),
        (add_norm, "Tensor(a!) x, Tensor(b!) residual"),
    ):
        name = function.__name__
        _library.define(f"{name}({tensors}, Tensor? weight, float eps) -> ()")  # type: ignore[no-untyped-call]
        _library.impl(name, function, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
        torch.library.register_fake(f"lathe_vllm::{name}", lambda *_: None, lib=_library)


def _takes(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    """Gemma's norm gives 1 + weight in fp32, which the compiler fuses with its own code."""
    return variance_size is None and (weight is None or weight.dtype == x.dtype)


def _takes_with_residual(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> bool:
    return _takes(x, weight, epsilon, variance_size) and x_residual.dtype == x.dtype


def _rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    out = x.new_empty(x.shape)
    torch.ops.lathe_vllm.norm(out, x, weight, epsilon)
    return out


def _fused_add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    torch.ops.lathe_vllm.add_norm(x, x_residual, weight, epsilon)
    return x, x_residual


def _provide_ir_ops(plugin: Plugin) -> None:
    """Ahead of the platform's providers, and so behind any that the user names."""
    _define_ops(plugin)
    ir.ops.rms_norm.register_impl(_PROVIDER, supports_args=_takes)(_rms_norm)
    ir.ops.fused_add_rms_norm.register_impl(
        _PROVIDER, supports_args=_takes_with_residual, inplace=True
    )(_fused_add_rms_norm)
    platform_defaults = current_platform.get_default_ir_op_priority

    def defaults(vllm_config: Any) -> Any:
        priority = platform_defaults(vllm_config)
        priority.rms_norm = [_PROVIDER, *priority.rms_norm]
        priority.fused_add_rms_norm = [_PROVIDER, *priority.fused_add_rms_norm]
        return priority

    current_platform.get_default_ir_op_priority = defaults


def install(plugin: Plugin) -> None:
    require_signature(GemmaRMSNorm.forward_cuda, "self x residual")
    require_signature(RMSNormGated.forward_cuda, "self x z")
    require_signature(current_platform.get_default_ir_op_priority, "vllm_config")

    def gemma(self: Any, x: Tensor, residual: Tensor | None = None) -> Any:
        def theirs(x: Tensor, residual: Tensor | None) -> Any:
            return GemmaRMSNorm.forward_cuda(self, x, residual)

        style = Style("GemmaRMSNorm", weight_offset=True, in_place=False)
        return serve_norm(plugin, style, theirs, x, residual, self.weight, self.variance_epsilon)

    def gated(self: Any, x: Tensor, z: Tensor | None = None) -> Any:
        def theirs(x: Tensor, z: Tensor | None) -> Any:
            return RMSNormGated.forward_cuda(self, x, z)

        if z is None or self.group_size is not None or not self.norm_before_gate:
            plugin.decline(
                WHAT, "lathe serves RMSNormGated only with one group and a gate after it"
            )
            return theirs(x, z)
        style = Style("RMSNormGated", gate_mode=gate_mode_of(self.activation))
        return serve_norm(plugin, style, theirs, x, z, self.weight, self.eps)

    _provide_ir_ops(plugin)
    replace_methods(GemmaRMSNorm, forward_cuda=gemma)
    replace_methods(RMSNormGated, forward_cuda=gated)
