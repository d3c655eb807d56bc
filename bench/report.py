"""Draws the table and the chart of docs/performance.md from the benchmark's JSON."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
LABELS = {
    "lathe": "lathe",
    "plain": "lathe's plain ops",
    "eager": "PyTorch",
    "compile": "torch.compile",
    "liger": "Liger",
    "fla": "FLA",
    "flashqla": "FlashQLA",
    "cudnn": "cuDNN",
    "sglang": "SGLang",
    "tilekernels": "TileKernels",
}
_TABLE = re.compile(r"(<!-- table -->\n).*?(<!-- /table -->)", re.DOTALL)

Report = dict[str, Any]


def _times(case: Report) -> dict[str, float]:
    return {name: result["us"] for name, result in case["results"].items() if "us" in result}


def _recorded_peers(report: Report) -> dict[tuple[str, str], Report]:
    """Times of peers that the benchmark cannot run. They count only for their card and dtype."""
    records = json.loads(Path(__file__).with_name("recorded_peers.json").read_text())
    if any(records[key] != report[key] for key in ("gpu", "dtype")):
        return {}
    return {(case["op"], case["shape"]): case for case in records["cases"]}


def table_row(
    case: Report, columns: Sequence[str] = tuple(LABELS), record: Report | None = None
) -> str:
    times = _times(case) | ({"recorded": record["us"]} if record else {})

    def time_of(name: str) -> str:
        text = f"{times[name]:.2f}"
        return f"**{text}**" if times[name] == min(times.values()) else text

    def cell(name: str) -> str:
        if name == "recorded" and record:
            return f"{time_of(name)} {record['peer']}"
        result = case["results"].get(name)
        if result is None:
            return "-"
        if name not in times:
            return "failed" if "failed" in result else "skipped"
        behind = f" ({result['after_gemm_us']:.2f})" if "after_gemm_us" in result else ""
        return time_of(name) + behind

    cells = [f"`{case['op']}`", case["shape"], f"{case['floor_us']:.2f}", *map(cell, columns)]
    return f"| {' | '.join(cells)} |"


def table_head(columns: Sequence[str] = tuple(LABELS)) -> str:
    names = " | ".join((LABELS | {"recorded": "On record"})[name] for name in columns)
    return f"| Op | Shape | Floor | {names} |\n|---|---|{'--:|' * (len(columns) + 1)}"


def table(report: Report) -> str:
    cases = report["cases"]
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    caption = (
        f"Microseconds for one call in {report['dtype']} on an {report['gpu']}. With {versions}."
    )
    if any("after_gemm_us" in result for case in cases for result in case["results"].values()):
        caption += " Times in brackets are behind a matrix product."
    columns = [name for name in LABELS if any(name in case["results"] for case in cases)]
    recorded = _recorded_peers(report)
    columns += ["recorded"] if recorded else []
    rows = [table_row(case, columns, recorded.get((case["op"], case["shape"]))) for case in cases]
    return "\n".join([caption, "", table_head(columns), *rows]) + "\n"


def draw_chart(report: Report, path: Path) -> None:
    from bench import chart  # matplotlib is needed only here

    recorded, rows = _recorded_peers(report), []
    for case in report["cases"]:
        op, shape, floor, times = case["op"], case["shape"], case["floor_us"], _times(case)
        ours = times.pop("lathe", None)
        peers = [(time, LABELS[name], False) for name, time in times.items() if name != "plain"]
        if record := recorded.get((op, shape)):
            peers.append((record["us"], record["peer"].split()[0], True))
        if ours is not None and peers:
            theirs, peer, on_record = min(peers)
            rows.append(chart.Row(op, shape, ours / floor, theirs / floor, peer, on_record))
    chart.draw(rows, report["gpu"], path)


def update_docs(report: Report, folder: Path) -> None:
    if report.get("version") != FORMAT_VERSION:
        raise ValueError(f"the results have version {report.get('version')}, not {FORMAT_VERSION}")
    page = folder / "performance.md"
    text, count = _TABLE.subn(lambda m: m[1] + table(report) + m[2], page.read_text())
    if count != 1:
        raise ValueError(f"{page} must have one table between <!-- table --> and <!-- /table -->")
    draw_chart(report, folder / "performance.svg")
    page.write_text(text)
