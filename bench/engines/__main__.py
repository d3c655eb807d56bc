"""Times a layer of Qwen3.5-9B's sizes in an engine, with lathe's plug-in and without.

example:
  python -m bench.engines vllm
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from bench.engines import DEVICE, without_plugin
from bench.measure import _microseconds, _stream

# The projections are as narrow as can be, since lathe does not touch them.
MODEL = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "mamba_ssm_dtype": "float32",
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
DRAFTS = 3
CACHED = 100  # tokens that each running request has seen
LAYERS = 8  # with pools of their own, so that no state is still in L2 at its next turn
# The tokens of each request, and whether those are drafts.
CASES = {
    "decode, 1": ([1], False),
    "decode, 16": ([1] * 16, False),
    "decode, 256": ([1] * 256, False),
    "3 drafts, 1": ([DRAFTS + 1], True),
    "3 drafts, 64": ([DRAFTS + 1] * 64, True),
    "63 decode beside 4,096": ([1] * 63 + [4096], False),
    "4 prompts of 2,000, with checkpoints": ([2000] * 4, False),
}
Call = Callable[[], Any]


def _hidden(lengths: list[int]) -> torch.Tensor:
    return torch.randn(sum(lengths), 256, device=DEVICE, dtype=torch.bfloat16)


def _checkpoint(name: str, length: int) -> int:
    return length // 64 * 64 if "checkpoints" in name else 0


def _vllm(name: str) -> Iterator[Call]:
    from bench.engines.vllm_rig import QWEN3_5, Rig, make_config
    from lathe.vllm._trial import Request

    lengths, drafts = CASES[name]
    count, width = len(lengths), DRAFTS + 1 if drafts else 1
    config = make_config(MODEL, width - 1, max_num_seqs=256)
    requests = [Request(n, CACHED, 2 * drafts, _checkpoint(name, n)) for n in lengths]
    slots = torch.arange(1, 1 + count * width).view(count, width).tolist()
    spare = range(1 + count * width, 1 + count * (width + 1))
    for _ in range(LAYERS):
        rig = Rig(config, spare.stop, **QWEN3_5)
        rig.forward(None, _hidden([4]))
        yield partial(rig.forward, rig.describe(requests, slots, spare), _hidden(lengths))


def _sglang(name: str) -> Iterator[Call]:
    from bench.engines.sglang_rig import Rig
    from lathe.sglang._trial import Request

    lengths, drafts = CASES[name]
    count = len(lengths)
    kind = "drafts" if drafts else "decode" if max(lengths) == 1 else "prefill"
    requests = [
        Request(row, n, CACHED, count + row if _checkpoint(name, n) else 0)
        for row, n in enumerate(lengths, 1)
    ]
    for _ in range(LAYERS):
        rig = Rig(MODEL, torch.bfloat16, 2 * count, (DRAFTS + 1) * drafts)
        yield partial(rig.forward, rig.describe(kind, requests), _hidden(lengths))


def _eager_microseconds(calls: list[Call]) -> float:
    times = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in calls:
            call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / len(calls))
    return statistics.median(times)


def _time(calls: list[Call], in_graph: bool) -> float:
    for call in calls:
        call()
    return _microseconds(calls) if in_graph else _eager_microseconds(calls)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m bench.engines",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("engine", choices=["vllm", "sglang"])
    layers = {"vllm": _vllm, "sglang": _sglang}[parser.parse_args().engine]
    if DEVICE != "cuda":
        parser.error("PyTorch sees no GPU")
    os.environ["LATHE_PLUGIN"] = "1"
    print(f"Microseconds on an {torch.cuda.get_device_name()}.\n")
    print("| Batch | The engine | With lathe |\n|---|--:|--:|")
    for name, (lengths, drafts) in CASES.items():
        # The engines capture the steps that have no prompt.
        in_graph = drafts or max(lengths) == 1
        with _stream():
            ours = _time(list(layers(name)), in_graph)
            with without_plugin():
                theirs = _time(list(layers(name)), in_graph)
        print(f"| {name} | {theirs:.1f} | {ours:.1f} |", flush=True)


if __name__ == "__main__":
    main()
