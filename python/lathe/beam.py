"""Beam search on the GPU, and its first stage on its own. docs/beam.md has the rules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from lathe import _inference, _native
from lathe.errors import ArgumentError, code_of

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Array = TypeVar("Array")
BiasPlace = Literal["before", "after"]
EarlyStopping = bool | Literal["never"]

_BIAS_PLACES = {"before": 0, "after": 1}
_MAX_K = 256


def log_softmax_topk(
    logits: Array,
    k: int,
    bias: Array | None = None,
    *,
    bias_place: BiasPlace = "before",
    log_probs: Array | None = None,
    tokens: Array | None = None,
    log_sum_exp: Array | None = None,
    workspace: Array | None = None,
    config: str | None = None,
    stream: int | None = None,
) -> tuple[Array, Array]:
    """Returns each row's k best fp32 log-probabilities, the best first, and their int64 tokens."""
    op = "log_softmax_topk"
    framework = _inference.framework_of(op, "logits", logits)
    if not isinstance(k, int) or not 1 <= k <= _MAX_K:
        raise ArgumentError(f"{op}: k must be an int from 1 to {_MAX_K}, got {k!r}")
    shape = (*logits.shape[:-1], k)  # type: ignore[attr-defined]
    if log_probs is not None and log_probs.shape[-1:] != (k,):  # type: ignore[attr-defined]
        raise ArgumentError(f"{op}: log_probs must have k = {k} elements in each row")
    outputs = (
        framework.empty(logits, shape, "float32") if log_probs is None else log_probs,
        framework.empty(logits, shape, "int64") if tokens is None else tokens,
    )
    place = code_of("bias_place", bias_place, _BIAS_PLACES)
    _inference.call(
        op, "logits", stream, logits, bias, *outputs, log_sum_exp, place, config, workspace
    )
    return outputs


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

    `options` are those of `reset`, which all slots start with. With `positions`, `indirection` is
    the KV cache's table [slots, beams, positions], and each step keeps it up to date.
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

        words = _native.beam_slot_size(beams, max_length) // 4
        self.beams, self.max_length = beams, max_length
        self.state = torch.empty(slots, words, dtype=torch.int32, device=device)
        self.indirection = self.state.new_zeros(slots, beams, positions) if positions else None
        kinds = [torch.int64, torch.int64, torch.float32, torch.float32]
        self._outputs = BeamStep._make(
            [self.state.new_empty(slots, beams, dtype=kind) for kind in kinds]
            + [self.state.new_empty(slots, dtype=torch.bool)]
        )
        self.reset(**options)

    def _on_device(self, value: Any, dtype: str, *shape: int) -> Any:
        import torch

        tensor = torch.as_tensor(value, dtype=getattr(torch, dtype), device=self.state.device)
        return tensor.expand(*shape) if tensor.dim() < len(shape) else tensor

    def _slots(self, slots: Tensor | Sequence[int] | None) -> Any:
        is_given = slots is None or hasattr(slots, "dtype")
        return slots if is_given else self._on_device(slots, "int64")

    def reset(
        self,
        slots: Tensor | Sequence[int] | None = None,
        *,
        end_ids: Tensor | Sequence[int] | int | None = None,
        max_new_tokens: Tensor | Sequence[int] | int | None = None,
        length_penalty: Tensor | Sequence[float] | float = 1.0,
        early_stopping: Tensor | Sequence[EarlyStopping] | EarlyStopping = False,
        diversity_rate: Tensor | Sequence[float] | float = 0.0,
        prompt_lengths: Tensor | Sequence[int] | int = 0,
        without_pool: bool = False,
        pool: bool = True,
    ) -> None:
        """Starts new searches in these slots, or in all.

        An option is one value, or one for each slot. `end_ids` is one list, or one for each.
        `pool=False` means `without_pool=True`.
        """
        chosen = self._slots(slots)
        count = len(self.state if chosen is None else chosen)
        ends = None
        if end_ids is not None:
            ends = self._on_device(
                [end_ids] if isinstance(end_ids, int) else end_ids, "int64", count, -1
            )
        limit = self.max_length if max_new_tokens is None else max_new_tokens
        if isinstance(limit, int) and not 1 <= limit <= self.max_length:
            raise ArgumentError(f"max_new_tokens must be from 1 to {self.max_length}, got {limit}")
        _inference.call(
            "beam_reset", "state", None, self.state, chosen, self.beams, self.max_length, ends,
            self._on_device(limit, "int64", count),
            self._on_device(length_penalty, "float32", count),
            self._on_device(_stopping_codes(early_stopping), "int64", count),
            self._on_device(diversity_rate, "float32", count),
            self._on_device(prompt_lengths, "int64", count), without_pool or not pool,
        )  # fmt: skip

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
        if len(logits) > len(self.state):
            raise ArgumentError(
                f"beam_step: there are {len(logits)} requests, for {len(self.state)} slots; "
                "logits must have the axes [requests, beams, vocabulary]"
            )
        if len(logits) < len(self.state):
            outputs = BeamStep._make(output[: len(logits)] for output in outputs)
        _inference.call(
            "beam_step", "state", None, self.state, self._slots(slots), self.beams, self.max_length,
            logits, bias, stop, *outputs, self.indirection,
            code_of("bias_place", bias_place, _BIAS_PLACES), config, None,
        )  # fmt: skip
        return outputs

    def finalize(
        self, slots: Tensor | Sequence[int] | None = None, *, results: int = 1, pad_id: int = -1
    ) -> Hypotheses:
        """The best finished hypotheses so far, with their end ids and without the prompt."""
        chosen = self._slots(slots)
        count = len(self.state if chosen is None else chosen)
        if not 1 <= results <= self.beams:
            raise ArgumentError(f"results must be from 1 to {self.beams}, got {results}")
        integers, reals = self._outputs.tokens.new_empty, self._outputs.log_probs.new_empty
        found = Hypotheses(
            integers(count, results, self.max_length), reals(count, results, self.max_length),
            integers(count, results), reals(count, results), reals(count, results), integers(count),
        )  # fmt: skip
        _inference.call(
            "beam_finalize", "state", None, self.state, chosen, self.beams, self.max_length, *found,
            pad_id,
        )  # fmt: skip
        return found


def _stopping_codes(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_stopping_codes(item) for item in value]
    if isinstance(value, bool) or hasattr(value, "dtype"):
        return value
    if value != "never":
        raise ArgumentError(f"early_stopping must be True, False or 'never', got {value!r}")
    return 2
