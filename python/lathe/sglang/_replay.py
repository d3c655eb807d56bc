"""SGLang's three kinds of replay, in lathe's keywords. SGLang's own code moves the cursors, and
flushes drafts once they are accepted."""

from typing import Any

from torch import Tensor

# By SGLang's name of each pool.
RING = {"replayssm_d": "ring_u", "replayssm_k": "ring_k", "replayssm_g": "ring_g"}
LOW_PARTS = {"replayssm_rawv": "ring_u_low", "replayssm_rawk": "ring_k_low"}
ONE_STEP = {f"intermediate_ssm_{name}": f"ring_{name}" for name in "ukg"}


def _pools(cache: Any, names: dict[str, str]) -> dict[str, Any]:
    return {ours: getattr(cache, theirs) for theirs, ours in names.items()}


def updates_in(cache: Any) -> Tensor | None:
    """The ring of u, in whose dtype all records are."""
    of_one_step = getattr(cache, "intermediate_ssm_u", None)
    return cache.replayssm_d if of_one_step is None else of_one_step  # type: ignore[no-any-return]


def for_decode(cache: Any, metadata: Any) -> dict[str, Any]:
    if metadata.replayssm_write_pos is None:
        return {}
    cursors = {"cursors": metadata.replayssm_write_pos}
    return _pools(cache, RING) | cursors | {"force_flush": metadata.replayssm_force_flush}


def for_drafts(cache: Any, pool: Any, units: Tensor | None, rows: Tensor) -> dict[str, Any]:
    """A lasting ring belongs to one of the requests' `units`, and scratch to one of `rows`."""
    if cache.intermediate_ssm_u is not None:
        rings = {name: ring.transpose(1, 2) for name, ring in _pools(cache, ONE_STEP).items()}
        return rings | {"ring_indices": rows, "ring_drafts": True}
    return _pools(cache, RING | LOW_PARTS) | {
        "ring_indices": None if units is None else units[: len(rows)],
        "cursors": pool.replayssm_spec_write_pos,
        "ring_starts": pool.replayssm_cache_base,
        "ring_length": cache.replayssm_g.shape[2],
        "cursors_by_slot": True,
        "ring_drafts": True,
    }
