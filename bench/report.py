"""Draws the table and the chart of docs/performance.md from the benchmark's JSON."""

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
}
_TABLE = re.compile(r"(<!-- table -->\n).*?(<!-- /table -->)", re.DOTALL)

Report = dict[str, Any]


def _times(case: Report) -> dict[str, float]:
    return {name: result["us"] for name, result in case["results"].items() if "us" in result}


def table_row(case: Report, columns: Sequence[str] = tuple(LABELS)) -> str:
    times = _times(case)

    def cell(name: str) -> str:
        result = case["results"].get(name)
        if result is None:
            return "-"
        if name not in times:
            return "failed" if "failed" in result else "skipped"
        text = f"{times[name]:.2f}"
        text = f"**{text}**" if times[name] == min(times.values()) else text
        return text + (f" ({result['after_gemm_us']:.2f})" if "after_gemm_us" in result else "")

    cells = [f"`{case['op']}`", case["shape"], f"{case['floor_us']:.2f}", *map(cell, columns)]
    return f"| {' | '.join(cells)} |"


def table_head(columns: Sequence[str] = tuple(LABELS)) -> str:
    names = " | ".join(LABELS[name] for name in columns)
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
    rows = [table_row(case, columns) for case in cases]
    return "\n".join([caption, "", table_head(columns), *rows]) + "\n"


def _draw_chart(report: Report, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    timed = [(case, _times(case)) for case in report["cases"]]
    timed = [(case, times) for case, times in timed if "lathe" in times and len(times) > 1]
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(timed)), layout="constrained")
    axes = figure.subplots()
    for row, (case, times) in enumerate(timed):
        ours = times.pop("lathe")
        peer = min(times, key=times.__getitem__)
        bars = [(ours, -0.2, "#1f6fb2", "lathe"), (times[peer], 0.2, "#b9bec4", "fastest peer")]
        for time, shift, colour, label in bars:
            ratio = time / case["floor_us"]
            axes.barh(row + shift, ratio, 0.4, color=colour, label=label if row == 0 else None)
        axes.text(
            times[peer] / case["floor_us"], row + 0.25, f" {LABELS[peer]}", va="center", size=7
        )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(
        range(len(timed)), [f"{case['op']} {case['shape']}" for case, _ in timed], size=8
    )
    axes.set_ylim(len(timed) - 0.4, -0.6)
    axes.margins(x=0.15)
    axes.set_xlabel("Time over that of a copy of as many bytes (shorter is faster)")
    axes.set_title(f"{report['gpu']}, {report['dtype']}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "lathe"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def update_docs(report: Report, folder: Path) -> None:
    if report.get("version") != FORMAT_VERSION:
        raise ValueError(f"the results have version {report.get('version')}, not {FORMAT_VERSION}")
    page = folder / "performance.md"
    text, count = _TABLE.subn(lambda m: m[1] + table(report) + m[2], page.read_text())
    if count != 1:
        raise ValueError(f"{page} must have one table between <!-- table --> and <!-- /table -->")
    _draw_chart(report, folder / "performance.svg")
    page.write_text(text)
