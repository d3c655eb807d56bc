"""Runs a whole vLLM on four layers of Qwen3.5 with seeded weights, and writes what it generates.

example:
  LATHE_PLUGIN=0 python -m bench.engines.whole_vllm plain.json
  LATHE_PLUGIN=1 python -m bench.engines.whole_vllm lathe.json --against plain.json
"""

import argparse
import json
import math
import os
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import lathe

VOCABULARY = 32000
MODEL = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "mamba_ssm_dtype": "float32",
    "num_hidden_layers": 4,
    "vocab_size": VOCABULARY,
}
# Requests, tokens in each prompt, and tokens to generate.
WORKLOADS = {
    "1 request": (1, 128, 256),
    "64 requests": (64, 128, 256),
    "16 prompts of 4,000": (16, 4000, 1),
}


def _seed(model: Any) -> None:
    """vLLM's dummy weights are so small that all tokens tie."""
    torch.manual_seed(0)
    for name, tensor in sorted(model.named_parameters()):
        if tensor.dim() > 1:
            tensor.data.normal_(0, 1 if "embed" in name else tensor.shape[-1] ** -0.5)
        elif name.endswith("A_log"):
            tensor.data.normal_(-3, 0.5)


def _generate(server: Any, prompts: list[list[int]], count: int, **options: Any) -> list[Any]:
    from vllm import SamplingParams

    greedy = SamplingParams(
        temperature=0, max_tokens=count, ignore_eos=True, detokenize=False, **options
    )
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    return list(server.generate(requests, greedy, use_tqdm=False))


def _run(drafts: int, options: dict[str, Any]) -> dict[str, Any]:
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import LLM

    speculation = {"method": "ngram", "num_speculative_tokens": drafts} if drafts else None
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(MODEL))
        server = LLM(
            folder, load_format="dummy", skip_tokenizer_init=True, max_model_len=8192,
            max_num_seqs=64, speculative_config=speculation, **options,
        )  # fmt: skip
    server.apply_model(_seed)
    started, draws = lathe.counters(), random.Random(0)

    def prompts(count: int, length: int) -> list[list[int]]:
        return [draws.choices(range(VOCABULARY), k=length) for _ in range(count)]

    first = [prompt for length in (5, 70, 1500, 3000) for prompt in prompts(8, length)]
    # The second round starts from the checkpoints of the first.
    rounds = (first, [[*prompt, 1, 2] for prompt in first])
    results = [result for each in rounds for result in _generate(server, each, 8, logprobs=20)]
    outputs = [result.outputs[0] for result in results]
    speeds = {}
    for name, (count, length, new) in WORKLOADS.items():
        times = []
        for _ in range(5):
            batch, start = prompts(count, length), time.perf_counter()
            _generate(server, batch, new)
            times.append(time.perf_counter() - start)
        speeds[name] = round(count * (new if new > 1 else length) / min(times))
    now = lathe.counters()
    return {
        "gpu": torch.cuda.get_device_name(),
        "tokens a second": speeds,
        "cached prompt tokens": sum(result.num_cached_tokens for result in results),
        "lathe's launches": now.memory_hits,
        "kernels loaded while serving": now.compiles + now.disk_hits
        - (started.compiles + started.disk_hits),
        "tokens": [list(output.token_ids) for output in outputs],
        "logprobs": [
            [{token: entry.logprob for token, entry in step.items()} for step in output.logprobs]
            for output in outputs
        ],
    }  # fmt: skip


def _compare(tokens: list[list[int]], other: dict[str, Any]) -> dict[str, Any]:
    """Seeded weights give many near ties, so this says how near they were where the runs part."""
    margins = []
    for ours, theirs, steps in zip(tokens, other["tokens"], other["logprobs"], strict=True):
        for token, expected, logprobs in zip(ours, theirs, steps, strict=True):
            if token != expected:
                margins.append(logprobs[str(expected)] - logprobs.get(str(token), -math.inf))
                break
    return {
        "requests": len(tokens),
        "that differ": len(margins),
        "by a logprob of at most": max(margins, default=0),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m bench.engines.whole_vllm",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("output", type=Path)
    parser.add_argument("--against", type=Path, help="another run's output, to compare tokens")
    parser.add_argument("--drafts", type=int, default=0)
    parser.add_argument("--vllm", type=json.loads, default={}, help="more keywords of LLM, in JSON")
    options = parser.parse_args()
    report = _run(options.drafts, options.vllm)
    options.output.write_text(json.dumps(report))
    tokens, _ = report.pop("tokens"), report.pop("logprobs")
    if options.against:
        report |= _compare(tokens, json.loads(options.against.read_bytes()))
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
