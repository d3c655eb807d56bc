from collections.abc import Callable
from typing import Any, TypeAlias

version: str

def configure(
    cache_dir: bytes | None,
    jit: int,
    log_level: int,
    layers: bytes | None,
    record: bytes | None,
    tuning: bytes | None,
    /,
) -> None: ...
def counters() -> tuple[int, int, int, int]: ...
def add_nvrtc_path(path: bytes, /) -> None: ...
def warmup(
    paths: tuple[bytes | None, ...],
    texts: tuple[str | None, ...],
    targets: tuple[str, ...],
    jobs: int,
    check: bool,
    /,
) -> str: ...
def prepare(
    paths: tuple[bytes | None, ...], texts: tuple[str | None, ...], device: int, jobs: int, /
) -> str: ...
def model_manifest(
    path: bytes | None,
    text: str | None,
    dtype: str | None,
    state_dtype: str | None,
    tp: int,
    beams: int,
    training: bool,
    rules_path: bytes | None,
    rules_text: str | None,
    engine: str | None,
    record_dtype: str | None,
    /,
) -> str: ...
def explain(
    problem: str, target: str | None, config: str | None, source: bool, plan_only: bool, /
) -> str: ...
def bench(problem: str, config: str | None, sweep: bool, device: int, /) -> str: ...
def doctor() -> str: ...
def beam_slot_size(beams: int, max_length: int, /) -> int: ...
def wait_for_call(stream: int | None, first: object, /) -> None:
    """For the stream that a call with this stream and first array has run on."""

def create_kernel(
    source: str,
    entry: str,
    headers: tuple[tuple[str, str], ...],
    constants: tuple[tuple[str, int, int, float], ...],
    device: int,
    /,
) -> tuple[object, tuple[int, ...]]:
    """A kernel, and the bytes of its parameters. The tuples are the structs of lathe/kernel.h."""

def launch_kernel(
    kernel: object,
    entry: str,
    arguments: tuple[object, ...],
    sizes: tuple[int, ...],
    stream: int | None,
    /,
) -> None:
    """An argument is its bytes, or an array. `sizes` are those of lathe_launch_args, in order."""

_Sizes: TypeAlias = tuple[int, ...]

def command_line(*words: bytes) -> int: ...
def list_ops() -> str: ...
def launch(
    op: str,
    arguments: dict[str, Any],
    outputs: tuple[str, ...],
    allocate: Callable[[str, str, tuple[int, ...] | None, str | None, bool], object] | None,
    /,
) -> bool:
    """Adds the missing `outputs` to `arguments`, from `allocate`.

    That gets name, like, shape, dtype and by_columns.
    Without `allocate`, it serves only an eager call on PyTorch's tensors and current stream that
    autograd need not see. For any other it does nothing, and returns False.
    """

def describe_output(
    op: str, arguments: dict[str, Any], name: str, /
) -> tuple[str, _Sizes, _Sizes, str, bool, bool, tuple[_Sizes, _Sizes, _Sizes]]:
    """A lathe_output's like, axes, shape, dtype, keeps_layout and by_columns.

    Its spans, multiples and divisors come last. A tensor is given as (dtype, shape, strides).
    """
