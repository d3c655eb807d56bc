"""Puts lathe's ops into a model of Hugging Face's transformers, and takes them out again.

Only the `forward` of some modules changes. Parameters, state dicts and caches stay as they are. A
module still runs its own code off the GPU, and where lathe has no gradient for what is asked.
"""

import logging
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from lathe import _forwards

_log = logging.getLogger(__name__)

MODEL_TYPES = (
    "deepseek_v3", "deepseek_v4", "gemma", "gemma2", "gemma3", "gemma4", "gpt2", "llama", "mistral",
    "mixtral", "qwen2", "qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_moe", "qwen3_next",
)  # fmt: skip


class _Forward(partial[Any]):
    """Marks a module as patched. Unlike a closure, it can be copied and pickled with the model."""


@dataclass
class Patch:
    """What `patch` did. As a context manager, it undoes that at the end."""

    model: torch.nn.Module = field(repr=False)
    replaced: dict[str, str]  # the op for each module's name
    message: str

    def __str__(self) -> str:
        return self.message

    def undo(self) -> None:
        unpatch(self.model)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch(model: torch.nn.Module) -> Patch:
    """Patches the model in place. One that lathe does not know is left whole, with a warning."""
    config: Any = getattr(model, "config", None)
    kind = str(getattr(config, "model_type", type(model).__name__))
    if kind.removesuffix("_text") not in MODEL_TYPES:
        message = f"lathe left this {kind} model as it is. It knows {', '.join(MODEL_TYPES)}."
        _log.warning(message)
        return Patch(model, {}, message)

    unpatch(model)
    replaced, wrapped = {}, 0
    for name, module in model.named_modules():
        found = _forwards.replacement_for(module, config.get_text_config())
        if found is None:
            continue
        # As accelerate does for a model that is spread over devices.
        if "forward" in vars(module):
            wrapped += 1
            continue
        replaced[name], forward = found
        module.forward = _Forward(forward, module)
    counts = ", ".join(f"{count} x {op}" for op, count in Counter(replaced.values()).items())
    message = f"lathe put into this {kind} model: {counts or 'nothing'}."
    if wrapped:
        message += f" It left {wrapped} modules whose forward something else has replaced."
    _log.log(logging.WARNING if wrapped else logging.INFO, message)
    return Patch(model, replaced, message)


def unpatch(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(vars(module).get("forward"), _Forward):
            del module.forward
