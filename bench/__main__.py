"""Checks and times lathe, the memory floor and the peers that are installed.

examples:
  python -m bench --json results.json
  python -m bench norm --op rms_norm --shape 512x5120 --shape 64x8191 --only eager --only liger
  python -m bench --draw docs/performance.json
"""

import argparse
import json
import sys
from importlib import import_module, metadata
from pathlib import Path

from bench import report

FAMILIES = ["norm", "delta", "decoding", "packed", "mhc", "training", "beam"]
_PACKAGES = ["lathe-kernels", "torch", "triton", "liger-kernel", "fla-core", "flash-qla"]
_PACKAGES += ["nvidia-cudnn-frontend", "sglang", "tile-kernels"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m bench", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("family", nargs="?", default="all", choices=["all", *FAMILIES])
    parser.add_argument("--op", action="append", help="only this op; repeatable")
    parser.add_argument("--shape", action="append", help="in place of the default ones; repeatable")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--only", action="append", choices=list(report.LABELS), help="beside lathe")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument(
        "--draw", type=Path, metavar="JSON", help="redraw docs/ from results; needs no GPU"
    )
    return parser


def _versions() -> dict[str, str]:
    found = {d.name.replace("_", "-"): d.version for d in reversed([*metadata.distributions()])}
    return {name: found[name] for name in _PACKAGES if name in found}


def _run(options: argparse.Namespace) -> int:
    import torch

    from bench.measure import floors_of, measure

    names = FAMILIES if options.family == "all" else [options.family]
    families = [import_module(f"bench.{name}").FAMILY for name in names]
    known = {op: family for family in families for op in family.shapes}
    if unknown := set(options.op or ()) - set(known):
        raise ValueError(f"unknown op {', '.join(sorted(unknown))}; the ops are {', '.join(known)}")
    cases = [
        known[op].make_case(op, shape.lower(), options.dtype)
        for op in options.op or known
        for shape in options.shape or known[op].shapes[op]
    ]
    if not torch.cuda.is_available():
        raise ValueError("PyTorch sees no GPU")

    contenders = list(dict.fromkeys(["lathe", *(options.only or report.LABELS)]))
    results: report.Report = {
        "version": report.FORMAT_VERSION,
        "gpu": torch.cuda.get_device_name(),
        "dtype": options.dtype,
        "versions": _versions(),
        "cases": [],
    }
    notes: dict[str, None] = {}
    print(report.table_head())
    for case, floor in zip(cases, floors_of(cases), strict=True):
        measured = measure(case, contenders, floor)
        results["cases"].append(measured)
        print(report.table_row(measured), flush=True)
        for name, result in measured["results"].items():
            if "skipped" in result:
                notes[f"{name} was skipped: {result['skipped']}"] = None
            if "failed" in result:
                notes[f"{name} failed on {case.op} {case.shape}: {result['failed']}"] = None
            if "host_us" in result:
                notes[
                    f"{name} takes {result['host_us']} us of host time on {case.op} {case.shape}"
                ] = None
        # After each case, so that a run cut short keeps what it measured.
        if options.json:
            options.json.write_text(json.dumps(results, indent=1) + "\n")
    print("", *notes, sep="\n")
    return 0 if all("us" in case["results"]["lathe"] for case in results["cases"]) else 1


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    try:
        if not options.draw:
            return _run(options)
        report.update_docs(
            json.loads(options.draw.read_bytes()), Path(__file__).parents[1] / "docs"
        )
        return 0
    except (ValueError, OSError, ImportError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
