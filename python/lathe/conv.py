"""The causal convolution, for PyTorch tensors and other DLPack arrays. See docs/delta.md."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

from lathe._launch import launch
from lathe._ops import AWKWARD_INPUTS, Arguments
from lathe._options import LaunchOptions, StateOptions
from lathe._row_layouts import is_awkward

if TYPE_CHECKING:
    from typing_extensions import Unpack

Array = TypeVar("Array")


class ConvOptions(StateOptions, total=False):
    draft_pool: Any
    silu: bool
    out: Any  # allocated by default


class ConvBackwardOptions(LaunchOptions, total=False):
    silu: bool
    cu_seqlens: Any
    initial_state: Any
    dfinal_state: Any
    dx: Any  # each gradient is allocated, unless a buffer is given
    dweight: Any
    dbias: Any
    dinitial_state: Any
    workspace: Any  # an array of one axis; allocated by default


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


def causal_conv1d_backward(
    dy: Array,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    **options: Unpack[ConvBackwardOptions],
) -> tuple[Array, Array, Any, Any]:
    """(dx, dweight, dbias, dinitial_state), with None for an input that is absent."""
    arguments: dict[str, Any] = {"x": x, "dy": dy, "weight": weight, "bias": bias, **options}
    wanted = [
        f"d{n}" for n in ("x", "weight", "bias", "initial_state") if arguments.get(n) is not None
    ]
    launch("causal_conv1d_backward", arguments, tuple(wanted))
    return (
        arguments["dx"],
        arguments["dweight"],
        arguments.get("dbias"),
        arguments.get("dinitial_state"),
    )


def _strided_channels(arguments: Arguments) -> list[str]:
    return [name for name in ("x", "dy") if is_awkward(arguments.get(name), 1)]


AWKWARD_INPUTS["causal_conv1d_backward"] = _strided_channels
