"""The gated delta rule and the causal convolution, for PyTorch tensors and other DLPack arrays.

The keywords are the fields of the C API, which docs/delta.md describes. States are updated in the
buffers that are given. `out` is allocated unless it is given, and returned.
"""

from __future__ import annotations

from typing import Any, Literal, TypeVar, cast

from lathe import _arrays, _inference
from lathe._launchers import launcher_for
from lathe.errors import code_of, nonzero

Array = TypeVar("Array")
GateForm = Literal["log", "linear", "raw"]
HeadMap = Literal["grouped", "cyclic"]

_GATE_FORMS = {"log": 0, "linear": 1, "raw": 2}
_HEAD_MAPS = {"grouped": 0, "cyclic": 1}


def _run_rule(op: str, stream: int | None, q: Any, k: Any, v: Any, out: Any, *rest: Any) -> Any:
    if outputs := _inference.eagerly(op, stream, q, k, v, out, *rest):
        return outputs[0]
    launcher = launcher_for(op, "q", q, stream)
    if out is None:
        _arrays.require_array(op, "v", v)
        heads = max(q.shape[-2:-1], v.shape[-2:-1])
        out = launcher.empty(q, (*v.shape[:-2], *heads, *v.shape[-1:]))
    _inference.run(launcher, op, q, k, v, out, *rest)
    return out


def gated_delta_decode(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None = None,
    beta: Array | None = None,
    *,
    gate_form: GateForm = "log",
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    double_beta: bool = False,
    l2norm: bool = False,
    scale: float | None = None,
    head_map: HeadMap = "grouped",
    cu_seqlens: Array | None = None,
    initial_state: Array | None = None,
    final_state: Array | None = None,
    pool: Array | None = None,
    indices: Array | None = None,
    write_indices: Array | None = None,
    accepted: Array | None = None,
    has_initial_state: Array | None = None,
    first_valid_slot: int = 0,
    out: Array | None = None,
    config: str | None = None,
    stream: int | None = None,
) -> Array:
    """The rule, token by token. q, k and v are [tokens..., heads, size], and a state [heads, V, K].

    The token axes are [sequences], [sequences, length], or [total] with `cu_seqlens`.
    """
    arguments = (
        stream, q, k, v, out, g, beta, A_log, dt_bias, cu_seqlens, initial_state, final_state, pool,
        indices, write_indices, accepted, has_initial_state, first_valid_slot,
        code_of("gate_form", gate_form, _GATE_FORMS), double_beta, l2norm,
        0 if head_map == "grouped" else code_of("head_map", head_map, _HEAD_MAPS),
        0.0 if scale is None else nonzero("scale", scale), config, None, None, None, 0, False, None,
    )  # fmt: skip
    return cast("Array", _run_rule("gated_delta_decode", *arguments))


def gated_delta_prefill(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None = None,
    beta: Array | None = None,
    *,
    gate_form: GateForm = "log",
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    double_beta: bool = False,
    l2norm: bool = False,
    scale: float | None = None,
    head_map: HeadMap = "grouped",
    cu_seqlens: Array | None = None,
    initial_state: Array | None = None,
    final_state: Array | None = None,
    pool: Array | None = None,
    indices: Array | None = None,
    write_indices: Array | None = None,
    has_initial_state: Array | None = None,
    first_valid_slot: int = 0,
    checkpoint_interval: int = 0,
    checkpoint_cu_starts: Array | None = None,
    checkpoints: Array | None = None,
    checkpoint_indices: Array | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
    workspace: Array | None = None,
    config: str | None = None,
    stream: int | None = None,
) -> Array:
    """The same rule in chunks, for token axes [sequences, length], or [total] with `cu_seqlens`."""
    arguments = (
        stream, q, k, v, out, g, beta, A_log, dt_bias, cu_seqlens, initial_state, final_state, pool,
        indices, write_indices, None, has_initial_state, first_valid_slot,
        code_of("gate_form", gate_form, _GATE_FORMS), double_beta, l2norm,
        code_of("head_map", head_map, _HEAD_MAPS),
        0.0 if scale is None else nonzero("scale", scale), config, checkpoint_cu_starts,
        checkpoints, checkpoint_indices, checkpoint_interval, batch_invariant, workspace,
    )  # fmt: skip
    return cast("Array", _run_rule("gated_delta_prefill", *arguments))


def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    silu: bool = False,
    cu_seqlens: Array | None = None,
    initial_state: Array | None = None,
    final_state: Array | None = None,
    pool: Array | None = None,
    indices: Array | None = None,
    write_indices: Array | None = None,
    accepted: Array | None = None,
    has_initial_state: Array | None = None,
    first_valid_slot: int = 0,
    out: Array | None = None,
    config: str | None = None,
    stream: int | None = None,
) -> Array:
    """x is [tokens..., channels], weight [channels, width], and a state [channels, width - 1]."""
    rest = (
        weight, bias, cu_seqlens, initial_state, final_state, pool, indices, write_indices,
        accepted, has_initial_state, first_valid_slot, silu, config,
    )  # fmt: skip
    if outputs := _inference.eagerly("causal_conv1d", stream, x, out, *rest):
        return cast("Array", outputs[0])
    launcher = launcher_for("causal_conv1d", "x", x, stream)
    result = launcher.empty(x) if out is None else out
    _inference.run(launcher, "causal_conv1d", x, result, *rest)
    return cast("Array", result)
