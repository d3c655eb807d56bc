"""What a family of ops gives the benchmark."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Family:
    shapes: dict[str, list[str]]  # each op's default ones
    make_case: Callable[[str, str, str], Case]  # from op, shape and dtype
