"""Wraps SGLang's functions through its registry of hooks."""

import pkgutil
from collections.abc import Callable
from typing import Any

from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from lathe._engines.plugin import Plugin

# Takes SGLang's function, and then its arguments.
Hook = Callable[..., Any]


def function_at(path: str) -> Callable[..., Any]:
    function: Callable[..., Any] = pkgutil.resolve_name(path)
    return function


def wrap(plugin: Plugin, path: str, hook: Hook) -> None:
    def around(theirs: Callable[..., Any], *values: Any, **keywords: Any) -> Any:
        if not is_batch_invariant_mode_enabled():
            return hook(theirs, *values, **keywords)
        plugin.decline("everything", "deterministic inference is on")
        return theirs(*values, **keywords)

    HookRegistry.register(path, around, HookType.AROUND)
