"""The chart of docs/performance.md: lathe and its strongest peer, in a panel for each family."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullLocator

# Each panel's title, and its ops with the words that tell them apart there.
_COLUMNS = [
    {
        "Norms": {
            "rms_norm": "RMS",
            "add_rms_norm": "add, RMS",
            "add_rms_norm_fp8": "add, RMS, fp8",
            "layer_norm": "Layer",
        },
        "Norms, backward": {
            "rms_norm_backward": "RMS",
            "layer_norm_backward": "Layer",
            "gated_rms_norm_backward": "gated",
        },
    },
    {
        "Delta rule, decode": {
            "gated_delta_decode": "",
            "gated_delta_layer": "layer",
            "gated_delta_replay": "replay",
        },
        "Delta rule, prefill": {
            "gated_delta_prefill": "",
            "gated_delta_prefill_raw": "raw",
            "gated_delta_prefill_ragged": "",
            "gated_delta_prefill_layer": "layer",
        },
        "KDA": {"kda_decode": "decode", "kda_layer": "layer", "kda_prefill": "prefill"},
    },
    {
        "Convolution": {"causal_conv1d": "", "causal_conv1d_backward": "backward"},
        "mHC": {"mhc_fused": "", "mhc_fused_backward": "backward"},
        "Delta rule, training": {"gated_delta_train": "", "kda_train": "KDA"},
        "Beam search": {"beam_step": ""},
    },
]
_OURS, _THEIRS = "#1f6fb2", "#6b7178"
_PEER_STYLE = {False: _THEIRS, True: "white"}


class Row(NamedTuple):
    """Times are over that of the floor."""

    op: str
    shape: str
    ours: float
    theirs: float
    peer: str
    recorded: bool


def _draw_panel(axes: Axes, title: str, words: dict[str, str], rows: Sequence[Row]) -> None:
    for y, row in enumerate(rows):
        axes.plot([row.ours, row.theirs], [y, y], color="#c9cdd2", zorder=1)
        axes.plot(row.theirs, y, "o", color=_THEIRS, markerfacecolor=_PEER_STYLE[row.recorded])
        axes.plot(row.ours, y, "o", color=_OURS, markersize=4.5)
        end = (max(row.ours, row.theirs), y)
        axes.annotate(row.peer, end, (6, 0), textcoords="offset points", va="center", color=_THEIRS)
    # A third of the width is left for the peers' names.
    span = max(1.3, *(max(row.ours, row.theirs) for row in rows))
    axes.set(xscale="log", xlim=(span**-0.06, span**1.5), ylim=(len(rows) - 0.4, -0.6))
    ticks = [1.2, 1.5] if span < 2 else []
    steps = LogLocator(subs=(1, 2, 3, 5) if span < 10 else (1, 3)).tick_values(1, span)
    ticks += [step for step in steps if 1 <= step <= span**1.4]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(rows)), [f"{words[row.op]} {row.shape}".strip() for row in rows])
    axes.tick_params(axis="y", length=0)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_title(title, loc="left", size=10, weight="bold")


def draw(rows: Sequence[Row], card: str, path: Path) -> None:
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "lathe", "font.size": 8}):
        figure = Figure(figsize=(11, 6.8), layout="constrained")
        cells = figure.add_gridspec(1, len(_COLUMNS))
        for index, column in enumerate(_COLUMNS):
            panels = {title: [r for r in rows if r.op in ops] for title, ops in column.items()}
            panels = {title: shown for title, shown in panels.items() if shown}
            if not panels:
                continue
            heights = [len(shown) for shown in panels.values()]
            grid = cells[index].subgridspec(len(panels), 1, height_ratios=heights)
            for place, (title, shown) in enumerate(panels.items()):
                _draw_panel(figure.add_subplot(grid[place]), title, column[title], shown)
        figure.suptitle(
            f"Time over that of a copy of as many bytes, on an {card}. Left is faster.", size=11
        )
        marks = {
            "lathe": (_OURS, _OURS),
            "strongest peer, run by this benchmark": (_THEIRS, _PEER_STYLE[False]),
            "strongest peer, on record": (_THEIRS, _PEER_STYLE[True]),
        }
        handles = [
            Line2D([], [], marker="o", linestyle="", color=edge, markerfacecolor=face, label=label)
            for label, (edge, face) in marks.items()
        ]
        figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
