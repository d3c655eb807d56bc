"""Finds the norm that a module computes, by trying each of lathe's forms against its own code."""

import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import permutations, product
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from lathe import _native, nn
from lathe._ops import Arguments
from lathe._plain_norm import plain_norm
from lathe.errors import Error
from lathe.transformers._attach import Entries, can_bypass, own_class
from lathe.transformers._twins import DIFFERS, Draws, Objection, agree, twin_of

_LARGEST_WEIGHT = 1 << 17  # so that no twin is made of a table of embeddings
_USUAL_EPS = (1e-5, 1e-6, 1e-8, 1e-12, torch.finfo(torch.float32).eps)
_SCALES = (1e3, 1, 1e-2, 1e-4, 1e-7)  # of the sequences in a trial, so that any eps counts in one
_ANY_WIDTHS = (40, 1031)  # for a module with no width of its own
_ROW_AXES = ((), (5,), (5, 2), (5, 2, 3), (5, 2, 3, 1))
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_WIDTH_KEYS = ("head_dim", "hidden_size")
_WORD = 8  # a stride that is a multiple of this is one of 16 bytes


@dataclass(frozen=True)
class Norm:
    """The stand-in for a norm. `weight`, `bias` and an `eps` that is text name attributes."""

    own: Callable[..., Any]
    kernel: str
    weight: str | None
    bias: str | None
    eps: str | float
    shape: tuple[int, ...] | None  # of a row, if the module fixes it
    options: Arguments  # of the op
    # The trials settle the rest.
    ranks: frozenset[int] = frozenset()
    roundings: dict[tuple[Any, Any], str] = field(default_factory=dict)  # by x's and weight's dtype
    is_dense: bool = True  # its result is contiguous, and not laid out as its input is
    keeps_dtype_in_autocast: dict[tuple[Any, ...], bool] = field(default_factory=dict)

    @property
    def op(self) -> str:
        return f"gated {self.kernel}" if "gate_mode" in self.options else self.kernel

    def arguments(
        self, module: Any, x: Tensor | None = None, gate: Tensor | None = None
    ) -> Arguments:
        return {
            "x": x,
            "weight": self.weight and _weight_of(module, self.weight),
            "bias": self.bias and _weight_of(module, self.bias),
            "gate": gate,
            "eps": getattr(module, self.eps) if isinstance(self.eps, str) else self.eps,
            **self.options,
        }

    def __call__(self, module: Any, /, *inputs: Any, **keywords: Any) -> Any:
        is_usual = not keywords and len(inputs) == 1 + ("gate_mode" in self.options)
        out = self._attempt(module, inputs) if is_usual else None
        return self.own(module, *inputs, **keywords) if out is None else out

    def _attempt(self, module: Any, inputs: tuple[Any, ...]) -> Tensor | None:
        call = self.arguments(module, *inputs)
        x, weight, gate, shape = inputs[0], call["weight"], call["gate"], self.shape
        if not nn._are_plain(x, weight, call["bias"], gate) or x.dim() not in self.ranks:
            return None
        dtypes = (x.dtype, None if weight is None else weight.dtype)
        call["rounding"] = self.roundings.get(dtypes)
        if (
            call["rounding"] is None
            or (weight is None and shape is not None and x.shape[-len(shape) :] != shape)
            or (len(inputs) > 1 and (gate is None or gate.shape != x.shape))
            or (module._modules and not can_bypass(module.children()))
            or (_is_any_autocast_enabled() and not self._keeps_dtype(module, inputs))
        ):
            return None
        if gate is not None:
            call["gate"] = _in_whole_words(gate)
        if x.is_contiguous():
            return nn._attempt(self.kernel, call)
        return self._attempt_strided(call)

    def _attempt_strided(self, call: Arguments) -> Tensor | None:
        x, weight = call["x"], call["weight"]
        if x.stride(-1) != 1:
            return None
        # Such as attention's [batch, heads, length, size], which lies as [batch, length, ...].
        fixed = max(self.options["axes"], 1 if weight is None else weight.dim())
        order = sorted(range(x.dim() - fixed), key=lambda axis: -x.stride(axis))
        order += range(x.dim() - fixed, x.dim())
        if self.is_dense or order == sorted(order):
            is_in_order = order == sorted(order) and fixed == 1
            call["x"] = _in_whole_words(x) if is_in_order else x.contiguous()
            return nn._attempt(self.kernel, call)
        if call["gate"] is not None:
            return None
        out = nn._attempt(self.kernel, call | {"x": _in_whole_words(x.permute(order))})
        return None if out is None else out.permute([order.index(i) for i in range(x.dim())])

    def _keeps_dtype(self, module: Any, inputs: tuple[Tensor, ...]) -> bool:
        """What autocast does to a module depends on the device, so its own code is asked there."""
        x = inputs[0]
        dtypes = (tensor.dtype for tensor in (x, *module.parameters()))
        key = (torch.get_autocast_dtype(x.device.type), *dtypes)
        if key not in self.keeps_dtype_in_autocast:
            with torch.no_grad():
                self.keeps_dtype_in_autocast[key] = self.own(module, *inputs).dtype == x.dtype
        return self.keeps_dtype_in_autocast[key]

    def entries(self, module: Any, parent: Any, dtype: torch.dtype) -> Entries:
        call = self.arguments(module)
        weight, bias = (None if call[n] is None else call[n].dtype for n in ("weight", "bias"))
        if (dtype, weight) not in self.roundings:
            return []
        entry = {"op": self.kernel, "dtype": dtype, "weight": weight, "bias": bias}
        entry |= {name: value for name, value in self.options.items() if name != "axes"}
        entry["rounding"] = self.roundings[dtype, weight]
        widths = [math.prod(self.shape)] if self.shape else _widths_in(parent)
        return [entry | {"hidden": width} for width in widths]


class PyTorchLayerNorm(Norm):
    """It is one kernel already, and each check made here costs GPT-2 about 0.4% of its time.

    The usual call therefore goes straight to the launch, which turns down whatever is not a plain
    tensor on a GPU.
    """

    def __call__(self, module: Any, /, *inputs: Any, **keywords: Any) -> Any:
        x = inputs[0] if len(inputs) == 1 and not keywords else None
        weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
        if (
            type(x) is Tensor
            and type(weight) is type(bias) is Parameter
            and len(module.normalized_shape) == 1
            and not is_dynamo_compiling()
            and x.is_contiguous()
            and not _is_any_autocast_enabled()
        ):
            call = {"x": x, "weight": weight, "bias": bias, "eps": module.eps}
            try:
                if _native.launch("layer_norm", call, ("out",), None):
                    return call["out"]
            except Error:
                pass  # the usual way says what to do about it
        return super().__call__(module, *inputs, **keywords)


def _weight_of(module: Any, name: str) -> Any:
    """getattr would first look everywhere else, on every call."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)


def _widths_in(parent: Any) -> list[int]:
    """A norm without a weight has no width of its own, so these are its likely ones."""
    holders = (parent, getattr(parent, "config", None))
    found = [vars(holder).get(key) for holder in holders if holder for key in _WIDTH_KEYS]
    return [width for width in found if isinstance(width, int)][:1]


def _in_whole_words(x: Tensor) -> Tensor:
    """Other layouts would need another kernel than the one that a warm-up bakes, or have none."""
    strides = x.stride()
    is_aligned = strides[-1] == 1 and all(stride % _WORD == 0 for stride in strides[:-1])
    merges = x.dim() <= 3 or (x.dim() == 4 and strides[0] == x.shape[1] * strides[1])
    return x if is_aligned and merges else x.contiguous()


def _weights_of(module: Any) -> dict[str, Tensor]:
    tensors = {**module._parameters, **module._buffers}
    return {name: t for name, t in tensors.items() if t is not None and t.dim() > 0}


def _row_shape(module: Any) -> tuple[int, ...]:
    """Empty for a module with no width of its own."""
    shapes = [weight.shape for weight in _weights_of(module).values()]
    return tuple(shapes[0] if shapes else getattr(module, "normalized_shape", None) or ())


def _may_be_norm(module: Any) -> bool:
    weights = _weights_of(module).values()
    return (
        len(weights) <= 2
        and len({weight.shape for weight in weights}) <= 1
        and all(weight.numel() <= _LARGEST_WEIGHT for weight in weights)
        and not hasattr(module, "in_features")
        and not any(_weights_of(part) for child in module.children() for part in child.modules())
    )


def _forms(twin: Any, has_gate: bool) -> Iterator[Norm]:
    weights = _weights_of(twin)
    shape = _row_shape(twin)
    own = type(twin).forward
    kind = PyTorchLayerNorm if own is torch.nn.LayerNorm.forward else Norm
    numbers = [name for name, value in vars(twin).items() if isinstance(value, float)]
    for kernel, names, eps, axes, offset, gate_mode in product(
        ("rms_norm", "layer_norm"),
        permutations(weights),
        (*numbers, *_USUAL_EPS),
        sorted({1, max(len(shape), 1)}),
        (False, True) if weights else (False,),
        ("silu", "sigmoid", "silu_before") if has_gate else (None,),
    ):
        weight, bias = (*names, None, None)[:2]
        options = {"axes": axes, "weight_offset": offset, "gate_mode": gate_mode}
        options = {name: value for name, value in options.items() if value}
        yield kind(own, kernel, weight, bias, eps, shape[-axes:] or None, options)


class _Trials:
    """Of one twin, with or without a gate."""

    def __init__(self, module: Any, count: int) -> None:
        self.twin, self.count = twin_of(module, Draws(0)), count
        shape = _row_shape(module)
        self.shapes = [shape] if shape else [(width,) for width in _ANY_WIDTHS]

    def inputs(self, rows: tuple[int, ...], shape: tuple[int, ...], scaled: bool) -> list[Tensor]:
        draw = Draws(1)
        x, gate = draw(*rows, *shape) + 0.5, 2 * draw(*rows, *shape)
        if scaled and rows:
            x *= torch.tensor(_SCALES).view(-1, *[1] * (x.dim() - 1))
        return [x, gate][: self.count]

    def own(self, inputs: list[Tensor]) -> Any:
        """None where its code fails, or changes its inputs or itself."""
        copies, before = [x.clone() for x in inputs], self._contents()
        try:
            out = type(self.twin).forward(self.twin, *copies)
        except Exception:
            return None
        is_pure = self._contents() == before and all(map(torch.equal, copies, inputs))
        return out if is_pure else None

    def _contents(self) -> list[Any]:
        values = [*vars(self.twin).values(), *self.twin._buffers.values()]
        sizes = [len(value) for value in values if isinstance(value, list | dict | set)]
        return [*map(id, values), *sizes, *(buffer._version for buffer in self.twin.buffers())]

    def plain(self, form: Norm, inputs: list[Tensor], rounding: str = "once") -> Tensor:
        return plain_norm(form.kernel, **form.arguments(self.twin, *inputs), rounding=rounding)

    def holds(self, form: Norm, rows: tuple[int, ...]) -> bool:
        for shape, training in product(self.shapes, (True, False)):
            inputs = self.inputs(rows, shape, scaled=True)
            self.twin.train(training)
            if not agree(self.own(inputs), self.plain(form, inputs)):
                return False
        return True

    def find_form(self) -> Norm | None:
        inputs = self.inputs((5, 2), self.shapes[0], scaled=True)
        own = self.own(inputs)
        if not isinstance(own, Tensor) or own.shape != inputs[0].shape:
            return None
        forms = _forms(self.twin, has_gate=self.count == 2)
        form = next((form for form in forms if agree(own, self.plain(form, inputs))), None)
        return form if form is not None and self.holds(form, (5, 2)) else None

    def roundings(self, form: Norm) -> dict[tuple[Any, Any], str]:
        """For the dtypes with which the module's result has that of x. It changes the twin."""
        found = {}
        for weight_dtype, dtype in product(_DTYPES if form.weight else (None,), _DTYPES):
            self.twin.to(weight_dtype or dtype)
            inputs = [x.to(dtype) for x in self.inputs((5, 2), self.shapes[-1], scaled=False)]
            own = self.own(inputs)
            results = {order: self.plain(form, inputs, order) for order in ("once", "twice")}
            eps = max(torch.finfo(kind).eps for kind in (dtype, weight_dtype or dtype))
            if agree(own, results["once"], max(2 * eps, 1e-5)):
                misses = {order: int((result != own).sum()) for order, result in results.items()}
                # Code that rounds in a third way gets the more accurate order.
                is_twice = 4 * misses["twice"] < misses["once"]
                found[dtype, weight_dtype] = "twice" if is_twice else "once"
        return found

    def settle(self, form: Norm) -> Norm:
        depth = len(self.shapes[0])
        ranks = frozenset(len(rows) + depth for rows in _ROW_AXES if self.holds(form, rows))
        own = self.own([x.transpose(0, 1) for x in self.inputs((2, 5), self.shapes[0], False)])
        # PyTorch's own RMSNorm keeps its input's layout on the CPU alone.
        is_dense = own is None or own.is_contiguous() or form.own is torch.nn.RMSNorm.forward
        return replace(form, ranks=ranks, is_dense=is_dense, roundings=self.roundings(form))


def recognise(module: Any) -> Norm | None:
    """None for a module that is plainly no norm."""
    kind = own_class(module)
    if issubclass(kind, nn.RMSNorm | nn.LayerNorm) or not _may_be_norm(module):
        return None
    is_named_so = "norm" in kind.__name__.lower() and not kind.__module__.startswith("torch.")
    takes_two = len(inspect.signature(kind.forward).parameters) > 2
    # A module whose gate is optional is there for its gate.
    for count in (2, 1) if takes_two else (1,):
        trials = _Trials(module, count)
        if form := trials.find_form():
            return trials.settle(form)
    if is_named_so:
        raise Objection(DIFFERS)
    return None
