"""What the gradients of the convolution and of the delta rule have in common."""

from collections.abc import Callable
from typing import Any

from lathe._ops import Arguments, Gradient, names
from lathe.errors import ArgumentError

_ONLY_FOR_SERVING = (
    "pool", "indices", "write_indices", "accepted", "draft_pool", "checkpoints",
    "checkpoint_cu_starts", "checkpoint_indices", "checkpoint_offsets",
)  # fmt: skip


def _adapt(op: str, arguments: Arguments) -> Arguments:
    if given := [name for name in _ONLY_FOR_SERVING if arguments.get(name) is not None]:
        raise ArgumentError(
            f"{op}: {given[0]} has no gradient; give initial_state and final_state, "
            "or call it under torch.no_grad()"
        )
    initial, final = arguments.get("initial_state"), arguments.pop("final_state", None)
    flags = arguments.pop("has_initial_state", None)
    if initial is None:
        # An output takes its shape from an input.
        initial = None if final is None else final.new_zeros(final.shape)
    elif flags is not None:
        initial = initial.masked_fill(flags.view(-1, *[1] * (initial.dim() - 1)) == 0, 0)
    elif final is not None:
        initial = initial.clone()  # they may be one buffer
    arguments["initial_state"] = initial
    return {} if final is None else {"final_state": final}


def _starts_from_zeros(arguments: Arguments) -> list[str]:
    """Tokens in no sequence would otherwise carry garbage into the next layer's gradients."""
    return [] if arguments["cu_seqlens"] is None else ["out"]


def gradient_of(
    inputs: tuple[str, ...],
    compute: Callable[[Arguments, Any, Any, set[str]], Arguments],
    plain: Callable[[], Callable[..., Any]],
) -> Gradient:
    """`compute(kept, dout, dfinal_state, needed)` launches. `plain` gives the op in PyTorch."""

    def compute_plainly(_: str, kept: Arguments, cotangents: Arguments, needed: set[str]) -> Any:
        import torch

        given = {name: kept[name] for name in needed}
        results, pull_back = torch.func.vjp(lambda own: plain()(**kept | own), given)[:2]
        pairs = zip(results, (cotangents["out"], cotangents["final_state"]), strict=True)
        return pull_back(tuple(torch.zeros_like(x) if d is None else d.to(x) for x, d in pairs))[0]

    return Gradient(
        lambda op, _: [name for name in names(op, "input") if name in (*inputs, "cu_seqlens")],
        lambda _, kept, cotangents, needed: compute(
            kept, cotangents["out"], cotangents["final_state"], needed
        ),
        compute_plainly,
        _adapt,
        _starts_from_zeros,
    )
