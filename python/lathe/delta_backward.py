"""The gradients of the gated delta rule. docs/training.md describes them."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

from lathe._launch import launch
from lathe._ops import AWKWARD_INPUTS, GRADIENTS, Arguments
from lathe._options import LaunchOptions
from lathe._row_layouts import is_awkward
from lathe._sequence_gradients import gradient_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

_INPUTS = ("q", "k", "v", "g", "beta", "A_log", "dt_bias", "initial_state")
_OPTIONS = (
    "cu_seqlens", "gate_form", "double_beta", "l2norm", "head_map", "batch_invariant", "scale",
    "lower_bound",
)  # fmt: skip


class RuleBackwardOptions(LaunchOptions, total=False):
    """Those of the forward call, and these. Each gradient is allocated unless it is given."""

    A_log: Any
    dt_bias: Any
    cu_seqlens: Any
    initial_state: Any
    gate_form: Literal["log", "linear", "raw", "bounded"]
    lower_bound: float
    double_beta: bool
    l2norm: bool
    scale: float | None
    head_map: Literal["grouped", "cyclic"]
    batch_invariant: bool
    dfinal_state: Any
    dq: Any
    dk: Any
    dv: Any
    dg: Any
    dbeta: Any
    dA_log: Any  # these two are in fp32
    ddt_bias: Any
    dinitial_state: Any
    workspace: Any  # an array of one axis; allocated by default


def _launch(arguments: Arguments, wanted: list[str]) -> Arguments:
    launch("gated_delta_backward", arguments, tuple(f"d{name}" for name in wanted))
    return {name: arguments[f"d{name}"] for name in wanted}


def gated_delta_backward(
    dout: Any,
    q: Any,
    k: Any,
    v: Any,
    g: Any = None,
    beta: Any = None,
    **options: Unpack[RuleBackwardOptions],
) -> dict[str, Any]:
    """The gradient of each input of `gated_delta_prefill` that is given, by that input's name.

    Autograd needs no call to this.
    """
    arguments: Arguments = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "dout": dout, **options}
    return _launch(arguments, [name for name in _INPUTS if arguments.get(name) is not None])


def _gradient(kept: Arguments, dout: Any, dfinal: Any, needed: set[str]) -> Arguments:
    q, v = kept["q"], kept["v"]
    if dout is None:
        dout = v.new_zeros(*v.shape[:-2], max(q.shape[-2], v.shape[-2]), v.shape[-1])
    # Strides that are no whole words would take the slow path.
    arguments = {"q": q, "dout": dout.contiguous()}
    arguments |= {name: kept[name] for name in (*_INPUTS, *_OPTIONS)}
    arguments["dfinal_state"] = None if dfinal is None else dfinal.contiguous()
    return _launch(arguments, [name for name in _INPUTS if name in {"q", "k", "v", *needed}])


def _strided_gradients(arguments: Arguments) -> list[str]:
    axes = {"dout": 1, "dfinal_state": 3}
    return [name for name, count in axes.items() if is_awkward(arguments.get(name), count)]


AWKWARD_INPUTS["gated_delta_backward"] = _strided_gradients
GRADIENTS["gated_delta_prefill"] = gradient_of(
    _INPUTS, _gradient, lambda: import_module("lathe._plain_delta").plain_rule
)
