"""One delta-rule layer of vLLM or of SGLang, with lathe's plug-in and without."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch

from lathe._engines.plugin import Plugin

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def without_plugin() -> AbstractContextManager[Any]:
    """Meanwhile, every call goes to the engine's own code."""
    return mock.patch.object(Plugin, "admits", lambda *_: False)


def seed_weights(layer: Any) -> None:
    torch.manual_seed(0)
    for tensor in layer.parameters():
        tensor.data.normal_(0, tensor.shape[-1] ** -0.5 if tensor.dim() > 1 else 0.5)
    layer.A_log.data -= 3
    (layer.o_norm if hasattr(layer, "o_norm") else layer.norm).weight.data += 1
