"""Keywords that several families have."""

from typing import Any, TypedDict


class LaunchOptions(TypedDict, total=False):
    config: str | None  # one of explain(...)["configs"], to force it
    stream: int | None  # a CUDA stream's handle; by default the framework's current stream


class StateOptions(LaunchOptions, total=False):
    """Where the sequences and their states lie."""

    cu_seqlens: Any
    initial_state: Any
    final_state: Any
    pool: Any
    indices: Any
    write_indices: Any
    accepted: Any  # not for prefill
    has_initial_state: Any
    first_valid_slot: int
    checkpoint_offsets: Any
    checkpoint_indices: Any
