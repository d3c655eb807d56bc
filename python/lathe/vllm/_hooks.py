"""Puts a subclass in the place of one of vLLM's layers."""

from collections.abc import Callable
from typing import Any


def replace_methods(layer_class: Any, **methods: Callable[..., Any]) -> None:
    subclass: Any = type(layer_class.__name__, (layer_class,), {"__module__": __name__, **methods})
    layer_class.register_oot(subclass)
    # That gave it the class's name, but options such as custom_ops=+gemma_rms_norm use this one.
    subclass.name = layer_class.name
