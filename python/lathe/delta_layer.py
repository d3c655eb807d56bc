"""A delta-rule layer between its projections, in one call. docs/delta.md describes the keywords."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal

from lathe._options import LaunchOptions
from lathe.conv import causal_conv1d
from lathe.delta import gated_delta_prefill
from lathe.delta_replay import ReplayOptions
from lathe.errors import ArgumentError
from lathe.norm import rms_norm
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
    key_dim: int  # without a pool, if it is not V


_RULE_OPTIONS = (
    "dt_bias", "lower_bound", "cu_seqlens", "double_beta", "head_map", "scale", "batch_invariant",
)  # fmt: skip
_NORM_OPTIONS = ("gate_mode", "rounding", "eps", "batch_invariant")
_OTHER_OPTIONS = ("conv_bias", "key_dim")


def _in_stages(x: Any, z: Any, *inputs: Any) -> Any:
    g, beta, conv_weight, a_log, norm_weight, options = inputs
    for name, value in options.items():
        if value is not None and name not in (*_RULE_OPTIONS, *_NORM_OPTIONS, *_OTHER_OPTIONS):
            raise ArgumentError(f"gated_delta_layer: {name} needs windows and pool")
    rule, norm = (
        {n: options[n] for n in names if n in options} for names in (_RULE_OPTIONS, _NORM_OPTIONS)
    )
    if len(z.shape) != len(x.shape) + 1:
        raise ArgumentError("gated_delta_layer: z must be [tokens..., heads, V]")
    *tokens, heads, size = z.shape
    if len(tokens) != 2 and options.get("cu_seqlens") is None:
        raise ArgumentError(
            "gated_delta_layer: without windows and pool, x must be [sequences, length, channels], "
            "or come with cu_seqlens"
        )
    key_dim = options.get("key_dim") or (g.shape[-1] if len(g.shape) == len(z.shape) else size)
    keys, rest = divmod(x.shape[-1] - heads * size, 2 * key_dim)
    if keys < 1 or rest != 0:
        raise ArgumentError(
            f"gated_delta_layer: x has {x.shape[-1]} channels, which are not {heads} heads of "
            f"{size} after those of q and k of {key_dim}; give key_dim"
        )
    mixed = causal_conv1d(
        x, conv_weight, options.get("conv_bias"), silu=True, cu_seqlens=options.get("cu_seqlens")
    )
    ends = (keys * key_dim, 2 * keys * key_dim)
    # The gradient of each slice would be as large as the whole.
    if hasattr(mixed, "split"):
        q, k, v = mixed.split([ends[0], ends[0], heads * size], -1)
    else:
        q, k, v = (mixed[..., a:b] for a, b in pairwise((0, *ends, None)))
    out = gated_delta_prefill(
        q.reshape(*tokens, keys, key_dim), k.reshape(*tokens, keys, key_dim), v.reshape(z.shape),
        g, beta, A_log=a_log, l2norm=True, **rule,
        gate_form="bounded" if options.get("lower_bound") else "raw",
    )  # fmt: skip
    return rms_norm(out, norm_weight, gate=z, **norm)


def gated_delta_layer(
    x: Any,
    z: Any,
    g: Any,
    beta: Any,
    *,
    conv_weight: Any,
    A_log: Any,
    norm_weight: Any,
    windows: Any = None,
    pool: Any = None,
    **options: Unpack[LayerOptions],
) -> Any:
    """The convolution of the packed rows x, the rule with raw gates, and the norm gated by z.

    It updates `windows` and `pool`, and returns a result like z. Without the two, every sequence
    starts from zeros, and the result has a gradient.
    """
    if windows is None and pool is None:
        return _in_stages(x, z, g, beta, conv_weight, A_log, norm_weight, {**options})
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
