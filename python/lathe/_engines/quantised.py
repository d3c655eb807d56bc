"""An engine's RMSNorm that writes the codes of its next matrix product."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lathe._engines.norm import Style, entry_of
from lathe._engines.plugin import Plugin
from lathe._engines.trial import Draws, load_kernels, require_same

WHAT = "RMSNorm with a quantised output"
_TRIAL_ROWS = 128  # a whole tile of swizzled scales, whose padding the engines leave unwritten
_TRIAL_SCALES = {"fp8_tensor": 0.02, "nvfp4": 300.0}
# The engines round their sums at other steps, which moves some codes to the next.
_TOLERANCE = 0.06

# Takes x, its residual or gate, and the given scale. Returns what the engine's function does.
Run = Callable[[Tensor, Any, Any], Any]


def serve_quantised(
    plugin: Plugin,
    style: Style,
    quant: str,
    weight: Tensor,
    ours: Run,
    theirs: Run,
    inputs: tuple[Tensor, Tensor | None, Tensor | None],
) -> Any:
    x, other, scale = inputs
    if torch.compiler.is_compiling():
        return theirs(*inputs)

    def results(run: Run) -> dict[str, Tensor]:
        draws = Draws(x.device)
        rows = draws.rows_like(x, _TRIAL_ROWS)
        second = None if other is None else draws.rows_like(other, _TRIAL_ROWS)
        given = None if scale is None else torch.full_like(scale, _TRIAL_SCALES[quant])
        leaves = tree_leaves((run(rows, second, given), second))
        matrices = (leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim() > 1)
        return {f"result {number}": matrix for number, matrix in enumerate(matrices)}

    def vet() -> None:
        load_kernels([entry_of(style, x, other, weight) | {"quant": quant}], x.device)
        require_same(f"{style.source} in {quant}", results(ours), results(theirs), _TOLERANCE)

    form = (style, quant, x.shape[-1], x.dtype, weight.dtype, other is None)
    return plugin.serve(WHAT, form, vet, lambda: ours(*inputs), lambda: theirs(*inputs))
