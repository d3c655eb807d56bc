"""Stands in for the engines' mHC functions, whose parameters have much the same names in both."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import lathe
from lathe._engines.plugin import Plugin, Unfit
from lathe._engines.trial import Draws, load_kernels, require_same

WHAT = "mHC"
_TRIAL_TOKENS = 3

# From the engines' names to lathe's.
_SITE = {
    "residual": "residual",
    "x": "x",
    "post_layer_mix": "post",
    "comb_res_mix": "comb",
    "fn": "fn",
    "hc_scale": "scale",
    "hc_base": "base",
    "rms_eps": "rms_eps",
    "hc_pre_eps": "pre_eps",
    "hc_sinkhorn_eps": "sinkhorn_eps",
    "hc_post_mult_value": "post_mult",
    "sinkhorn_repeat": "sinkhorn_iters",
    "norm_weight": "weight",
    "norm_eps": "norm_eps",
    "eps_outside_sqrt": "eps_outside",
}
_HEAD = {
    "hidden_states": "residual",
    "x": "residual",
    "hc_fn": "fn",
    "hc_scale": "scale",
    "hc_base": "base",
    "rms_norm_eps": "rms_eps",
    "norm_eps": "rms_eps",
    "hc_eps": "pre_eps",
    "eps_outside_sqrt": "eps_outside",
}
# Hy4's functions have the two eps the other way round.
_NO_COMB = _HEAD | {
    "output": "x",
    "residual": "residual",
    "post": "post",
    "magnitude": "post_mult",
    "rms_weight": "weight",
    "rms_eps": "norm_eps",
}
_NO_EFFECT = ("self", "n_splits", "n_splits_pre", "tile_n")
_PER_TOKEN = ("residual", "x", "post", "comb")


def _run(op: str, arguments: dict[str, Any]) -> Any:
    results = getattr(lathe, op)(**arguments)
    if isinstance(results, Tensor):
        return results
    *streams, post, comb, u = results
    if comb is None:
        return *streams, u, post
    return *streams, post.view(*comb.shape[:-1], 1), comb, u


def _by_number(results: Any) -> dict[str, Tensor]:
    listed = [results] if isinstance(results, Tensor) else results
    return {f"result {number}": result for number, result in enumerate(listed)}


class StandIn:
    """For one function of an engine. Call it with that function and then its arguments."""

    def __init__(
        self, plugin: Plugin, op: str, function: Callable[..., Any], has_comb: bool = True
    ) -> None:
        self._plugin, self._op = plugin, op
        self._names = (_HEAD if op == "mhc_head" else _SITE) if has_comb else _NO_COMB
        self._form = {} if has_comb or op == "mhc_head" else {"comb_form": "none"}
        parameters = inspect.signature(function).parameters
        if unknown := parameters.keys() - {*self._names, *_NO_EFFECT}:
            raise Unfit(f"{function.__qualname__} has the new {', '.join(sorted(unknown))}")
        self._order = list(parameters)
        self._defaults = {n: p.default for n, p in parameters.items() if p.default is not p.empty}

    def __call__(self, theirs: Callable[..., Any], *values: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return theirs(*values, **keywords)
        call = self._defaults | dict(zip(self._order, values, strict=False)) | keywords
        ours = self._translated(call)
        residual, fn = ours["residual"], ours.get("fn")
        kinds = [value.dtype if isinstance(value, Tensor) else value for value in ours.values()]
        form = (self._op, *residual.shape[-2:], *kinds)

        def vet() -> None:
            streams, hidden = residual.shape[-2:]
            entry = {"op": self._op, "hidden": hidden, "streams": streams, "dtype": residual.dtype}
            entry |= self._form | {"eps_outside": ours.get("eps_outside", False)}
            load_kernels([entry | ({} if fn is None else {"fn_dtype": fn.dtype})], residual.device)
            sample = self._sample(call, residual.device)
            results = _run(self._op, self._translated(sample))
            require_same(self._op, _by_number(results), _by_number(theirs(**sample)))

        return self._plugin.serve(
            WHAT, form, vet, lambda: _run(self._op, ours), lambda: theirs(**call)
        )

    def _translated(self, call: dict[str, Any]) -> dict[str, Any]:
        known = ((self._names.get(name), value) for name, value in call.items())
        ours = {name: value for name, value in known if name is not None and value is not None}
        mixes = self._op in ("mhc_post", "mhc_fused")
        return ({"comb": None} if mixes else {}) | ours | self._form

    def _sample(self, call: dict[str, Any], device: torch.device) -> dict[str, Any]:
        draws = Draws(device)
        per_token = (name for name in call if self._names.get(name) in _PER_TOKEN)
        return call | {name: draws.rows_like(call[name], _TRIAL_TOKENS) for name in per_token}
