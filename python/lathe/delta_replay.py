"""Replay: decode that writes a state once a ring. docs/replay.md describes the keywords."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypedDict

from lathe._launch import launch
from lathe._options import LaunchOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


class RingOptions(TypedDict, total=False):
    ring_k: Any
    ring_u: Any
    ring_g: Any
    ring_k_low: Any
    ring_u_low: Any
    ring_indices: Any
    cursors: Any
    ring_starts: Any
    cursors_by_slot: bool
    summed_gates: bool
    batch_invariant: bool  # plain decode's bits, from fp32 states and records


class ReplayOptions(RingOptions, total=False):
    """What decode and the layer take."""

    force_flush: Any
    ring_length: int  # the ring's rows by default
    ring_drafts: bool


class FlushOptions(LaunchOptions, RingOptions, total=False):
    write_indices: Any
    first_valid_slot: int
    head_map: Literal["grouped", "cyclic"]  # "grouped" by default


class AdvanceOptions(LaunchOptions, total=False):
    ring_starts: Any
    indices: Any  # with them, the cursors are by slot
    first_valid_slot: int
    tokens: int  # of each sequence; 1 by default
    cu_seqlens: Any
    accepted: Any  # with it, the step's tokens were drafts
    force_flush: Any
    ring_length: int


def gated_delta_flush(pool: Any, indices: Any, **options: Unpack[FlushOptions]) -> None:
    """Stores the up-to-date states of these slots. If that is in place, then zero their cursors."""
    launch("gated_delta_flush", {"pool": pool, "indices": indices, **options}, ())


def gated_delta_advance(cursors: Any, ring_rows: int, **options: Unpack[AdvanceOptions]) -> None:
    """Moves the cursors past a step, once all layers have taken it."""
    launch("gated_delta_advance", {"cursors": cursors, "ring_rows": ring_rows, **options}, ())
