"""Beam search on the GPU, and its first stage on its own. docs/beam.md has the rules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from lathe import _native
from lathe._launch import launch
from lathe._options import LaunchOptions
from lathe.errors import ArgumentError

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from typing_extensions import Unpack

Array = TypeVar("Array")
BiasPlace = Literal["before", "after"]
EarlyStopping = bool | Literal["never"]


class TopOptions(LaunchOptions, total=False):
    bias_place: BiasPlace  # "before" by default
    batch_invariant: bool
    log_probs: Any
    tokens: Any
    log_sum_exp: Any  # filled if given
    workspace: Any  # an array of one axis; allocated by default


def log_softmax_topk(
    logits: Array, k: int, bias: Array | None = None, **options: Unpack[TopOptions]
) -> tuple[Array, Array]:
    """Returns each row's k best fp32 log-probabilities, the best first, and their int64 tokens."""
    arguments: dict[str, Any] = {"logits": logits, "k": k, "bias": bias, **options}
    launch("log_softmax_topk", arguments, ("log_probs", "tokens"))
    return arguments["log_probs"], arguments["tokens"]


class BeamStep(NamedTuple):
    """Each is [requests, beams], but for `done`. The next step overwrites them."""

    tokens: Tensor
    parents: Tensor
    log_probs: Tensor
    cum_log_probs: Tensor
    done: Tensor


class Hypotheses(NamedTuple):
    """The best first. `counts` says how many of each request's are real."""

    tokens: Tensor  # [requests, results, max_length]
    log_probs: Tensor
    lengths: Tensor  # [requests, results]
    scores: Tensor
    cum_log_probs: Tensor
    counts: Tensor  # [requests]


class BeamSearch:
    """Owns the state of `slots` searches, as PyTorch tensors. No method waits for the GPU.

    `options` are those of `reset`. All slots start with them, and they are its defaults. With
    `positions`, `indirection` is the KV cache's table [slots, beams, positions], which `reset`
    clears and each step keeps up to date.
    """

    def __init__(
        self,
        slots: int,
        beams: int,
        max_length: int,
        *,
        positions: int = 0,
        device: torch.device | str | int = "cuda",
        **options: Any,
    ) -> None:
        import torch

        from lathe._beam_options import BeamOptions

        words = _native.beam_slot_size(beams, max_length) // 4
        self.beams, self.max_length = beams, max_length
        self.state = torch.empty(slots, words, dtype=torch.int32, device=device)
        self.indirection = self.state.new_zeros(slots, beams, positions) if positions else None
        kinds = [torch.int64, torch.int64, torch.float32, torch.float32]
        self._outputs = BeamStep._make(
            [self.state.new_empty(slots, beams, dtype=kind) for kind in kinds]
            + [self.state.new_empty(slots, dtype=torch.bool)]
        )
        self._options = BeamOptions(slots, max_length, self.state.device, options)
        self.reset()

    def reset(
        self,
        slots: Tensor | Sequence[int] | None = None,
        *,
        end_ids: Tensor | Sequence[int] | int | None = None,
        max_new_tokens: Tensor | Sequence[int] | int | None = None,
        length_penalty: Tensor | Sequence[float] | float | None = None,
        early_stopping: Tensor | Sequence[EarlyStopping] | EarlyStopping | None = None,
        diversity_rate: Tensor | Sequence[float] | float | None = None,
        prompt_lengths: Tensor | Sequence[int] | int | None = None,
        without_pool: bool | None = None,
    ) -> None:
        """Starts new searches in these slots, or in all.

        An option is one value, or one for each slot. `end_ids` is one list, or one for each.
        Those left out are the constructor's. Failing that, a search has no end id, `max_length`
        new tokens, a length penalty of 1, no early stopping, no diversity, no prompt, and a pool.
        """
        chosen = self._options.slots(slots)
        options = self._options.for_slots(
            chosen, end_ids=end_ids, max_new_tokens=max_new_tokens, length_penalty=length_penalty,
            early_stopping=early_stopping, diversity_rate=diversity_rate,
            prompt_lengths=prompt_lengths,
        )  # fmt: skip
        if without_pool is None:
            without_pool = self._options.without_pool
        options.update(without_pool=without_pool, indirection=self.indirection)
        launch("beam_reset", {**self._slots(chosen), **options})

    def step(
        self,
        logits: Tensor,
        slots: Tensor | Sequence[int] | None = None,
        *,
        bias: Tensor | None = None,
        bias_place: BiasPlace = "before",
        stop: Tensor | None = None,
        config: str | None = None,
    ) -> BeamStep:
        """`logits` is [requests, beams, vocabulary]. A first step may leave the beams out."""
        outputs = self._outputs
        # len() of a tensor takes five times as long.
        requests, count = logits.shape[0], self._options.count
        if requests > count:
            raise ArgumentError(
                f"beam_step: there are {requests} requests, for {count} slots; "
                "logits must have the axes [requests, beams, vocabulary]"
            )
        if requests < count:
            outputs = BeamStep._make(output[:requests] for output in outputs)
        tokens, parents, log_probs, cum_log_probs, done = outputs
        # One literal takes a third of the time of merged dicts.
        arguments = {
            "state": self.state, "beams": self.beams, "max_length": self.max_length,
            "tokens": tokens, "parents": parents, "log_probs": log_probs,
            "cum_log_probs": cum_log_probs, "done": done, "indirection": self.indirection,
            "logits": logits,
        }  # fmt: skip
        # Each entry costs time, and most steps have none of these.
        if slots is not None:
            arguments["slots"] = self._options.slots(slots)
        if bias is not None or bias_place != "before":
            arguments.update(bias=bias, bias_place=bias_place)
        if stop is not None or config is not None:
            arguments.update(stop=stop, config=config)
        launch("beam_step", arguments)
        return outputs

    def finalize(
        self, slots: Tensor | Sequence[int] | None = None, *, results: int = 1, pad_id: int = -1
    ) -> Hypotheses:
        """The best finished hypotheses so far, with their end ids and without the prompt."""
        arguments = self._slots(self._options.slots(slots, may_repeat=True))
        arguments.update(results=results, pad_id=pad_id)
        launch("beam_finalize", arguments, Hypotheses._fields)
        return Hypotheses(*(arguments[name] for name in Hypotheses._fields))

    def _slots(self, slots: Tensor | None) -> dict[str, Any]:
        """The arguments that name the searches."""
        return {
            "state": self.state,
            "slots": slots,
            "beams": self.beams,
            "max_length": self.max_length,
        }
