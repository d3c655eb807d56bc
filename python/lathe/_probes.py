"""Checks that lathe's `forward` for a module does what its own does, in whichever release.

Both run on a twin of the module: a copy on the CPU with seeded fp32 weights, and with cheap
stand-ins for the submodules that both merely call. The model itself is not touched.
"""

import inspect
import math
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from lathe import _forwards
from lathe._plain_ops import PlainOps

_TOLERANCE = 1e-4  # relative; the two differ by rounding in fp32 alone
_WRAPPERS = ("forward", "_hf_hook", "_compiled_call_impl")  # they are bound to the original


class _Draws:
    """Normal numbers that are the same in each run, and leave PyTorch's generator alone."""

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32)

    def rows(self, *shape: int) -> Tensor:
        """Two sequences of three tokens. The second is small enough for a norm's eps to count."""
        return torch.stack([self(3, *shape), 1e-3 * self(3, *shape)])


class _Projection(torch.nn.Module):
    def __init__(self, inputs: int, outputs: int, draw: _Draws) -> None:
        super().__init__()
        self.columns, self.factors = draw(outputs).argsort() % inputs, draw(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return x[..., self.columns] * self.factors


class _Sublayer(torch.nn.Module):
    """Attention or an MLP. It keeps the keywords that it is given."""

    def __init__(self, own: torch.nn.Module, gives_pair: bool) -> None:
        super().__init__()
        self.keywords, self.gives_pair = _forwards.keywords_of(own), gives_pair
        self.given: dict[str, Any] = {}

    def forward(self, hidden_states: Tensor, **keywords: Any) -> Any:
        self.given = keywords
        out = hidden_states.flip(-1).tanh()
        return (out, None) if self.gives_pair else out


def _twin(module: Any, draw: _Draws) -> Any:
    if hasattr(module, "in_features"):
        return _Projection(module.in_features, module.out_features, draw)
    twin = object.__new__(type(module))
    torch.nn.Module.__init__(twin)
    settings = {name: value for name, value in vars(module).items() if name not in _WRAPPERS}
    vars(twin).update(settings | vars(twin), training=False)
    for name, weight in module._parameters.items():
        shape = () if weight is None else weight.shape
        values = draw(*shape) / math.sqrt(math.prod(shape[1:]))
        twin.register_parameter(name, None if weight is None else torch.nn.Parameter(values))
    for name, buffer in module.named_buffers(recurse=False):
        twin.register_buffer(name, buffer.cpu().clone())
    for name, child in module.named_children():
        if name in ("self_attn", "mlp"):
            twin.add_module(name, _Sublayer(child, gives_pair=name == "self_attn"))
        else:
            twin.add_module(name, _twin(child, draw))
    return twin


def _delta_trials(twin: Any, run: Any, draw: _Draws, config: Any) -> Iterator[Any]:
    """With no cache; then a padded prompt, more of it, and two steps of decode."""
    yield run(draw(2, 3, twin.hidden_size))
    cache, keyword = _forwards.new_cache(config), _forwards.keywords_of(twin)[0]
    padding = torch.tensor([[1, 1, 1], [0, 1, 1]])
    for length, mask in ((3, padding), (5, None), (1, None), (1, None)):
        yield run(draw(2, length, twin.hidden_size), attention_mask=mask, **{keyword: cache})
        yield vars(cache.layers[twin.layer_idx])


def _trials(op: str, twin: Any, run: Any, config: Any) -> Iterator[Any]:
    """Calls run() as a model would, and yields whatever a caller could see of that."""
    draw = _Draws(1)
    if op == "gated delta rule":
        yield from _delta_trials(twin, run, draw, config)
    elif op == "mHC layer":
        streams = draw.rows(twin.attn_hc.hc_mult, len(twin.input_layernorm.weight))
        names = (*_forwards.keywords_of(twin), *twin.self_attn.keywords, "use_cache")
        yield run(streams, **{name: f"the {name}" for name in names})
        yield {"attention": twin.self_attn.given, "MLP": twin.mlp.given}
    elif op == "mhc_head":
        yield run(draw.rows(twin.hc_mult, twin.hc_fn.shape[1] // twin.hc_mult))
    else:
        weight = getattr(twin, "weight", None)
        shape = getattr(twin, "normalized_shape", (32,) if weight is None else weight.shape)
        yield run(*(draw.rows(*shape) for _ in range(2 if op == "gated rms_norm" else 1)))


def _agree(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        if a.shape != b.shape or a.dtype != b.dtype:
            return False
        pairs = zip(*(x.double().reshape(x.shape or 1) for x in (a, b)), strict=True)
        return all((x - y).norm() <= _TOLERANCE * y.norm() for x, y in pairs)
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(_agree(a[key], b[key]) for key in a)
    return type(a) is type(b) and bool(a == b)


def _plain_functions(module: torch.nn.Module) -> Any:
    """Where FLA or causal-conv1d is installed, transformers calls it even on the CPU."""
    names = vars(sys.modules[type(module).__module__])
    plain = {
        name: inspect.unwrap(function)
        for name, function in names.items()
        if "gated_delta_rule" in name or "causal_conv1d" in name
        if hasattr(function, "__wrapped__")
    }
    return mock.patch.multiple(type(module).__module__, **plain) if plain else nullcontext()


def build_of(module: torch.nn.Module) -> Hashable:
    """Modules of one build get the same verdict."""
    return tuple(
        (
            type(part),
            *(weight.shape for weight in part.parameters(recurse=False)),
            *(
                (name, value)
                for name, value in vars(part).items()
                if isinstance(value, int | float | str) and name != "layer_idx"
            ),
        )
        for part in module.modules()
    )


def objection(op: str, module: torch.nn.Module, config: Any) -> str | None:
    """Why lathe's `forward` must not replace the module's own, if there is a reason."""
    try:
        with torch.no_grad(), torch.device("cpu"), _plain_functions(module):
            forward = _forwards.forward_for(op, module, config, torch.float32)
            runs: tuple[Callable[..., Any], ...] = (
                partial(forward, PlainOps),
                type(module).forward,
            )
            twins = [_twin(module, _Draws(0)) for _ in runs]
            trials = (
                _trials(op, t, partial(r, t), config) for t, r in zip(twins, runs, strict=True)
            )
            agrees = all(_agree(*results) for results in zip(*trials, strict=True))
    except Exception as error:
        return f"a trial of it raised {type(error).__name__}: {error}"
    return None if agrees else "it computes or caches something else than lathe would"
