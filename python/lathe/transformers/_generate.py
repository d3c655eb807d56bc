"""lathe's beam search as the loop of transformers' `generate`."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from lathe import nn
from lathe.beam import BeamSearch, BeamStep, Hypotheses

_MOST_BEAMS = 512  # with more, some cards lack the shared memory
_MOST_END_IDS = 16
_MOST_TOKENS = 1 << 20


def _end_ids(criteria: Any) -> list[int]:
    ends = (criterion for criterion in criteria if hasattr(criterion, "eos_token_id"))
    return [token for criterion in ends for token in criterion.eos_token_id.flatten().tolist()]


def _serves(model: Any, input_ids: Tensor, criteria: Any, config: Any) -> bool:
    from transformers.generation.stopping_criteria import EosTokenCriteria, MaxLengthCriteria
    from transformers.generation.utils import GenerationMixin

    known = (MaxLengthCriteria, EosTokenCriteria)
    return bool(
        config.get_generation_mode() == "beam_search"
        and type(model)._beam_search is GenerationMixin._beam_search
        and nn._are_plain(input_ids)
        and input_ids.dim() == 2
        and all(type(criterion) in known for criterion in criteria)
        and criteria.max_length == config.max_length
        and 0 < config.max_length - input_ids.shape[1] <= _MOST_TOKENS
        and config.num_beams <= _MOST_BEAMS
        and len(_end_ids(criteria)) <= _MOST_END_IDS
        and not (config.output_attentions or config.output_hidden_states or config.low_memory)
    )


def _reorder_cache(model: Any, rows: Tensor, keywords: dict[str, Any]) -> Any:
    from transformers.generation.utils import ALL_CACHE_NAMES

    name = next((name for name in ALL_CACHE_NAMES if name in keywords), None)
    if name is None:
        return None
    if hasattr(model, "_reorder_cache"):
        keywords[name] = model._reorder_cache(keywords[name], rows)
    else:
        keywords[name].reorder_cache(rows)
    return keywords[name]


def _step_by_scores(search: BeamSearch, scores: Tensor) -> BeamStep:
    """Processed scores must not be normalised again, so they are the bias of logits of zero."""
    vocabulary = scores.shape[-1]
    zeros = scores.new_zeros(vocabulary).expand_as(scores)
    step = search.step(zeros, bias=scores + math.log(vocabulary), bias_place="after")
    # The processors still see a finished request's beams, which must go on with allowed tokens.
    tokens = torch.where(step.cum_log_probs.isinf(), scores.argmax(-1), step.tokens)
    return step._replace(tokens=tokens)


def _beam_indices(found: Hypotheses, history: list[Tensor], longest: int) -> Tensor:
    """For each token of a result, the row of the batch whose logits it was chosen from."""
    steps = torch.stack(history).permute(2, 0, 3, 1).tolist()  # [requests, steps, beams, 2]
    rows = []
    for request, (results, lengths) in enumerate(
        zip(found.tokens.tolist(), found.lengths.tolist(), strict=True)
    ):
        for tokens, length in zip(results, lengths, strict=True):
            beams = [0]
            for token, step in zip(tokens[: max(length - 1, 0)], steps[request], strict=False):
                beams.append(step.index([beams[-1], token]))
            first_row = request * len(steps[request][0])
            rows.append([first_row + beam for beam in beams[:length]] + [-1] * (longest - length))
    return torch.tensor(rows, dtype=torch.int32, device=found.tokens.device)


def _as_output(model: Any, cache: Any, **fields: Any) -> Any:
    from transformers.generation import utils

    kind: Any = utils.GenerateBeamDecoderOnlyOutput
    if model.config.is_encoder_decoder:
        kind = utils.GenerateBeamEncoderDecoderOutput
    names = {field.name for field in dataclasses.fields(kind)}
    return kind(**fields, **{"cache" if "cache" in names else "past_key_values": cache})


def _search(
    model: Any, prompts: Tensor, processors: Any, criteria: Any, config: Any, keywords: Any
) -> Any:
    beams, device = config.num_beams, prompts.device
    requests, results = len(prompts) // beams, config.num_return_sequences
    search = BeamSearch(
        requests, beams, config.max_length - prompts.shape[1], device=device,
        end_ids=_end_ids(criteria), length_penalty=config.length_penalty,
        early_stopping=config.early_stopping,
    )  # fmt: skip
    first_rows = torch.arange(0, len(prompts), beams, device=device)[:, None]
    is_detailed = config.return_dict_in_generate
    keeps_scores = is_detailed and config.output_scores
    keeps_logits = is_detailed and config.output_logits
    history, all_scores, all_logits = [], [], []

    sequences, outputs = prompts, model._prefill(prompts, config, keywords)
    while True:
        keywords = model._update_model_kwargs_for_generation(
            outputs, keywords, is_encoder_decoder=model.config.is_encoder_decoder
        )
        logits = outputs.logits[:, -1].to(device)
        del outputs
        if keeps_logits:
            all_logits.append(logits.to(torch.float32, copy=True))
        if processors or keeps_scores:
            scores = processors(sequences, logits.float().log_softmax(-1))
            all_scores += [scores] if keeps_scores else []
        if processors:
            step = _step_by_scores(search, scores.unflatten(0, (requests, beams)))
        else:
            logits = logits.float() if logits.dtype == torch.float64 else logits
            step = search.step(logits.unflatten(0, (requests, beams)))
        if is_detailed:
            history.append(torch.stack([step.parents, step.tokens]))
        rows = (first_rows + step.parents).flatten()
        sequences = torch.cat([sequences[rows], step.tokens.view(-1, 1)], 1)
        cache = _reorder_cache(model, rows, keywords)
        if step.done.all():
            break
        length = 1 if keywords["use_cache"] else None
        inputs = model.prepare_inputs_for_generation(
            sequences, next_sequence_length=length, **keywords
        )
        outputs = model(**inputs, return_dict=True)

    # As in transformers' own loop, a pad id of 0 counts as none.
    ends = config._eos_token_tensor
    pad_id = -1 if ends is None else int(config._pad_token_tensor or ends[0])
    found = search.finalize(results=results, pad_id=pad_id)
    longest = int(found.lengths.max())
    starts = prompts[::beams].repeat_interleave(results, 0)
    sequences = torch.cat([starts, found.tokens.flatten(0, 1)[:, :longest]], 1)
    if not is_detailed:
        return sequences
    return _as_output(
        model,
        cache,
        sequences=sequences,
        sequences_scores=found.scores.flatten() if keeps_scores else None,
        scores=tuple(all_scores) if keeps_scores else None,
        logits=tuple(all_logits) if keeps_logits else None,
        beam_indices=_beam_indices(found, history, longest),
    )


def beam_search(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Any:
    """For `model.generate(num_beams=4, custom_generate=beam_search)`, with `generate`'s results.

    What lathe cannot serve, such as sampling or other stopping criteria, runs transformers' loop.
    """
    from transformers.generation.utils import GENERATION_MODES_MAPPING

    given = (model, input_ids, logits_processor, stopping_criteria, generation_config)
    # Under FSDP, all ranks must take as many steps. generate() tells its own loops alone.
    defaults = model._extract_generation_mode_kwargs(None, {}, None, None, None)
    if not defaults["synced_gpus"] and _serves(model, input_ids, *given[3:]):
        return _search(*given, model_kwargs)
    loop = getattr(type(model), GENERATION_MODES_MAPPING[generation_config.get_generation_mode()])
    return loop(*given, **defaults, **model_kwargs)
