"""On a GPU, SGLang does not import without `sgl_kernel`, which is built for another PyTorch.

Where that is not installed, this gives it names that fail if they are called.
"""

import sys
from importlib.machinery import ModuleSpec


class _Finder:
    def find_spec(self, name, path, target=None):
        # SGLang reads the scalar types as it is imported, and has its own if they are missing.
        if name.partition(".")[0] == "sgl_kernel" and name != "sgl_kernel.scalar_type":
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def kernel_named(name):
            if name.startswith("__"):
                raise AttributeError(name)

            def refuse(*args, **keywords):
                raise RuntimeError(f"{module.__name__}.{name} is not installed")

            return refuse

        module.__getattr__ = kernel_named


def install():
    sys.meta_path.append(_Finder())
