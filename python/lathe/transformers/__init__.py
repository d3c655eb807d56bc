"""Puts lathe's ops into a PyTorch model, such as one of Hugging Face's transformers.

A module is recognised by what it computes: a copy of it is tried on the CPU against lathe's
formulas. Only its `forward` changes, and it still runs its own code wherever lathe cannot serve.
"""

import json
import logging
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from lathe import tools
from lathe.errors import ArgumentError
from lathe.transformers import _attach, _delta, _functions, _hyper, _norms, _twins
from lathe.transformers._generate import beam_search

__all__ = ["Patch", "beam_search", "manifest", "patch", "unpatch"]

_log = logging.getLogger(__name__)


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


def _recognise(module: torch.nn.Module, config: Any) -> _attach.StandIn | None:
    if functions := _functions.recognise(module):
        with suppress(Exception):
            return _delta.whole_layer(module, config, functions)
        return functions
    return _hyper.recognise(module, config) or _norms.recognise(module)


def _verdict(module: torch.nn.Module, config: Any) -> _attach.StandIn | str | None:
    """A stand-in, the reason why there is none, or None for a module of no interest."""
    try:
        with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            return _recognise(module, config)
    except _twins.Objection as objection:
        return str(objection)
    except Exception as error:  # a model's own code may fail in any way
        return f"a trial of it raised {type(error).__name__}: {error}"


def _survey(model: torch.nn.Module) -> tuple[dict[str, _attach.StandIn], dict[str, str]]:
    """The stand-ins, and the reasons for the modules that are left, by the modules' names."""
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    stand_ins: dict[str, _attach.StandIn] = {}
    left = {}
    verdicts: dict[Hashable, _attach.StandIn | str | None] = {}
    configs: dict[str, Any] = {}
    with torch.random.fork_rng(devices=[]):
        for name, module in model.named_modules():
            configs[name] = vars(module).get("config") or configs.get(name.rpartition(".")[0])
            build = _twins.build_of(module)
            if build not in verdicts:
                verdicts[build] = _verdict(module, configs[name])
            verdict = verdicts[build]
            if isinstance(verdict, str):
                # The stand-in of a hyper-connection does its children's work.
                if not isinstance(stand_ins.get(name.rpartition(".")[0]), _hyper.Connection):
                    left[name] = verdict
            elif verdict is not None and _attach.has_foreign_forward(module):
                left[name] = "something else has replaced its forward"
            elif verdict is not None:
                stand_ins[name] = verdict
    return stand_ins, left


def _manifest(
    model: torch.nn.Module, stand_ins: dict[str, _attach.StandIn], dtype: torch.dtype | None
) -> tools.Report:
    if dtype is None:
        sizes: Counter[torch.dtype] = Counter()
        for weight in model.parameters():
            is_real = weight.is_floating_point() and weight.element_size() > 1
            sizes[weight.dtype if is_real else torch.float32] += weight.numel() * is_real
        dtype = max(sizes, key=sizes.__getitem__, default=torch.float32)
    entries = {
        json.dumps(entry, default=str): None
        for name, stand_in in stand_ins.items()
        for entry in stand_in.entries(
            model.get_submodule(name), model.get_submodule(name.rpartition(".")[0]), dtype
        )
    }
    return {"version": 1, "ops": [json.loads(entry) for entry in entries]}


def manifest(model: torch.nn.Module, dtype: torch.dtype | None = None) -> tools.Report:
    """The kernels that the model needs for inference once it is patched. It needs no weights.

    `dtype` is that of the activations, and by default that of most of the parameters.
    """
    return _manifest(model, _survey(model)[0], dtype)


def patch(model: torch.nn.Module, *, prepare: bool = False) -> Patch:
    """Patches the model in place. With `prepare`, its kernels are loaded now on its GPUs."""
    stand_ins, left = _survey(model)
    if prepare:
        needed = _manifest(model, stand_ins, None)
        devices = {weight.device.index for weight in model.parameters() if weight.is_cuda}
        for device in sorted(devices) or [0]:
            tools.prepare(needed, device=device)
    unpatch(model)
    for name, stand_in in stand_ins.items():
        _attach.attach(model.get_submodule(name), stand_in)
    replaced = {name: stand_in.op for name, stand_in in stand_ins.items()}
    counts = ", ".join(f"{count} x {op}" for op, count in Counter(replaced.values()).items())
    message = f"lathe put into this {type(model).__name__}: {counts or 'nothing'}."
    kinds = Counter((type(model.get_submodule(name)).__name__, why) for name, why in left.items())
    message += "".join(f" It left {n} x {name}: {why}." for (name, why), n in kinds.items())
    _log.log(logging.WARNING if left or not replaced else logging.INFO, message)
    return Patch(model, replaced, message, left)


def unpatch(model: torch.nn.Module) -> None:
    """Gives every module its own `forward` back."""
    for module in model.modules():
        _attach.detach(module)
