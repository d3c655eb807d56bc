"""Passes CPU arrays off as GPU arrays, for the emulator to work on."""

import ctypes
import os
from functools import partial
from pathlib import Path

import numpy as np

CUDA = 2
_library = None
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def start():
    global _library
    default = Path(__file__).parents[2] / "build/lib/liblathe_emulator.so"
    path = os.environ.get("LATHE_EMULATOR", str(default))
    os.environ["LATHE_CUDA_LIBRARY"] = os.environ["LATHE_NVRTC_LIBRARY"] = path
    _library = ctypes.CDLL(path)


def active():
    return _library is not None


def _relabelled(capsule, address, size, ordinal=0):
    if size > 0:
        _library.lathe_emulator_adopt(ctypes.c_void_p(address), ctypes.c_size_t(size))
    # A DLTensor starts with its data pointer, and then its device's type and ordinal.
    place = _capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    (ctypes.c_int32 * 2).from_address(place)[:] = (CUDA, ordinal)
    return capsule


class Array:
    """The least that a framework needs for lathe to take and allocate its arrays."""

    uint8 = np.uint8

    def __init__(self, values, device=0):
        self.values = values
        self.shape, self.dtype, self.device = values.shape, values.dtype, device

    def __dlpack_device__(self):
        return CUDA, self.device

    def __dlpack__(self, stream):
        whole = self.values if self.values.base is None else self.values.base
        return _relabelled(self.values.__dlpack__(), whole.ctypes.data, whole.nbytes, self.device)

    def __array_namespace__(self):
        return Array

    @staticmethod
    def empty(shape, dtype, device):
        values = np.empty(shape, dtype)
        values.view(np.uint8)[...] = 0xFF
        return Array(values, device)


def serve_cpu_tensors(patch):
    import torch

    import lathe.nn
    from lathe import _native, _tensors

    class Exported(_tensors.Exported):
        def __dlpack_device__(self):
            return CUDA, 0

        def __dlpack__(self, stream):
            storage = self.tensor.untyped_storage()
            return _relabelled(super().__dlpack__(stream), storage.data_ptr(), storage.nbytes())

    def relabelling(function, *arguments):
        return function(*(Exported(a) if isinstance(a, torch.Tensor) else a for a in arguments))

    patch(_tensors, "Exported", Exported)
    patch(_tensors, "call", _tensors.call_by_capsules)
    for op in ("rms_norm", "layer_norm"):
        patch(_native, op, partial(relabelling, getattr(_native, op)))
    patch(lathe.nn, "_is_served", lambda x: True)
