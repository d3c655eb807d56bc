"""Decodes with a transformers model and lathe's beam search.

python examples/beam_search.py distilbert/distilgpt2 "The history of the lathe"
"""

import sys
from typing import Any

import torch

import lathe


@torch.no_grad()
def generate(
    model: Any, prompts: torch.Tensor, beams: int, length: int, **options: Any
) -> lathe.Hypotheses:
    """`prompts` is [requests, tokens], and `options` are those of `BeamSearch.reset`."""
    requests = len(prompts)
    search = lathe.BeamSearch(requests, beams, length, device=prompts.device, **options)
    # The prompt runs once for each request, not for each beam.
    output = model(prompts, use_cache=True)
    step = search.step(output.logits[:, -1])
    cache = output.past_key_values
    cache.batch_repeat_interleave(beams)
    first_rows = torch.arange(requests, device=prompts.device)[:, None] * beams
    for position in range(1, length):
        # Looking waits for the GPU, and steps after the end change nothing.
        if position % 8 == 0 and step.done.all():
            break
        cache.reorder_cache((first_rows + step.parents).flatten())
        logits = model(step.tokens.view(-1, 1), past_key_values=cache, use_cache=True).logits
        step = search.step(logits.view(requests, beams, -1))
    return search.finalize(results=beams)


def main(name: str, prompt: str) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    model: Any = AutoModelForCausalLM.from_pretrained(name)
    prompts = tokenizer(prompt, return_tensors="pt").input_ids.cuda()
    found = generate(model.cuda(), prompts, 4, 32, end_ids=tokenizer.eos_token_id)
    for tokens, length, score in zip(
        found.tokens[0], found.lengths[0], found.scores[0], strict=True
    ):
        print(f"{score:.3f} {prompt + tokenizer.decode(tokens[:length])!r}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
