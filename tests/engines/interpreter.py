"""Lets the engines' Triton kernels run on a CPU, and spares them their tuning on a GPU."""

import dataclasses
import functools
import sys
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner


class _Counter(int):
    """The interpreter's loops count in plain ints, and kernels convert those."""

    def to(self, _):
        return int(self)


def _kernels_of(module):
    for value in list(vars(module).values()):
        while isinstance(value, triton.runtime.KernelInterface):
            yield value
            value = value.fn


def _convert_float(values, source, target, mode, own=interpreter._convert_float):
    """Its own rounding to fp8 loses the carry into the exponent."""
    if target != tl.float8e4nv:
        return own(values, source, target, mode)
    return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()


def _dot(self, a, b, *rest, own=interpreter.InterpreterBuilder.create_dot):
    """Its own would multiply the bits of bf16 as integers."""
    a, b = (self.cast_impl(x, tl.float32) if x.dtype == tl.bfloat16 else x for x in (a, b))
    return own(self, a, b, *rest)


def _remember_members(kind, key_of):
    """Objects of this kind whose arguments have one key share all members but their handle."""
    known, own = {}, kind.__init__

    def init(self, *arguments, **keywords):
        key, handle = key_of(*arguments, **keywords)
        if key not in known:
            own(self, *arguments, **keywords)
            known[key] = dict(vars(self))
        vars(self).update(known[key], **handle)

    kind.__init__ = init


@functools.cache
def _hurry():
    """Most of its time went into checks of overflow, building types, and patching `tl` anew."""
    _remember_members(tl.block_type, lambda element, shape: ((element.name, *map(int, shape)), {}))
    _remember_members(tl.tensor, lambda handle, type: (type.name, {"handle": handle}))
    own, known = interpreter._get_np_dtype, {}
    interpreter._get_np_dtype = lambda t: known.get(t.name) or known.setdefault(t.name, own(t))
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda _: SimpleNamespace(restore=lambda: None)


def adapt(*packages):
    if triton.knobs.runtime.interpret:
        _hurry()
    interpreter.InterpreterBuilder.create_dot = _dot
    interpreter._convert_float = _convert_float
    for name, module in list(sys.modules.items()):
        if not name.startswith(packages):
            continue
        for kernel in _kernels_of(module):
            if isinstance(kernel, Autotuner):
                kernel.configs = kernel.configs[:1]
        if not triton.knobs.runtime.interpret:
            continue
        # It replaces tl's functions while it runs, which their aliases would miss.
        for alias in {"exp", "exp2", "log", "log2", "gather"} & vars(module).keys():
            setattr(module, alias, lambda *x, alias=alias, **k: getattr(tl, alias)(*x, **k))
        if name.endswith("kda"):
            module.libdevice = tl
        if name.endswith("chunk_delta_h"):
            module.range = lambda *bounds: map(_Counter, range(*bounds))


class OnACopy:
    """For a kernel whose grid function changes the arguments, which the interpreter then uses."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.kernel[lambda arguments: grid(dict(arguments))]
