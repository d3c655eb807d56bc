"""The causal convolution, for PyTorch tensors and other DLPack arrays. See docs/delta.md."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

from lathe._launch import launch
from lathe._options import StateOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack

Array = TypeVar("Array")


class ConvOptions(StateOptions, total=False):
    draft_pool: Any
    silu: bool
    out: Any  # allocated by default


def causal_conv1d(
    x: Array, weight: Array, bias: Array | None = None, **options: Unpack[ConvOptions]
) -> Array:
    """The causal convolution of each channel over the tokens.

    x is [tokens..., channels], weight [channels, width], and a state [channels, width - 1].
    """
    arguments: dict[str, Any] = {"x": x, "weight": weight, "bias": bias, **options}
    launch("causal_conv1d", arguments, ("out",))
    out: Array = arguments["out"]
    return out
