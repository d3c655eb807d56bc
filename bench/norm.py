"""RMSNorm and LayerNorm, by lathe and by its peers. A shape is ROWSxCOLUMNS."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import lathe
from bench.case import Call, Case, Family, Inputs, sizes_of

EPS = 1e-6
_BACKWARD_SHAPES = ["4096x4096", "16384x7168", "262144x128", "8192x4099"]
_SHAPES = {
    "rms_norm": [
        "1x4096",
        "32x7168",
        "512x4096",
        "4096x4096",
        "16384x7168",
        "262144x128",
        "8192x4099",
        "8x131072",
        "2048x65536",
    ],
    "add_rms_norm": ["32x7168", "16384x7168"],
    "add_rms_norm_in_place": ["1x7168", "32x7168", "256x7168"],
    "add_rms_norm_fp8": ["32x7168", "4096x4096", "16384x7168"],
    "layer_norm": ["32768x768", "4096x4096", "8192x4099"],
    "rms_norm_backward": _BACKWARD_SHAPES,
    "layer_norm_backward": _BACKWARD_SHAPES,
}
_ARGUMENTS = {
    "rms_norm": ("x", "weight"),
    "add_rms_norm": ("x", "residual", "weight"),
    "add_rms_norm_in_place": ("x", "residual", "weight"),
    "add_rms_norm_fp8": ("x", "residual", "weight"),
    "layer_norm": ("x", "weight", "bias"),
}

# A library's forward functions, each taking its op's _ARGUMENTS.
Forwards = dict[str, Callable[..., Any]]


def _lathe() -> Forwards:
    def add_rms_norm_fp8(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        result, total = lathe.rms_norm(
            x, weight, EPS, residual=residual, quant="fp8_group", scale_layout="columns"
        )
        return total, result.scales, result.codes

    return {
        "add_rms_norm_fp8": add_rms_norm_fp8,
        "rms_norm": lambda x, w: lathe.rms_norm(x, w, EPS),
        "add_rms_norm": lambda x, r, w: lathe.rms_norm(x, w, EPS, residual=r),
        "add_rms_norm_in_place": lambda x, r, w: lathe.rms_norm(
            x, w, EPS, residual=r, residual_out=r, out=x
        ),
        "layer_norm": lambda x, w, b: lathe.layer_norm(x, w, b, EPS),
    }


def _eager() -> Forwards:
    def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return functional.rms_norm(total, weight.shape, weight, EPS), total

    def add_rms_norm_fp8(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        y, total = add_rms_norm(x, residual, weight)
        groups = y.view(len(y), -1, 128).to(torch.promote_types(y.dtype, torch.float32))
        scales = groups.abs().amax(2).clamp(min=1e-10) / 448
        codes = (groups / scales[..., None]).flatten(1)
        return total, scales, codes if y.dtype == torch.float64 else codes.to(torch.float8_e4m3fn)

    return {
        "add_rms_norm_fp8": add_rms_norm_fp8,
        "rms_norm": lambda x, w: functional.rms_norm(x, w.shape, w, EPS),
        "add_rms_norm": add_rms_norm,
        "add_rms_norm_in_place": add_rms_norm,
        "layer_norm": lambda x, w, b: functional.layer_norm(x, w.shape, w, b, EPS),
    }


def _compiled() -> Forwards:
    torch.compiler.reset()
    # Each backward is replayed many times, which donated buffers do not allow.
    vars(torch)["_functorch"].config.donated_buffer = False
    return {op: torch.compile(f, fullgraph=True, dynamic=False) for op, f in _eager().items()}


def _liger() -> Forwards:
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    # Rounded once, like the others, and with dy left as it is.
    options = (EPS, 0.0, "gemma", False)
    return {
        "rms_norm": lambda x, w: LigerRMSNormFunction.apply(x, w, *options),
        "add_rms_norm": lambda x, r, w: LigerFusedAddRMSNormFunction.apply(x, r, w, *options),
        "layer_norm": lambda x, w, b: LigerLayerNormFunction.apply(x, w, b, EPS),
    }


def _fla() -> Forwards:
    try:
        from fla.modules.norm.layernorm import layer_norm, rms_norm
    except ImportError:  # where older releases have them
        from fla.modules.layernorm import layer_norm, rms_norm

    return {
        "rms_norm": lambda x, w: rms_norm(x, w, None, eps=EPS),
        "add_rms_norm": lambda x, r, w: rms_norm(x, w, None, residual=r, eps=EPS, prenorm=True),
        "layer_norm": lambda x, w, b: layer_norm(x, w, b, eps=EPS),
    }


def _bind(library: Callable[[], Forwards], op: str, inputs: Inputs) -> Call:
    name = op.removesuffix("_backward")
    forward = library()[name]
    arguments = [inputs[argument] for argument in _ARGUMENTS[name]]
    if name.startswith("add_"):
        return partial(forward, *arguments)
    if name == op:
        return lambda: (forward(*arguments),)
    leaves = [argument.detach().requires_grad_() for argument in arguments]
    return partial(torch.autograd.grad, forward(*leaves), leaves, inputs["dy"], retain_graph=True)


def _make_case(op: str, shape: str, dtype: str) -> Case:
    rows, hidden = sizes_of(op, shape, "ROWSxCOLUMNS", example="512x4096")
    names = _ARGUMENTS[op.removesuffix("_backward")] + (("dy",) if op.endswith("_backward") else ())
    normal = partial(torch.randn, device="cuda", dtype=getattr(torch, dtype))

    def make_inputs() -> Inputs:
        return {n: normal(hidden if n in ("weight", "bias") else (rows, hidden)) for n in names}

    def reference(inputs: Inputs) -> Sequence[Tensor]:
        return _bind(_eager, op, {name: tensor.double() for name, tensor in inputs.items()})()

    libraries = {
        "lathe": _lathe,
        "eager": _eager,
        "compile": _compiled,
        "liger": _liger,
        "fla": _fla,
    }
    kernel = op.removeprefix("add_").removesuffix("_fp8").removesuffix("_in_place")
    problem = {"op": kernel, "rows": rows, "hidden": hidden, "dtype": dtype}
    if op.endswith("_fp8"):
        problem["quant"] = "fp8_group"
        del libraries["liger"], libraries["fla"]
    if op.endswith("_in_place"):
        libraries = {"lathe": _lathe}
    return Case(
        op,
        shape,
        {**problem, "residual": op.startswith("add_")},
        make_inputs,
        reference,
        {name: partial(_bind, cache(library), op) for name, library in libraries.items()},
    )


FAMILY = Family(_SHAPES, _make_case)
