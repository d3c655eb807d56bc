"""What a family of ops gives the benchmark."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

Inputs = dict[str, Tensor]
Call = Callable[[], Sequence[Tensor]]


@dataclass(frozen=True)
class Case:
    op: str
    shape: str
    # As `lathe.bench` takes it, which times the floor.
    problem: dict[str, object]
    make_inputs: Callable[[], Inputs]
    # The outputs in float64, in the order that calls give them.
    reference: Callable[[Inputs], Sequence[Tensor]]
    # Each does what is not timed, and returns what is. One that is missing raises ImportError.
    contenders: dict[str, Callable[[Inputs], Call]]
    # The input that a model's matrix product has just written.
    activation: str = "x"
    # For a step of training, whose floor is that of both passes.
    forward_problem: dict[str, object] | None = None


@dataclass(frozen=True)
class Family:
    shapes: dict[str, list[str]]  # each op's default ones
    make_case: Callable[[str, str, str], Case]  # from op, shape and dtype


def sizes_of(op: str, shape: str, form: str, example: str = "") -> list[int]:
    """`form` is such as ROWSxCOLUMNS."""
    if not re.fullmatch("x".join([r"[1-9]\d*"] * len(form.split("x"))), shape):
        hint = f", such as {example}" if example else ""
        raise ValueError(f"a shape of {op} is {form}{hint}; got {shape!r}")
    return [int(size) for size in shape.split("x")]


def compiled(function: Callable[..., Any]) -> Callable[[], Any]:
    """Gives `function` compiled for one case's shapes, once it is asked for."""

    @cache
    def get() -> Any:
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, dynamic=False)

    return get
