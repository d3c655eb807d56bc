"""The convolution and the delta rule of one layer, on an engine's packed rows and pools."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

import lathe
from lathe._engines.norm import gate_mode_of

ONE_CALL = "the delta-rule layer in one call"
# Past this many sequences with drafts, three launches are faster than one.
MOST_FUSED_DRAFTS = 16


class GatedNorm(NamedTuple):
    weight: Tensor
    eps: float
    gate_mode: Literal["silu", "sigmoid"]


def norm_of(layer: Any) -> GatedNorm:
    """Both engines' layers give their norm the same names."""
    return GatedNorm(layer.norm.weight, layer.norm.eps, gate_mode_of(layer.norm.activation))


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
    channel_decay: bool = False
    lower_bound: float | None = None

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def decays(self) -> tuple[int, ...]:
        """The shape of a token's gate."""
        return (self.value_heads, self.key_dim) if self.channel_decay else (self.value_heads,)

    @property
    def fuses(self) -> bool:
        """Whether it takes one call. With replay, three are as fast, and faster when large."""
        return self.silu and self.record_dtype is None

    def _rule(self) -> dict[str, Any]:
        keys = ("key_heads", "value_heads", "key_dim", "value_dim", "dtype", "state_dtype")
        return {name: getattr(self, name) for name in (*keys, "channel_decay")}

    def fused_entry(self, norm: GatedNorm) -> dict[str, Any]:
        return {
            "op": "gated_delta_layer",
            **self._rule(),
            "width": self.width,
            "conv_weight": self.weight_dtype,
            "conv_bias": self.bias_dtype or "none",
            "window_dtype": self.window_dtype,
            "norm_weight": norm.weight.dtype,
            "prompts": True,
        }

    def entries(self) -> list[dict[str, Any]]:
        rule = self._rule()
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

    def whole(
        self, norm: GatedNorm, x: Tensor, z: Tensor, a: Tensor, b: Tensor, **batch: Any
    ) -> Any:
        """The convolution, the rule and the norm. `batch` has the pools too."""
        return lathe.gated_delta_layer(
            x, z, a, b, conv_weight=self.weight, conv_bias=self.bias, norm_weight=norm.weight,
            eps=norm.eps, gate_mode=norm.gate_mode, **self._options(), **batch,
        )  # fmt: skip

    def _options(self) -> dict[str, Any]:
        return {
            "A_log": self.A_log.flatten(),
            "dt_bias": self.dt_bias,
            "double_beta": self.form.double_beta,
            "lower_bound": self.form.lower_bound,
            "first_valid_slot": self.first_valid_slot,
        }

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
            a, b, gate_form="raw" if form.lower_bound is None else "bounded", l2norm=True,
            pool=states, **self._options(), **batch,
        )  # fmt: skip
