"""Times transformers' models before and after `lathe.transformers.patch`.

Each has a few layers at the real widths, seeded weights, and few experts and tokens, which no op of
lathe's sees. Run it as `python -m bench.models`.
"""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from lathe.transformers import beam_search, patch

WARM_UPS, ROUNDS = 3, 25
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 512}
_DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 48,
}
_HEADS = {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "intermediate_size": 64,
}
_LATENT = {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "kv_lora_rank": 32,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
}
_CHANNELS = {"linear_num_heads": 2, "linear_head_dim": 32}
_SPARSE = {"q_lora_rank": 32, "index_n_heads": 2}
# The real widths where they are not the config's defaults, and small ones for the emulator.
MODELS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "llama": ({"num_key_value_heads": 8, "intermediate_size": 14336}, _HEADS),
    "gemma3_text": (
        {
            "hidden_size": 5376,
            "head_dim": 128,
            "num_attention_heads": 32,
            "num_key_value_heads": 16,
        },
        _HEADS,
    ),
    "gpt2": ({}, {"num_attention_heads": 4}),
    "qwen3_next": ({"num_experts": 2, **_EXPERTS}, {**_HEADS, **_DELTA}),
    "qwen3_5_text": (
        {"hidden_size": 5120, "linear_num_value_heads": 48, "num_attention_heads": 24},
        {**_HEADS, **_DELTA},
    ),
    "deepseek_v4": (
        {"n_routed_experts": 2, **_EXPERTS},
        {
            "num_attention_heads": 8,
            "head_dim": 128,
            "q_lora_rank": 32,
            "o_lora_rank": 16,
            "index_n_heads": 2,
        },
    ),
    "kimi_linear": (
        {
            "num_experts": 2,
            "num_experts_per_token": 2,
            "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        },
        _LATENT | _CHANNELS,
    ),
    "glm5_next_text": ({"n_routed_experts": 2, **_EXPERTS}, _LATENT | _CHANNELS | _SPARSE),
    "hy_v4": ({"n_routed_experts": 2, **_EXPERTS}, _LATENT | _SPARSE),
}
TRAINED = ("qwen3_5_text", "kimi_linear", "deepseek_v4")


def _causal_model(config: Any) -> Any:
    if config.model_type != "glm5_next_text":
        return transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    # Only the model with a vision tower has logits.
    whole = transformers.AutoConfig.for_model(
        "glm5_next", text_config=config.to_dict(), vision_config={"depth": 0, "out_hidden_size": 64}
    )
    return transformers.AutoModelForImageTextToText.from_config(whole)  # type: ignore[no-untyped-call]


def build(model_type: str, device: str, small: bool = False, vocabulary: int = 1000) -> Any:
    """In fp32, with values that bf16 holds exactly. All experts are used, so no choice can flip."""
    real, reduced = MODELS[model_type]
    options = {**real, **({**reduced, "hidden_size": 64} if small else {})}
    options |= {
        "num_hidden_layers": 4,
        "vocab_size": vocabulary,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.AutoConfig.for_model(model_type, **options)
        model = _causal_model(config).eval()
    for name, tensor in model.named_parameters():
        # Norms and gates start as constants, which would hide a mistake.
        if tensor.dim() == 1 or name.endswith("A_log"):
            tensor.data += 0.2 * torch.randn_like(tensor) - (5 if name.endswith("A_log") else 0)
        tensor.data = tensor.data.bfloat16().float()
    return model


def to_bf16(model: Any) -> Any:
    """As `from_pretrained` would load it: buffers and the hyper-connections stay in fp32."""
    kept = ["_hc.", "hc_head", *["conv1d"] * (model.config.model_type == "glm5_next")]
    for name, tensor in model.named_parameters():
        if not any(part in name for part in kept):
            tensor.data = tensor.data.bfloat16()
    return model


def _milliseconds(*calls: Callable[[], object], rounds: int = ROUNDS) -> list[float]:
    """In turn, since these times are mostly the host's, and its speed drifts."""

    def once(call: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1000

    taken = [[once(call) for call in calls] for _ in range(WARM_UPS + rounds)]
    return [statistics.median(times) for times in zip(*taken[WARM_UPS:], strict=True)]


@torch.no_grad()
def _time(plain: Any, prompt: int) -> list[float]:
    """Prefill plain and patched, and then decode."""
    models = (plain, patch(copy.deepcopy(plain)).model)
    tokens = torch.randint(1000, (1, prompt), device="cuda")
    prefills = [partial(model, tokens, use_cache=True) for model in models]
    # cuDNN's attention plans each new length once, which the model that comes first would pay for.
    cache = prefills[0]().past_key_values
    for _ in range(WARM_UPS + ROUNDS):
        plain(tokens[:, :1], past_key_values=cache, use_cache=True)
    decodes = [
        partial(model, tokens[:, :1], past_key_values=prefill().past_key_values, use_cache=True)
        for model, prefill in zip(models, prefills, strict=True)
    ]
    return _milliseconds(*prefills) + _milliseconds(*decodes)


def _time_training(plain: Any, length: int) -> list[float]:
    """A forward and a backward pass, plain and patched."""
    tokens = torch.randint(1000, (1, length), device="cuda")

    def step(model: Any) -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        model.zero_grad()

    models = (plain.train(), patch(copy.deepcopy(plain)).model)
    return _milliseconds(*(partial(step, model) for model in models), rounds=5)


def _time_beam_search(model: Any) -> list[float]:
    """Of `generate`'s own loop, and of lathe's."""
    tokens = torch.randint(1000, (4, 32), device="cuda")
    search = partial(
        model.generate, tokens, attention_mask=torch.ones_like(tokens), num_beams=4,
        max_new_tokens=32, eos_token_id=None, pad_token_id=0,
    )  # fmt: skip
    return _milliseconds(search, partial(search, custom_generate=beam_search))


def main() -> None:
    print(f"Milliseconds on an {torch.cuda.get_device_name()}.\n")
    print("| Model | Prompt | Prefill | Patched | Decode | Patched |\n|---|--:|--:|--:|--:|--:|")
    for model_type in MODELS:
        model = to_bf16(build(model_type, "cuda"))
        prompt = 960 if model_type == "gpt2" else 2048  # its positions end at 1024
        cells = " | ".join(f"{ms:.2f}" for ms in _time(model, prompt))
        print(f"| `{model_type}` | {prompt} | {cells} |", flush=True)
    print("\n| Model | A step of training on 2048 tokens | Patched |\n|---|--:|--:|")
    for model_type in TRAINED:
        own, ours = _time_training(to_bf16(build(model_type, "cuda")), 2048)
        print(f"| `{model_type}` | {own:.1f} | {ours:.1f} |", flush=True)
    own, ours = _time_beam_search(to_bf16(build("llama", "cuda", vocabulary=128256)))
    print(f"\n32 steps of 4 x 4 beams on llama: {own:.1f}, and with lathe's loop {ours:.1f}")


if __name__ == "__main__":
    main()
