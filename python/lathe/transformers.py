"""Puts lathe's ops into a model of Hugging Face's transformers, and takes them out again.

Only the `forward` of some modules changes. Parameters, state dicts and caches stay as they are. A
module still runs its own code off the GPU, and where lathe has no gradient for what is asked.
Each kind of module is first tried against its own code, and left alone if the two differ.
"""

import logging
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from lathe import _forwards, _probes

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
    left: dict[str, str] = field(default_factory=dict)  # the reason for each module's name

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
    replaced, left = {}, {}
    objections: dict[Hashable, str | None] = {}
    for name, module in model.named_modules():
        op = _forwards.op_for(module)
        if op is None:
            continue
        # As accelerate does for a model that is spread over devices.
        if "forward" in vars(module):
            left[name] = "something else has replaced its forward"
            continue
        build = _probes.build_of(module)
        if build not in objections:
            objections[build] = _probes.objection(op, module, config)
        if reason := objections[build]:
            left[name] = reason
            continue
        forward = _forwards.forward_for(op, module, config)
        module.forward = _Forward(forward, _forwards.Kernels, module)
        replaced[name] = op
    counts = ", ".join(f"{count} x {op}" for op, count in Counter(replaced.values()).items())
    message = f"lathe put into this {kind} model: {counts or 'nothing'}."
    kinds = Counter((type(model.get_submodule(name)).__name__, why) for name, why in left.items())
    message += "".join(f" It left {n} x {name}: {why}." for (name, why), n in kinds.items())
    _log.log(logging.WARNING if left else logging.INFO, message)
    return Patch(model, replaced, message, left)


def unpatch(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(vars(module).get("forward"), _Forward):
            del module.forward
