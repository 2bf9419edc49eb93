"""A comparison's charts, as SVG."""

import io
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from unimq.compare.results import Comparison
from unimq.compare.tables import PERCENTILES, spread, works

#: Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")


class Panel(NamedTuple):
    title: str
    #: For each group of bars: its label, its work and its figure.
    groups: list[tuple[str, str, str]]
    form: str


def panels(comparison: Comparison) -> dict[str, Panel]:
    rated = works(comparison, "per_second")
    timed = [(p.removesuffix("_ms"), "latency", p) for p in PERCENTILES if works(comparison, p)]
    every = {
        "speed": Panel("Messages a second: more is better", [(w, w, "per_second") for w in rated], ",.0f"),
        "cpu": Panel("Client CPU, µs a message: less is better", [(w, w, "cpu_us") for w in rated], ",.0f"),
        "latency": Panel(
            f"Latency at {comparison.workload.rate:,} a second, ms: less is better", timed, ".1f"
        ),
    }
    return {name: panel for name, panel in every.items() if panel.groups}


def svg(comparison: Comparison, *chosen: Panel) -> str:
    """The panels, one below the other."""
    heights = [1 + len(panel.groups) * (0.15 + 0.17 * len(comparison.brokers)) for panel in chosen]
    # The salt keeps the IDs of two charts in one page apart, and the same from one run to the next.
    style = {"svg.hashsalt": str(chosen), "svg.fonttype": "none", "text.parse_math": False}
    with matplotlib.rc_context(style):  # type: ignore[arg-type]
        figure = Figure(figsize=(8, sum(heights) or 1), layout="constrained")
        if chosen:
            grid = figure.subplots(len(chosen), squeeze=False, height_ratios=heights)
            for [axes], panel in zip(grid, chosen, strict=True):
                _draw(axes, comparison, panel)
            figure.legend(
                *grid[0][0].get_legend_handles_labels(), loc="outside upper right", ncols=3, frameon=False
            )
        figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
    return "<svg" + text.getvalue().partition("<svg")[2]


def _draw(axes: Axes, comparison: Comparison, panel: Panel) -> None:
    """A bar is the median round, and its whisker spans all of them."""
    thickness = 0.8 / len(comparison.brokers)
    for index, broker in enumerate(comparison.brokers):
        bars = {
            row + index * thickness: found
            for row, (_, work, figure) in enumerate(panel.groups)
            if (found := spread(broker, work, figure))
        }
        axes.barh(
            list(bars),
            [bar.median for bar in bars.values()],
            thickness,
            align="edge",
            xerr=[[b.median - b.least for b in bars.values()], [b.most - b.median for b in bars.values()]],
            error_kw={"elinewidth": 0.8},
            color=_COLOURS[index % len(_COLOURS)],
            label=f"{broker.name} (failed)" if broker.failure else f"{broker.name} {broker.version}",
        )
        for top, bar in bars.items():
            label, end = format(bar.median, panel.form), (bar.most, top + thickness / 2)
            axes.annotate(label, end, (3, 0), textcoords="offset points", va="center", fontsize=8)
    axes.set_yticks([row + 0.4 for row in range(len(panel.groups))], [group[0] for group in panel.groups])
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if panel.form == ",.0f" else "{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(panel.title, loc="left", fontsize=11)
