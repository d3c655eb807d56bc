"""Decodes with a transformers model and lathe's beam search.

python examples/beam_search.py HuggingFaceTB/SmolLM2-135M-Instruct "The history of the lathe"
"""

import sys
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

import lathe.transformers


def main(name: str, prompt: str, device: str = "cuda") -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    model: Any = AutoModelForCausalLM.from_pretrained(name)
    found = model.to(device).generate(
        **tokenizer(prompt, return_tensors="pt").to(device),
        num_beams=4,
        num_return_sequences=4,
        max_new_tokens=16,
        custom_generate=lathe.transformers.beam_search,
    )
    for text in tokenizer.batch_decode(found, skip_special_tokens=True):
        print(repr(text))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
