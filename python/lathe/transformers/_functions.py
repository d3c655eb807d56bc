"""Stands in for transformers' functions for the convolution and the delta rule.

The layer's own code still runs, with its caches and masks. It is a copy of its `forward` that finds
these under the functions' names, so other models of the same class are not affected.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial, update_wrapper
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor

from lathe._tensors import needs_gradient
from lathe.errors import ArgumentError
from lathe.transformers._attach import Entries, own_class
from lathe.transformers._delta_parts import sizes_of
from lathe.transformers._kernels import Kernels, knows
from lathe.transformers._plain_ops import PlainOps
from lathe.transformers._twins import Draws, Objection, require_agreement

Function = Callable[..., Any]
WIDEST_FILTER = 8
_ACTIVATIONS = {None: False, "silu": True, "swish": True}


def _convolved(
    ops: Any, x: Tensor, weight: Tensor, bias: Any, activation: Any, window: Any = None
) -> Any:
    """x is [batch, channels, length]."""
    if activation not in _ACTIVATIONS or not ops.serves(x, weight, bias, window):
        return None
    silu = _ACTIVATIONS[activation]
    # The rule reads the result token by token, and only a cache's inputs lie in the other way.
    return ops.causal_conv1d(x.mT.contiguous(), weight, bias, silu=silu, initial_state=window).mT


def _conv(
    ops: Any, hidden_states: Tensor, weight: Tensor, bias: Any = None, activation: Any = None,
    dilation: int = 1, **keywords: Any,
) -> Any:  # fmt: skip
    is_known = dilation == 1 and knows(keywords)
    return _convolved(ops, hidden_states, weight, bias, activation) if is_known else None


def _conv_update(
    ops: Any, hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Any = None,
    activation: Any = None, **keywords: Any,
) -> Any:  # fmt: skip
    window = conv_state[..., 1 - weight.shape[-1] :]
    if torch.is_grad_enabled():
        window = window.clone()  # autograd keeps it
    out = knows(keywords) and _convolved(ops, hidden_states, weight, bias, activation, window)
    if not isinstance(out, Tensor):
        return None
    conv_state.copy_(torch.cat([conv_state, hidden_states], -1)[..., -conv_state.shape[-1] :])
    return out


def _rule(
    ops: Any, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, *,
    initial_state: Any = None, output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False, **keywords: Any,
) -> Any:  # fmt: skip
    """Its states are [K, V], where lathe's are [V, K]."""
    if not knows(keywords) or not ops.serves(query, key, value, g, beta, initial_state):
        return None
    trains = needs_gradient((query, key, value, g, beta, initial_state))
    if trains and query.element_size() != 2:
        return None
    batch, length, heads, size = value.shape
    initial = None if initial_state is None else initial_state.mT.float().contiguous()
    shape = (batch, max(heads, query.shape[2]), size, key.shape[-1])
    final = value.new_empty(shape, dtype=torch.float32) if output_final_state else None
    rule = ops.gated_delta_decode if length == 1 and not trains else ops.gated_delta_prefill
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
    out = rule(
        q, k, v, g, beta, l2norm=use_qk_l2norm_in_kernel, initial_state=initial, final_state=final
    )
    return out, None if final is None else final.mT


def _conv_trials(function: Function) -> Iterator[Any]:
    draw = Draws(0)
    yield function(draw(2, 8, 5), draw(8, 4))
    yield function(draw(2, 8, 2), draw(8, 3), draw(8), activation="silu")


def _conv_update_trials(function: Function) -> Iterator[Any]:
    draw = Draws(0)
    for length, kept, bias, activation in ((1, 4, None, None), (2, 3, draw(8), "silu")):
        state = draw(2, 8, kept)
        yield function(draw(2, 8, length), state, draw(8, 4), bias, activation), state


def _rule_trials(function: Function, channels: tuple[int, ...] = ()) -> Iterator[Any]:
    draw = Draws(0)
    for length, state, l2norm in ((5, None, False), (1, draw(2, 3, 8, 4), True)):
        q, k, v = (draw(2, length, 3, size) / 3 for size in (8, 8, 4))
        g, beta = draw(2, length, 3, *channels).sigmoid(), draw(2, length, 3).sigmoid()
        options = {"output_final_state": l2norm, "use_qk_l2norm_in_kernel": l2norm}
        yield function(q, k, v, g=-g, beta=beta, initial_state=state, **options), state


# A name only makes a function a candidate.
_CANDIDATES: dict[str, tuple[Function, Callable[[Function], Iterator[Any]]]] = {
    "causal_conv1d_fn": (_conv, _conv_trials),
    "causal_conv1d_update": (_conv_update, _conv_update_trials),
    "torch_chunk_gated_delta_rule": (_rule, _rule_trials),
    "torch_recurrent_gated_delta_rule": (_rule, _rule_trials),
    "chunk_kimi_delta_attention": (_rule, partial(_rule_trials, channels=(8,))),
    "recurrent_kimi_delta_attention": (_rule, partial(_rule_trials, channels=(8,))),
}


def _or_own(ours: Function, own: Function, ops: Any = Kernels) -> Function:
    places = sum(
        p.kind is p.POSITIONAL_OR_KEYWORD for p in inspect.signature(ours).parameters.values()
    )

    def function(*arguments: Any, **keywords: Any) -> Any:
        try:
            result = ours(ops, *arguments, **keywords) if len(arguments) < places else None
        except ArgumentError:
            result = None
        return own(*arguments, **keywords) if result is None else result

    return function


def _function_in(value: Any) -> Any:
    """Where the package `kernels` is installed, it wraps transformers' functions in modules."""
    if not isinstance(value, torch.nn.Module):
        return value
    cells = type(value).forward.__closure__ or ()
    held = [cell.cell_contents for cell in cells if isinstance(cell.cell_contents, FunctionType)]
    return held[0] if len(held) == 1 else value


def _plain(function: Any) -> Function:
    """Where FLA or causal-conv1d is installed, transformers would call it even on the CPU."""
    plain: Function = inspect.unwrap(_function_in(function))
    return plain


def _names_of(forward: Function) -> dict[str, Any]:
    return dict(getattr(inspect.unwrap(forward), "__globals__", {}))


def _reached(function: Function, names: dict[str, Any], seen: set[str]) -> set[str]:
    """The functions of its file that a function may call, itself or through others."""
    code = getattr(_plain(function), "__code__", None)
    for name in set(code.co_names if code else ()) - seen:
        called = _function_in(names.get(name))
        is_helper = isinstance(called, FunctionType) and called.__module__ == names.get("__name__")
        if is_helper or (name in _CANDIDATES and callable(names.get(name))):
            seen.add(name)
            _reached(names[name], names, seen)
    return seen


def _copy_with(function: Any, names: dict[str, Any]) -> Function:
    """A copy that looks its global names up in `names`, inside copies of its decorators."""
    wrapped, closure = getattr(function, "__wrapped__", None), function.__closure__
    if wrapped is not None:
        inner = CellType(_copy_with(wrapped, names))
        closure = tuple(inner if cell.cell_contents is wrapped else cell for cell in closure or ())
    scope = names if wrapped is None else function.__globals__
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, closure or None)
    copy.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(copy, function, updated=())


def forward_with(kind: Any, replace: Callable[[str, Function], Function]) -> Function:
    """The class's `forward`, with replace(name, function) for each candidate that it reaches."""
    names = _names_of(kind.forward)
    for name in _reached(kind.forward, names, set()):
        own = names[name]
        names[name] = (
            replace(name, own) if name in _CANDIDATES else _copy_with(_function_in(own), names)
        )
    # With it, torch.compile would look names up in the file, and not here.
    names.pop("__name__", None)
    return _copy_with(kind.forward, names)


def plain_forward(kind: Any) -> Function:
    """For trials. The formulas, to which `recognise` has held the functions, are quicker."""
    return forward_with(
        kind, lambda name, own: _or_own(_CANDIDATES[name][0], _plain(own), PlainOps)
    )


class Functions:
    """The stand-in for a layer that calls the functions with these names."""

    def __init__(self, kind: Any, names: frozenset[str]) -> None:
        self.kind, self.names = kind, names
        self.has_rule = any(_CANDIDATES[name][0] is _rule for name in names)
        self.op = "gated delta rule" if self.has_rule else "causal_conv1d"
        self.forward = forward_with(kind, lambda name, own: _or_own(_CANDIDATES[name][0], own))

    def __reduce__(self) -> tuple[Any, ...]:
        return Functions, (self.kind, self.names)

    def __call__(self, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return self.forward(module, *arguments, **keywords)

    def entries(self, module: Any, parent: Any, dtype: torch.dtype) -> Entries:
        silu = _ACTIVATIONS.get(getattr(module, "activation", None), False)
        entries: Entries = [
            {
                "op": "causal_conv1d",
                "channels": part.out_channels,
                "width": part.kernel_size[0],
                "dtype": dtype,
                "weight": part.weight.dtype,
                "bias": None if part.bias is None else part.bias.dtype,
                "silu": silu,
            }
            for part in module.children()
            if isinstance(part, torch.nn.Conv1d) and 2 <= part.kernel_size[0] <= WIDEST_FILTER
        ]
        if self.has_rule:
            sizes = sizes_of(module)
            # Some layers repeat q and k for each head of v first.
            entries += [
                {"op": op, **sizes, "key_heads": heads, "dtype": dtype}
                for op in ("gated_delta_decode", "gated_delta_prefill")
                for heads in sorted({sizes["key_heads"], sizes["value_heads"]})
            ]
        return entries


def recognise(module: Any) -> Functions | None:
    kind = own_class(module)
    names = _names_of(kind.forward)
    if names.keys().isdisjoint(_CANDIDATES):
        return None
    called = _reached(kind.forward, names, set())
    reached = frozenset(called & _CANDIDATES.keys())
    if not reached and any(name.endswith("gated_delta_rule") for name in vars(module)):
        raise Objection(
            "this release of transformers has no place for the ops, as 5.14 and later do"
        )
    if reached and any("forward" in vars(names[name]) for name in called):
        raise Objection("something else has replaced a function that it calls")
    for name in reached:
        ours, trials = _CANDIDATES[name]
        require_agreement(trials, partial(ours, PlainOps), _plain(names[name]))
    return Functions(kind, reached) if reached else None
