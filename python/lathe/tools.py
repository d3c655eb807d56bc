"""Settings, counters, and what the `lathe` command does. Reports are those of its `--json`."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from lathe import _native
from lathe.errors import ArgumentError, from_status

Path = str | os.PathLike[str]
Report = dict[str, Any]
Manifest = Path | Mapping[str, Any] | Sequence[Mapping[str, Any]]
LogLevel = Literal["off", "error", "warning", "info", "debug"]

_LOG_LEVELS = (None, "off", "error", "warning", "info", "debug")


class Counters(NamedTuple):
    """Kernels found in memory, read from disk and compiled, and failures of the cache."""

    memory_hits: int
    disk_hits: int
    compiles: int
    cache_errors: int


def configure(
    *,
    cache_dir: Path | None = None,
    jit: bool | None = None,
    log: LogLevel | None = None,
    cache_layers: Sequence[Path] | None = None,
    record: Path | None = None,
    tuning: Path | None = None,
) -> None:
    """Starts afresh with these settings, and with the environment's for those left out.

    The counters go back to zero. Captured graphs stay valid.
    """
    if log not in _LOG_LEVELS:
        raise ArgumentError(f"configure: log must be one of {_LOG_LEVELS[1:]}, got {log!r}")
    if isinstance(cache_layers, str | os.PathLike):
        raise ArgumentError("configure: cache_layers must be a list of folders")
    layers = None if cache_layers is None else ":".join(os.fspath(p) for p in cache_layers)
    if cache_layers and layers and layers.count(":") >= len(cache_layers):
        raise ArgumentError("configure: the path of a layer must not have a colon")
    folder, *files = (
        None if p is None else os.fsencode(p) for p in (cache_dir, layers, record, tuning)
    )
    _native.configure(folder, 0 if jit is None else 1 if jit else 2, _LOG_LEVELS.index(log), *files)


def counters() -> Counters:
    """Where this process's kernels have come from since the last `configure`."""
    return Counters(*_native.counters())


def _spell(value: Any) -> Any:
    """What JSON has no form for: NumPy's numbers, ranges, and dtypes such as torch.bfloat16."""
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, range | set) else str(value)


def _to_json(value: object) -> str:
    return json.dumps(value, default=_spell)


def _manifest_text(manifest: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> str:
    if not isinstance(manifest, Mapping):
        return _to_json({"version": 1, "ops": manifest})
    return _manifest_text([manifest]) if "op" in manifest else _to_json(manifest)


def _paths_and_texts(
    manifests: Sequence[Manifest],
) -> tuple[tuple[bytes | None, ...], tuple[str | None, ...]]:
    return (
        tuple(os.fsencode(m) if isinstance(m, str | os.PathLike) else None for m in manifests),
        tuple(None if isinstance(m, str | os.PathLike) else _manifest_text(m) for m in manifests),
    )


def _path_and_text(document: Any) -> tuple[bytes | None, str | None]:
    if isinstance(document, str | os.PathLike):
        return os.fsencode(document), None
    return None, _to_json(document.to_dict() if hasattr(document, "to_dict") else document)


def warmup(
    *manifests: Manifest,
    targets: str | Iterable[str] = (),
    jobs: int = 0,
    check: bool = False,
) -> Report:
    """Compiles into the cache every kernel that the manifests need, at any token count.

    A manifest is a file, a dict, one entry, or a list of entries. With `targets`, such as "sm_90",
    no GPU is needed. Raises if a kernel could not be compiled or stored. With `check`, it compiles
    nothing, and raises if a kernel is missing.
    """
    names = (targets,) if isinstance(targets, str) else tuple(targets)
    report: Report = json.loads(_native.warmup(*_paths_and_texts(manifests), names, jobs, check))
    for entry in report["entries"]:
        if entry["status"] == "missing":
            count = f"{report['missing']} of {report['kernels']} kernels are missing"
            raise from_status(f"warmup: {count}, such as {entry['name']}", "not_cached")
        if "error" in entry:
            count = f"{report['failed']} of {report['kernels']} kernels failed"
            raise from_status(f"warmup: {count}; {entry['name']}: {entry['error']}", "compile")
    return report


def prepare(*manifests: Manifest, device: int = 0, jobs: int = 0) -> Report:
    """Loads on a GPU the kernels that `warmup` would compile, so that no later call loads one."""
    return dict(json.loads(_native.prepare(*_paths_and_texts(manifests), device, jobs)))


def model_manifest(
    config: Any,
    *,
    tp: int = 1,
    dtype: object = None,
    state_dtype: object = None,
    beams: int = 0,
    training: bool = False,
    rules: Path | Mapping[str, Any] | None = None,
    engine: Literal["vllm", "sglang"] | None = None,
    record_dtype: object = None,
) -> Report:
    """The manifest for a Hugging Face config: its path, a dict, or transformers' object.

    It has a "comment" if no rule names the model, and its ops were inferred.
    """
    if tp == 0:
        raise ArgumentError("tp must not be 0")
    main, state, record = (
        None if kind is None else _spell(kind) for kind in (dtype, state_dtype, record_dtype)
    )
    own_rules = (None, None) if rules is None else _path_and_text(rules)
    manifest = _native.model_manifest(
        *_path_and_text(config), main, state, tp, beams, training, *own_rules, engine, record
    )
    return dict(json.loads(manifest))


def explain(
    op: str,
    *,
    target: str | None = None,
    config: str | None = None,
    source: bool = False,
    plan_only: bool = False,
    **fields: object,
) -> Report:
    """The plan for a problem, as in `explain("rms_norm", hidden=4096, dtype="bf16", rows=8)`."""
    problem = _to_json({"op": op, **fields})
    return dict(json.loads(_native.explain(problem, target, config, source, plan_only)))


def bench(
    op: str, *, config: str | None = None, sweep: bool = False, device: int = 0, **fields: object
) -> Report:
    """Checks a problem against float64, and times it beside its memory floor."""
    return dict(json.loads(_native.bench(_to_json({"op": op, **fields}), config, sweep, device)))


def doctor() -> Report:
    """The driver, NVRTC, GPUs and cache that were found, and how to mend what is missing."""
    return dict(json.loads(_native.doctor()))
