"""The convolution and the delta rule of one layer, on an engine's packed rows and pools."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import lathe


class LayerForm(NamedTuple):
    """What the kernels and the comparison depend on. Heads are those of one rank."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    width: int
    silu: bool
    double_beta: bool
    dtype: torch.dtype
    weight_dtype: torch.dtype
    bias_dtype: torch.dtype | None
    window_dtype: torch.dtype
    state_dtype: torch.dtype
    record_dtype: torch.dtype | None = None  # with replay

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def entries(self) -> list[dict[str, Any]]:
        heads = ("key_heads", "value_heads", "key_dim", "value_dim", "dtype", "state_dtype")
        rule = {name: getattr(self, name) for name in heads}
        convolution = {
            "channels": self.channels,
            "width": self.width,
            "silu": self.silu,
            "dtype": self.dtype,
            "weight": self.weight_dtype,
            "bias": self.bias_dtype or "none",
            "state_dtype": self.window_dtype,
        }
        replay = {"op": "gated_delta_decode", **rule, "record_dtype": self.record_dtype}
        return [
            *[replay] * (self.record_dtype is not None),
            {"op": ["gated_delta_decode", "gated_delta_prefill"], **rule},
            {"op": "causal_conv1d", **convolution},
        ]


class Layer(NamedTuple):
    form: LayerForm
    weight: Tensor
    bias: Tensor | None
    A_log: Tensor
    dt_bias: Tensor
    first_valid_slot: int

    def convolve(self, x: Tensor, windows: Tensor, **batch: Any) -> Tensor:
        return lathe.causal_conv1d(
            x, self.weight, self.bias, silu=self.form.silu, pool=windows,
            first_valid_slot=self.first_valid_slot, **batch,
        )  # fmt: skip

    def apply(
        self,
        rule: Callable[..., Tensor],
        rows: Tensor,
        a: Tensor,
        b: Tensor,
        states: Tensor,
        **batch: Any,
    ) -> Tensor:
        """`rows` is the convolution's result, with q, k and v side by side."""
        form, tokens, stride = self.form, rows.shape[0], rows.stride(0)
        keys = form.key_heads * form.key_dim

        def heads(start: int, count: int, size: int) -> Tensor:
            offset = rows.storage_offset() + start
            return rows.as_strided((tokens, count, size), (stride, size, 1), offset)

        return rule(
            heads(0, form.key_heads, form.key_dim),
            heads(keys, form.key_heads, form.key_dim),
            heads(2 * keys, form.value_heads, form.value_dim),
            a, b, gate_form="raw", A_log=self.A_log, dt_bias=self.dt_bias, l2norm=True,
            double_beta=form.double_beta, pool=states, first_valid_slot=self.first_valid_slot,
            **batch,
        )  # fmt: skip
