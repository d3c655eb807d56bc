"""Gives a module another `forward`, in a way that all that wraps or copies modules can follow.

A `forward` among the module's attributes would be bound to it, and so to its weights, in every copy
that DataParallel makes. So the module gets a subclass of the same name, which calls its stand-in.
"""

from collections.abc import Iterable
from functools import cache, wraps
from types import MethodType
from typing import Any, Protocol

import torch
from torch.nn.modules import module as every_module

Entries = list[dict[str, Any]]


class StandIn(Protocol):
    """A `forward` that uses lathe's ops, and the module's own wherever they cannot serve."""

    @property
    def op(self) -> str:
        """As `Patch.replaced` names it."""

    def __call__(self, module: Any, /, *arguments: Any, **keywords: Any) -> Any: ...

    def entries(self, module: Any, parent: Any, dtype: torch.dtype) -> Entries:
        """For a manifest, given the dtype of the model's activations."""


def _blank(own: Any) -> torch.nn.Module:
    return object.__new__(_subclass_of(own))


@cache
def _subclass_of(own: type[torch.nn.Module]) -> type[torch.nn.Module]:
    @wraps(own.forward)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return self._lathe(self, *arguments, **keywords)

    def reduce(self: Any, _protocol: int) -> tuple[Any, ...]:
        """pickle would look the class up by its name, and find the other."""
        return _blank, (own,), self.__getstate__()

    members = {
        "__module__": own.__module__,
        "__qualname__": own.__qualname__,
        "__reduce_ex__": reduce,
        "forward": forward,
        "_lathe_base": own,
        # For a module that has been given a subclass of this one since, and then unpatched.
        "_lathe": staticmethod(own.forward),
    }
    return type(own.__name__, (own,), members)


def own_class(module: Any) -> Any:
    return vars(type(module)).get("_lathe_base", type(module))


def _bound_name(module: torch.nn.Module) -> str:
    """accelerate puts its own function in `forward`, which calls the one that it found there."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def has_foreign_forward(module: torch.nn.Module) -> bool:
    bound = getattr(module, _bound_name(module))
    return getattr(bound, "__func__", None) is not type(module).forward


def _change_class(module: torch.nn.Module, kind: type[torch.nn.Module]) -> None:
    name = _bound_name(module)
    if name in vars(module) and not has_foreign_forward(module):
        setattr(module, name, MethodType(kind.forward, module))
    module.__class__ = kind


def attach(module: torch.nn.Module, stand_in: StandIn) -> None:
    _change_class(module, _subclass_of(own_class(module)))
    vars(module)["_lathe"] = stand_in


def detach(module: torch.nn.Module) -> None:
    if vars(module).pop("_lathe", None) is not None:
        _change_class(module, own_class(module))


def moves_weights(module: Any) -> bool:
    """Whether accelerate, or a hook like its own, has work to do before the weights are read."""
    hook = vars(module).get("_hf_hook")
    return hook is not None and getattr(hook, "offload", True)


def can_bypass(modules: Iterable[Any]) -> bool:
    """Whether nothing would notice if these modules' work were done without calling them."""
    if every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
        return False
    for module in modules:
        hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks)
        if any(hooks) or moves_weights(module):
            return False
        if "forward" in vars(module) and has_foreign_forward(module):
            return False
    return True
