"""A delta-rule layer between its projections, in one call. docs/delta.md describes the keywords."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from lathe._options import LaunchOptions
from lathe.delta_replay import ReplayOptions
from lathe.quant import Format, QuantOptions, launch_for_result

if TYPE_CHECKING:
    from typing_extensions import Unpack


class LayerOptions(LaunchOptions, QuantOptions, ReplayOptions, total=False):
    conv_bias: Any
    dt_bias: Any
    lower_bound: float  # with it, the gates are "bounded"
    cu_seqlens: Any
    indices: Any  # without them, sequence n has slot n
    write_indices: Any
    accepted: Any
    has_initial_state: Any
    first_valid_slot: int
    draft_windows: Any
    draft_pool: Any
    is_prompt: Any  # flags, for prompts among drafts
    checkpoint_offsets: Any
    checkpoint_indices: Any
    double_beta: bool
    head_map: Literal["grouped", "cyclic"]  # "grouped" by default
    scale: float | None  # 1 / sqrt(K) by default
    gate_mode: Literal["silu", "sigmoid"]  # "silu" by default
    rounding: Literal["once", "twice"]
    eps: float  # 1e-6 by default
    quant: Format  # the result is then a `Quantised`
    out: Any
    workspace: Any  # for prompts: an array of one axis, allocated by default


def gated_delta_layer(
    x: Any,
    z: Any,
    g: Any,
    beta: Any,
    *,
    conv_weight: Any,
    A_log: Any,
    norm_weight: Any,
    windows: Any,
    pool: Any,
    **options: Unpack[LayerOptions],
) -> Any:
    """The convolution of the packed rows x, the rule with raw gates, and the norm gated by z.

    It updates `windows` and `pool`, and returns a result like z.
    """
    arguments = {
        "x": x,
        "z": z,
        "g": g,
        "beta": beta,
        "windows": windows,
        "pool": pool,
        "eps": 1e-6,
    }
    arguments |= {"conv_weight": conv_weight, "A_log": A_log, "norm_weight": norm_weight, **options}
    return launch_for_result("gated_delta_layer", arguments)
