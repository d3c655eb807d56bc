"""Tells the library where NVIDIA's wheels have put NVRTC."""

import os
import sys

from lathe import _native

_LIBRARIES = ("nvidia/cu13/lib/libnvrtc.so.13", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12")


def register_wheels() -> None:
    for library in _LIBRARIES:
        # Not the working directory, which is no place to take code from.
        for folder in filter(os.path.isabs, sys.path):
            path = os.path.join(folder, library)
            if os.path.isfile(path):
                _native.add_nvrtc_path(os.fsencode(path))
