"""The one way that every op's function launches."""

import sys

from lathe import _launchers, _native
from lathe._ops import ARGUMENTS, Arguments, awkward_inputs
from lathe.errors import ArgumentError


def launch(op: str, arguments: Arguments, outputs: tuple[str, ...] = ()) -> None:
    """Allocates those of `outputs` that are missing or None, and adds them to `arguments`."""
    torch = sys.modules.get("torch")
    if torch is not None:
        if not torch.compiler.is_dynamo_compiling():
            try:
                if _native.launch(op, arguments, outputs, None):
                    return
            except ArgumentError:
                # Looking at strides beforehand would slow every call.
                if not awkward_inputs(op, arguments):
                    raise
        if isinstance(arguments[ARGUMENTS[op][0].name], torch.Tensor):
            import lathe._tensors as tensors

            if tensors.needs_dispatcher(op, arguments):
                import lathe.torch_ops as torch_ops

                return torch_ops.dispatch(op, arguments, outputs)
    _launchers.launch_directly(op, arguments, outputs)
