"""The fused mHC boundary with its RMSNorm, by lathe and by its peers. A shape is TOKENSxHIDDEN."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import lathe
from bench.case import Case, Family, Inputs, compiled, sizes_of

STREAMS = 4
EPS = 1e-6
SINKHORN_STEPS = 20
_SHAPES = {
    "mhc_fused": [
        f"{tokens}x{hidden}"
        for hidden in (4096, 7168)
        for tokens in (1, 16, 64, 256, 1024, 4096, 16384)
    ]
}


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt()


def boundary(
    residual: Tensor,
    x: Tensor,
    post: Tensor,
    comb: Tensor,
    fn: Tensor,
    base: Tensor,
    scale: Tensor,
    weight: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """In the dtype of `fn`, with the streams and the output rounded to that of `x`."""
    mixed = post[..., None] * x[:, None] + (comb[..., None] * residual[:, :, None]).sum(1)
    stored = mixed.to(x.dtype)
    streams = stored.to(fn.dtype)
    sums = (_unit(streams.flatten(1)) @ fn.T).view(-1, STREAMS + 2, STREAMS)
    logits = sums * torch.cat([scale[:2], scale[2:].expand(STREAMS)])[:, None] + base.view(
        -1, STREAMS
    )
    matrix = logits[:, 2:].softmax(-1) + EPS
    for axis in [1] + [2, 1] * (SINKHORN_STEPS - 1):
        matrix = matrix / (matrix.sum(axis, keepdim=True) + EPS)
    collapsed = ((logits[:, 0, :, None].sigmoid() + EPS) * streams).sum(1).to(x.dtype)
    out = _unit(collapsed.to(fn.dtype)) * weight
    return stored, 2 * logits[:, 1].sigmoid(), matrix, out.to(x.dtype)


def by_sglang(given: Inputs) -> Sequence[Tensor]:
    from sglang.kernels.ops.layernorm.mhc import mhc_fused_post_pre
    from sglang.srt.runtime_context import get_parallel

    inputs = (given[name] for name in ("x", "residual", "post", "comb", "fn", "scale", "base"))
    with get_parallel().override(tp_group=None):
        streams, post, comb, out = mhc_fused_post_pre(
            *inputs, EPS, EPS, EPS, 2.0, SINKHORN_STEPS, norm_weight=given["weight"], norm_eps=EPS
        )
    return streams, post[..., 0], comb, out


def by_tilekernels(given: Inputs) -> Sequence[Tensor]:
    """Its stages that have gradients. It has no norm, so that is PyTorch's."""
    from tile_kernels.modeling.mhc import ops

    x, residual, post, comb = (given[n].unsqueeze(0) for n in ("x", "residual", "post", "comb"))
    streams = ops.mhc_post(x, residual, post[..., None], comb)
    # By default it would add its gradient to that of a following mhc_post.
    sums = ops.mhc_pre_norm_fn(streams, given["fn"], None, EPS, fuse_grad_acc=False)
    pre, post, logits = ops.mhc_pre_split_mixes(
        sums, given["scale"], given["base"], STREAMS, 2.0, EPS
    )
    comb = ops.sinkhorn_normalize(logits, repeat=SINKHORN_STEPS, eps=EPS)
    out = functional.rms_norm(
        ops.mhc_pre_apply_mix(streams, pre), x.shape[-1:], given["weight"], EPS
    )
    # The gradient of an index would be a copy.
    return [result.squeeze(0) for result in (streams, post.squeeze(-1), comb, out)]


def draw(tokens: int, hidden: int, dtype: torch.dtype, device: str = "cuda") -> Inputs:
    normal = partial(torch.randn, device=device)
    rows = STREAMS * (STREAMS + 2)
    return {
        "residual": normal(tokens, STREAMS, hidden, dtype=dtype),
        "x": normal(tokens, hidden, dtype=dtype),
        "post": 2 * normal(tokens, STREAMS).sigmoid(),
        "comb": normal(tokens, STREAMS, STREAMS).softmax(1),
        "fn": 0.05 * normal(rows, STREAMS * hidden),
        "base": 2 * normal(rows),
        "scale": torch.tensor([0.1, 0.1, 0.3], device=device),
        "weight": 1 + 0.2 * normal(hidden, dtype=dtype),
    }


def exact_boundary(inputs: Inputs) -> list[Tensor]:
    """In float64, a few tokens at a time."""
    wide = {name: x.double() if x.dtype == torch.float32 else x for name, x in inputs.items()}
    parts = [torch.split(wide.pop(name), 1024) for name in ("residual", "x", "post", "comb")]
    results = [boundary(*part, **wide) for part in zip(*parts, strict=True)]
    return [torch.cat(outputs).double() for outputs in zip(*results, strict=True)]


def _make_case(op: str, shape: str, dtype: str) -> Case:
    tokens, hidden = sizes_of(op, shape, "TOKENSxHIDDEN")
    fused = compiled(boundary)
    return Case(
        op,
        shape,
        {"op": op, "tokens": tokens, "hidden": hidden, "dtype": dtype},
        partial(draw, tokens, hidden, getattr(torch, dtype)),
        exact_boundary,
        {
            "lathe": lambda inputs: partial(lathe.mhc_fused, *inputs.values()),
            "eager": lambda inputs: partial(boundary, **inputs),
            "compile": lambda inputs: partial(fused(), **inputs),
            "sglang": lambda inputs: partial(by_sglang, inputs),
        },
    )


FAMILY = Family(_SHAPES, _make_case)
