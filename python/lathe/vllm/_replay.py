"""vLLM's ReplaySSM, in lathe's keywords. vLLM's own code moves the cursors."""

from typing import Any

from torch import Tensor

from lathe._engines.plugin import Unfit, require_signature
from lathe._engines.trial import Draws


def _planner() -> Any:
    from vllm.model_executor.layers.mamba.ops.ssu_dispatch import plan_replayssm_decode

    return plan_replayssm_decode


def require_known_pools(layer: Any) -> None:
    pools = len(layer.get_state_dtype())
    if pools != (6 if layer.use_replayssm else 2):
        raise Unfit(f"it keeps {pools} pools, and lathe knows 2, or 6 with ReplaySSM")
    if layer.use_replayssm:
        require_signature(
            _planner(),
            "ring_pos state_batch_indices write_pos is_flush buffer_len seq_lens align_block_size "
            "pad_slot_id",
        )


def draw_rings(layer: Any, slots: int, draws: Draws) -> list[Tensor]:
    """Records and cursors for a comparison, in which every other slot is due for a flush."""
    shapes, dtypes = layer.get_state_shape()[2:], layer.get_state_dtype()[2:]
    sizes = (0.1, layer.head_k_dim**-0.5, 0.05, 0)
    u, k, g, cursors = (
        draws.normal((slots, *shape), dtype, size)
        for shape, dtype, size in zip(shapes, dtypes, sizes, strict=True)
    )
    cursors[::2] = layer.replayssm_buffer_len - 1
    cursors[1::2] = layer.replayssm_buffer_len // 3
    return [u, k, -g.abs(), cursors]


class Rings:
    """Those of one layer."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._records = dict(zip(("ring_u", "ring_k", "ring_g"), layer.kv_cache[2:5], strict=True))

    def for_decode(self, metadata: Any, slots: Tensor) -> dict[str, Any]:
        """The first layer of a step also works out the cursors of all."""
        layer, count = self._layer, len(slots)
        if layer._plans_replayssm_decode:
            _planner()(
                layer._replayssm_ring_start, slots, metadata.write_pos_d, metadata.is_flush_d,
                layer.replayssm_buffer_len, metadata.replayssm_seq_lens_d,
                metadata.replayssm_align_block_size,
            )  # fmt: skip
        cursors = {"cursors": metadata.write_pos_d[:count]}
        return self._records | cursors | {"force_flush": metadata.is_flush_d[:count]}

    def for_drafts(self) -> dict[str, Any]:
        return self._records | {
            "cursors": self._layer._replayssm_prev_num_accepted,
            "ring_starts": self._layer._replayssm_ring_start,
            "ring_length": self._layer.replayssm_buffer_len,
            "cursors_by_slot": True,
            "ring_drafts": True,
            "summed_gates": True,
        }

    def empty(self, slots: Tensor) -> None:
        """After a prefill. With drafts, vLLM's runner does this."""
        layer = self._layer
        if layer._plans_replayssm_decode and not layer.use_replayssm_trackers:
            layer._replayssm_ring_start.index_fill_(0, slots.long(), 0)
