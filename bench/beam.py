"""A step of beam search. A shape is REQUESTSxBEAMSxVOCABULARY, and the logits are always fp16.

lathe does the whole step. PyTorch only finds the best 2 x BEAMS candidates, and keeps no books.
"""

from functools import partial

import torch
from torch import Tensor

import lathe
from bench.case import Call, Case, Family, Inputs, compiled, sizes_of

# More steps than a benchmark takes.
LENGTH = 256
_SHAPES = {
    "beam_step": [
        "1x4x151936", "8x4x151936", "64x4x151936", "8x4x50257", "64x4x50257", "8x16x151936",
        "4x64x151936",
    ]
}  # fmt: skip


def _candidates(logits: Tensor, cum: Tensor) -> tuple[Tensor, ...]:
    sums = logits.log_softmax(-1, dtype=cum.dtype) + cum[..., None]
    best = sums.flatten(1).topk(2 * cum.shape[1])
    return best.values[:, : cum.shape[1]], best.indices


def _first_sums(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """After a first step on these logits. The second step is the one that is checked."""
    return logits[:, 0].log_softmax(-1, dtype=dtype).topk(logits.shape[1]).values


def _by_lathe(inputs: Inputs) -> Call:
    logits = inputs["logits"]
    requests, beams, vocabulary = logits.shape
    search = lathe.BeamSearch(requests, beams, LENGTH, positions=LENGTH, end_ids=vocabulary // 2)
    search.step(logits)
    return lambda: (search.step(logits).cum_log_probs,)


def _make_case(op: str, shape: str, _dtype: str) -> Case:
    requests, beams, vocabulary = sizes_of(op, shape, "REQUESTSxBEAMSxVOCABULARY")
    fused = compiled(_candidates)

    def make_inputs() -> Inputs:
        logits = 3 * torch.randn(requests, beams, vocabulary, device="cuda", dtype=torch.float16)
        logits[..., vocabulary // 2] = 0
        return {"logits": logits}

    def by_pytorch(compiles: bool, inputs: Inputs) -> Call:
        function = fused() if compiles else _candidates
        cum = _first_sums(inputs["logits"], torch.float32)
        return lambda: function(inputs["logits"], cum)[:1]

    problem = {"op": op, "requests": requests, "beams": beams, "vocabulary": vocabulary}
    return Case(
        op,
        shape,
        {**problem, "dtype": "fp16"},
        make_inputs,
        lambda inputs: _candidates(inputs["logits"], _first_sums(inputs["logits"], torch.float64))[
            :1
        ],
        {
            "lathe": _by_lathe,
            "eager": partial(by_pytorch, False),
            "compile": partial(by_pytorch, True),
        },
        activation="logits",
    )


FAMILY = Family(_SHAPES, _make_case)
