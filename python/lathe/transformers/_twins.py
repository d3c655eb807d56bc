"""Twins of modules, on which a stand-in is tried against the module's own code.

A twin is a copy on the CPU with seeded weights, so a trial needs no GPU and no real weights, and
leaves the model untouched.
"""

import copy
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from lathe.transformers._attach import own_class

TOLERANCE = 1e-4  # relative; a stand-in and its module differ by rounding in fp32 alone
DIFFERS = "it computes or caches something else than lathe would"
# These are bound to the original.
_WRAPPERS = ("forward", "_old_forward", "_hf_hook", "_compiled_call_impl", "_lathe")


class Objection(Exception):
    """Says why a module is left as it is."""


class Draws:
    """Normal numbers that are the same in each run."""

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32)

    def rows(self, *shape: int) -> Tensor:
        """Two sequences of three tokens. The second is small enough for a norm's eps to count."""
        return torch.stack([self(3, *shape), 1e-3 * self(3, *shape)])


class _Projection(torch.nn.Module):
    """In place of a linear layer, whose weight would be large."""

    def __init__(self, inputs: int, outputs: int, draw: Draws) -> None:
        super().__init__()
        self.columns, self.factors = draw(outputs).argsort() % inputs, draw(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return x[..., self.columns] * self.factors


def twin_of(module: Any, draw: Draws, **children: torch.nn.Module) -> Any:
    """In fp32. `children` take the places of those with their names."""
    if hasattr(module, "in_features"):
        return _Projection(module.in_features, module.out_features, draw)
    twin = object.__new__(own_class(module))
    torch.nn.Module.__init__(twin)
    settings = {
        name: copy.copy(value) if isinstance(value, list | dict | set) else value
        for name, value in vars(module).items()
        if name not in _WRAPPERS
    }
    vars(twin).update(settings | vars(twin), training=False)
    for name, weight in module._parameters.items():
        shape = () if weight is None else weight.shape
        values = draw(*shape) / math.sqrt(math.prod(shape[1:]))
        twin.register_parameter(name, None if weight is None else torch.nn.Parameter(values))
    for name, buffer in module._buffers.items():
        is_constant = buffer is None or buffer.dim() == 0 or not buffer.is_floating_point()
        values = copy.deepcopy(buffer) if is_constant else draw(*buffer.shape)
        twin.register_buffer(name, None if values is None else values.cpu())
    for name, child in module._modules.items():
        twin.add_module(name, children[name] if name in children else twin_of(child, draw))
    return twin


def agree(a: Any, b: Any, tolerance: float = TOLERANCE) -> bool:
    """Tensors are compared for each index of their first axis."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        if a.shape != b.shape or a.dtype != b.dtype:
            return False
        x, y = (t.double().reshape(len(t) if t.dim() and len(t) else 1, -1) for t in (a, b))
        return bool(((x - y).norm(dim=1) <= tolerance * y.norm(dim=1)).all())
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(agree(a[key], b[key]) for key in a)
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(agree, a, b))
    return type(a) is type(b) and bool(a == b)


def require_agreement(
    trials: Callable[[Callable[..., Any]], Iterator[Any]], *forwards: Callable[..., Any]
) -> None:
    """`trials` calls a forward as a model would, and yields whatever a caller could see of that."""
    if not all(agree(*results) for results in zip(*map(trials, forwards), strict=True)):
        raise Objection(DIFFERS)


def build_of(module: torch.nn.Module) -> Hashable:
    """Modules of one build get the same verdict."""
    return tuple(
        (
            own_class(part),
            *((name, t.shape) for name, t in part._parameters.items() if t is not None),
            *((name, t.shape) for name, t in part._buffers.items() if t is not None),
            *(t.item() for t in part.buffers(recurse=False) if t.dim() == 0 and not t.is_meta),
            *(
                (name, repr(value) if isinstance(value, list | tuple) else value)
                for name, value in vars(part).items()
                if isinstance(value, int | float | str | list | tuple | torch.dtype | None)
                or callable(value)
                if name not in ("layer_idx", "training", *_WRAPPERS)
            ),
        )
        for part in module.modules()
    )
