"""What the stand-ins of whole layers and of transformers' functions have in common."""

import inspect
import logging
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lathe import conv, delta, delta_layer, mhc, nn, tools
from lathe._tensors import needs_gradient
from lathe.transformers._attach import Entries, own_class

_log = logging.getLogger("lathe.transformers")

# Models hand these down to every layer, and they mean nothing to the layers that lathe serves.
_INERT_KEYWORDS = frozenset({
    "cache_position", "input_ids", "num_items_in_batch", "output_attentions",
    "output_hidden_states", "output_router_logits", "position_ids", "return_dict", "use_cache",
})  # fmt: skip
# These all describe the same packed documents, and lathe reads the first.
PACKING_KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


class Kernels:
    """The ops in a patched model. A trial puts `PlainOps` in their place."""

    causal_conv1d = staticmethod(conv.causal_conv1d)
    gated_delta_decode = staticmethod(delta.gated_delta_decode)
    gated_delta_prefill = staticmethod(delta.gated_delta_prefill)
    gated_delta_layer = staticmethod(delta_layer.gated_delta_layer)
    mhc_pre = staticmethod(mhc.mhc_pre)
    mhc_post = staticmethod(mhc.mhc_post)
    mhc_fused = staticmethod(mhc.mhc_fused)
    mhc_head = staticmethod(mhc.mhc_head)

    @staticmethod
    def serves(x: Any, *others: Any) -> bool:
        """Gradients are as precise as 16 bits, which is too little for a model in fp32."""
        if not nn._are_plain(x, *others) or x.dtype == torch.float64 or x.numel() == 0:
            return False
        return is_half_precision(x) or not needs_gradient((x, *others))


def is_half_precision(x: Tensor) -> bool:
    """Whether a layer's products give 16 bits for this input."""
    return x.element_size() == 2 or torch.is_autocast_enabled(x.device.type)


def require_kernels(entries: Entries, target: str = "sm_90") -> None:
    """Raises for sizes past the ops' limits, which a layer could not learn in time as it runs."""
    for entry in entries:
        tools.explain(**entry, target=target, plan_only=True)


def keywords_of(module: torch.nn.Module) -> tuple[str, ...]:
    """The names of the parameters that follow the input in its own `forward`."""
    parameters = [*inspect.signature(own_class(module).forward).parameters.values()][2:]
    return tuple(p.name for p in parameters if p.kind is not p.VAR_KEYWORD)


@cache
def _report_keyword(name: str) -> None:
    _log.warning(f"lathe does not know {name}=, so a layer runs its own code with it.")


def knows(keywords: dict[str, Any], known: tuple[str, ...] = ()) -> bool:
    """Any other keyword may change the result."""
    for name, value in keywords.items():
        if value is not None and name not in known and name not in _INERT_KEYWORDS:
            if not torch.compiler.is_compiling():
                _report_keyword(name)
            return False
    return True
