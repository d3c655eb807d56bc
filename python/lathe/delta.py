"""The gated delta rule, for PyTorch tensors and other DLPack arrays.

The keywords are the fields of the C API, which docs/delta.md describes. States are updated in the
buffers that are given. `out` is allocated unless it is given, and returned.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypeVar

from lathe._launch import launch
from lathe._options import StateOptions
from lathe.delta_replay import ReplayOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack

Array = TypeVar("Array")


class RuleOptions(StateOptions, total=False):
    gate_form: Literal["log", "linear", "raw", "bounded"]  # "log" by default
    lower_bound: float  # of log alpha, for "bounded"
    A_log: Any
    dt_bias: Any
    double_beta: bool
    l2norm: bool
    scale: float | None  # 1 / sqrt(K) by default
    head_map: Literal["grouped", "cyclic"]  # "grouped" by default
    checkpoint_interval: int
    checkpoint_cu_starts: Any
    checkpoints: Any
    out: Any


class DecodeOptions(RuleOptions, ReplayOptions, total=False):
    draft_pool: Any


class PrefillOptions(RuleOptions, total=False):
    batch_invariant: bool
    workspace: Any  # an array of one axis; allocated by default


def gated_delta_decode(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None = None,
    beta: Array | None = None,
    **options: Unpack[DecodeOptions],
) -> Array:
    """The gated delta rule, token by token.

    q, k and v are [tokens..., heads, size], and a state [heads, V, K].
    The token axes are [sequences], [sequences, length], or [total] with `cu_seqlens`.
    """
    arguments: dict[str, Any] = {"q": q, "k": k, "v": v, "g": g, "beta": beta, **options}
    launch("gated_delta_decode", arguments, ("out",))
    out: Array = arguments["out"]
    return out


def gated_delta_prefill(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None = None,
    beta: Array | None = None,
    **options: Unpack[PrefillOptions],
) -> Array:
    """The rule in chunks, for prompts. Token axes are [sequences, length], or [total] if packed."""
    arguments: dict[str, Any] = {"q": q, "k": k, "v": v, "g": g, "beta": beta, **options}
    launch("gated_delta_prefill", arguments, ("out",))
    out: Array = arguments["out"]
    return out
