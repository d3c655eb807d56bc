"""The causal convolution, for PyTorch tensors and other DLPack arrays. See docs/delta.md."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from lathe._launch import launch
from lathe._ops import AWKWARD_INPUTS, GRADIENTS, Arguments
from lathe._options import LaunchOptions, StateOptions
from lathe._row_layouts import is_awkward
from lathe._sequence_gradients import gradient_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

Array = TypeVar("Array")
_INPUTS = ("x", "weight", "bias", "initial_state")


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
    wanted = [f"d{n}" for n in _INPUTS if arguments.get(n) is not None]
    launch("causal_conv1d_backward", arguments, tuple(wanted))
    return (
        arguments["dx"],
        arguments["dweight"],
        arguments.get("dbias"),
        arguments.get("dinitial_state"),
    )


def _gradient(kept: Arguments, dy: Any, dfinal: Any, needed: set[str]) -> Arguments:
    x = kept["x"]
    arguments = {"x": x, "dy": x.new_zeros(x.shape) if dy is None else dy, "dfinal_state": dfinal}
    arguments |= {name: kept[name] for name in (*_INPUTS, "cu_seqlens", "silu")}
    # The two parameters' gradients come together.
    parameters = {name for name in ("weight", "bias") if kept[name] is not None}
    wanted = [n for n in _INPUTS if n in needed or (n in parameters and needed & parameters)]
    launch("causal_conv1d_backward", arguments, tuple(f"d{name}" for name in wanted))
    return {name: arguments[f"d{name}"] for name in wanted}


def _strided_channels(arguments: Arguments) -> list[str]:
    return [name for name in ("x", "dy") if is_awkward(arguments.get(name), 1)]


AWKWARD_INPUTS["causal_conv1d_backward"] = _strided_channels
GRADIENTS["causal_conv1d"] = gradient_of(
    _INPUTS, _gradient, lambda: import_module("lathe._plain_delta").plain_conv
)
