"""Passes CPU arrays off as GPU arrays, for the emulator to work on."""

import ctypes
import importlib.util
import os
from pathlib import Path

import numpy as np

CUDA = 2
cpu_tensors = None
_library = None
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def start():
    global _library, cpu_tensors
    default = Path(__file__).parents[2] / "build/lib/liblathe_emulator.so"
    path = os.environ.get("LATHE_EMULATOR", str(default))
    os.environ["LATHE_CUDA_LIBRARY"] = os.environ["LATHE_NVRTC_LIBRARY"] = path
    _library = ctypes.CDLL(path)
    if importlib.util.find_spec("torch"):
        cpu_tensors = CpuTensors(importlib.import_module("torch"))


def active():
    return _library is not None


def driver_calls(function):
    return _library.lathe_emulator_calls(function.encode())


def versioned_flags(capsule):
    """They follow the version and two pointers, and the DLTensor follows them."""
    return ctypes.c_uint64.from_address(_capsule_pointer(capsule, b"dltensor_versioned") + 24)


def _relabel(described, address, size, ordinal=0):
    if size > 0:
        _library.lathe_emulator_adopt(ctypes.c_void_p(address), ctypes.c_size_t(size))
    # A DLTensor starts with its data pointer, and then its device's type and ordinal.
    place = described + ctypes.sizeof(ctypes.c_void_p)
    (ctypes.c_int32 * 2).from_address(place)[:] = (CUDA, ordinal)


def legacy_capsule(tensor):
    capsule = importlib.import_module("torch.utils.dlpack").to_dlpack(tensor)
    if active():
        storage = tensor.untyped_storage()
        _relabel(_capsule_pointer(capsule, b"dltensor"), storage.data_ptr(), storage.nbytes())
    return capsule


class Array:
    """The least that a framework needs for lathe to take and allocate its arrays."""

    uint8 = np.uint8

    def __init__(self, values, device=0):
        self.values = values
        self.shape, self.dtype, self.device = values.shape, values.dtype, device

    def __dlpack_device__(self):
        return CUDA, self.device

    def __dlpack__(self, stream, max_version):
        whole = self.values if self.values.base is None else self.values.base
        capsule = self.values.__dlpack__(max_version=max_version)
        described = ctypes.addressof(versioned_flags(capsule)) + 8
        _relabel(described, whole.ctypes.data, whole.nbytes, self.device)
        return capsule

    def __array_namespace__(self):
        return Array

    @staticmethod
    def empty(shape, dtype, device):
        values = np.empty(shape, dtype)
        values.view(np.uint8)[...] = 0xFF
        return Array(values, device)


class _ExchangeTable(ctypes.Structure):
    View = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
    Stream = ctypes.PYFUNCTYPE(
        ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p)
    )
    _fields_ = (("head", ctypes.c_uint64 * 5), ("view", View), ("stream", Stream))


class CpuTensors:
    """While `served` is set, PyTorch's DLPack exchange table says that its tensors are on GPU 0.

    lathe looks the table up once, so this stays in place for the whole process.
    """

    NAME = b"dlpack_exchange_api"

    def __init__(self, torch):
        self.served = False
        self.real = _ExchangeTable.from_address(
            _capsule_pointer(torch.Tensor.__dlpack_c_exchange_api__, self.NAME)
        )
        self.table = _ExchangeTable(
            self.real.head, _ExchangeTable.View(self.view), _ExchangeTable.Stream(lambda *_: 0)
        )
        new_capsule = ctypes.PYFUNCTYPE(
            ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
        )(("PyCapsule_New", ctypes.pythonapi))
        torch.Tensor.__dlpack_c_exchange_api__ = new_capsule(
            ctypes.addressof(self.table), self.NAME, None
        )
        guards = torch._C._dynamo.guards
        guards._empty_strided_cuda = guards._empty_strided_cpu
        torch._C._cuda_getDevice = lambda: 0
        self.workspaces = {}
        torch._C._cuda_cudaCachingAllocator_raw_alloc = self.allocate
        torch._C._cuda_cudaCachingAllocator_raw_delete = self.workspaces.pop

    def allocate(self, size, stream):
        memory = np.full(size, 0xFF, np.uint8)
        _library.lathe_emulator_adopt(ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(size))
        self.workspaces[memory.ctypes.data] = memory
        return memory.ctypes.data

    def view(self, tensor, described):
        status = self.real.view(tensor, described)
        if self.served:
            storage = tensor.untyped_storage()
            _relabel(described, storage.data_ptr(), storage.nbytes())
        return status
