"""Launches the ops that have no gradient. Their arguments are their C struct's fields, in order."""

import sys
from functools import cache
from typing import Any

from lathe import _native
from lathe._launchers import Launcher, is_tensor, launcher_for

_STATES = (
    "Tensor? cu_seqlens, Tensor? initial_state, Tensor(b!)? final_state, Tensor(c!)? pool, "
    "Tensor? indices, Tensor? write_indices, Tensor? accepted, Tensor? has_initial_state, "
    "int first_valid_slot"
)
_RULE = (
    "Tensor q, Tensor k, Tensor v, Tensor(a!) out, Tensor? g, Tensor? beta, Tensor? A_log, "
    f"Tensor? dt_bias, {_STATES}, int gate_form, bool double_beta, bool l2norm, int head_map, "
    "float scale, str? config, Tensor? checkpoint_cu_starts, Tensor(d!)? checkpoints, "
    "Tensor? checkpoint_indices, int checkpoint_interval, bool batch_invariant, "
    "Tensor(e!)? workspace"
)
_MHC = (
    "Tensor residual, Tensor? x, Tensor? post, Tensor? comb, Tensor? fn, Tensor? base, "
    "Tensor? scale, Tensor? weight, Tensor(a!)? residual_out, Tensor(b!)? post_out, "
    "Tensor(c!)? comb_out, Tensor(d!)? out, float rms_eps, float pre_eps, float sinkhorn_eps, "
    "float norm_eps, float post_mult, int sinkhorn_iters, bool batch_invariant, str? config, "
    "Tensor(e!)? workspace"
)
_SLOTS = "Tensor? slots, int beams, int max_length"
# As torch.ops.lathe has them.
SCHEMAS = {
    "gated_delta_decode": _RULE,
    "gated_delta_prefill": _RULE,
    "causal_conv1d": (
        f"Tensor x, Tensor(a!) out, Tensor weight, Tensor? bias, {_STATES}, bool silu, str? config"
    ),
    **dict.fromkeys(["mhc_pre", "mhc_post", "mhc_fused", "mhc_head"], _MHC),
    "log_softmax_topk": (
        "Tensor logits, Tensor? bias, Tensor(a!) log_probs, Tensor(b!) tokens, "
        "Tensor(c!)? log_sum_exp, int bias_place, str? config, Tensor(d!)? workspace"
    ),
    "beam_reset": (
        f"Tensor(a!) state, {_SLOTS}, Tensor? end_ids, Tensor? max_new_tokens, "
        "Tensor? length_penalty, Tensor? early_stopping, Tensor? diversity_rate, "
        "Tensor? prompt_lengths, bool without_pool, Tensor(b!)? indirection"
    ),
    "beam_step": (
        f"Tensor(a!) state, {_SLOTS}, Tensor logits, Tensor? bias, Tensor? stop, "
        "Tensor(b!)? tokens, Tensor(c!)? parents, Tensor(d!)? log_probs, "
        "Tensor(e!)? cum_log_probs, Tensor(f!)? done, Tensor(g!)? indirection, int bias_place, "
        "str? config, Tensor(h!)? workspace"
    ),
    "beam_finalize": (
        f"Tensor state, {_SLOTS}, Tensor(a!) tokens, Tensor(b!)? log_probs, Tensor(c!)? lengths, "
        "Tensor(d!)? scores, Tensor(e!)? cum_log_probs, Tensor(f!)? counts, int pad_id"
    ),
}
_EAGER = {op: getattr(_native, f"{op}_eager") for op in SCHEMAS}


def eagerly(op: str, *arguments: Any) -> Any:
    """The quick way for plain PyTorch tensors: allocates and returns the outputs. Else None."""
    torch = sys.modules.get("torch")
    if torch is None or torch.compiler.is_dynamo_compiling():
        return None
    return _EAGER[op](*arguments)


@cache
def _outputs(op: str) -> list[int]:
    return [i for i, field in enumerate(SCHEMAS[op].split(",")) if "!" in field]


def launch(launcher: Launcher, op: str, *fields: Any) -> None:
    """Allocates the workspace, if the op has one and it is not given."""
    if SCHEMAS[op].endswith("workspace") and fields[-1] is None:
        size = launcher.call(getattr(_native, f"{op}_workspace_size"), *fields)
        if size > 0:
            fields = (*fields[:-1], launcher.empty(fields[0], (size,), "uint8"))
    launcher.call(getattr(_native, op), *fields)
    launcher.finish(fields[0], *(fields[i] for i in _outputs(op)))


def run(launcher: Launcher, op: str, *fields: Any) -> None:
    if launcher.stream is not None or not is_tensor(fields[0]):
        return launch(launcher, op, *fields)
    import torch

    import lathe._tensors as tensors
    import lathe.torch_ops  # noqa: F401

    # Only tracers and tensor subclasses need the dispatcher, which is slow with this many fields.
    is_plain = not torch.compiler.is_compiling() and all(
        type(field) in (torch.Tensor, torch.nn.Parameter) for field in fields if is_tensor(field)
    )
    if is_plain and torch._C._len_torch_dispatch_stack() == 0 and not torch._C._is_tracing():
        return launch(launcher, op, *fields)
    tensors.refuse_derivatives(op, fields)
    getattr(torch.ops.lathe, op)(*fields)


def call(op: str, *fields: Any) -> None:
    """For PyTorch's tensors on the current stream, with all outputs given."""
    if eagerly(op, None, *fields) is None:
        run(launcher_for(op, "state", fields[0], None), op, *fields)
