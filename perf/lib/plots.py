"""The plots of perf/targets, as small SVG files."""

from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullLocator

from lib.measurements import Runs
from lib.tables import NAMES, is_paced, rate

# From Okabe and Ito's palette, which the colour-blind can tell apart.
COLOURS = {"leveret": "#0072b2", "busy-poll": "#56b4e9", "rabbitmq": "#e69f00", "relay": "#555555", "disk": "#009e73"}
MARKERS = {"rabbitmq": "s", "leveret": "o", "relay": "|", "disk": "x"}
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "leveret",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
}


def rates(runs: Runs) -> Figure:
    """Dots, since the length of a bar means nothing on a logarithmic axis."""
    rows = {name: sides for name, sides in runs.items() if not is_paced(sides)}
    figure = Figure(figsize=(7.5, 1 + 0.25 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for side, marker in MARKERS.items():
        if points := [(rate(sides[side]), row) for row, sides in enumerate(rows.values()) if side in sides]:
            size = 11 if marker == "|" else 6
            axes.plot(*zip(*points, strict=True), marker, color=COLOURS[side], ms=size, mew=1.5, label=NAMES[side])
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set(xscale="log", xlabel="Deliveries a second", ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.set(major_formatter=EngFormatter(), minor_locator=NullLocator())
    axes.grid()
    figure.legend(loc="outside upper center", ncols=len(MARKERS))
    return figure


def latencies(runs: Runs) -> Figure:
    figure = Figure(figsize=(7.5, 3), layout="constrained")
    panels: list[Axes] = list(figure.subplots(1, len(runs), sharey=True, squeeze=False)[0])
    lines = {}
    for axes, (name, sides) in zip(panels, runs.items(), strict=True):
        for side, each in sides.items():
            steps = zip(*(run.latency["curve"] for run in each), strict=False)
            curve = [(step[0][0], median(micros for _, micros in step)) for step in steps if 0.3 <= step[0][0] <= 3]
            (lines[NAMES[side]],) = axes.plot(*zip(*curve, strict=True), color=COLOURS[side])
        axes.set_xticks([0.3, 1, 2, 3], ["50", "90", "99", "99.9"])
        axes.set(title=name, yscale="log", xlabel="Percentile")
        axes.grid()
    panels[0].set_ylabel("Publish to delivery, µs")
    panels[0].yaxis.set_major_formatter("{x:,g}")
    panels[0].yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator())
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=len(lines))
    return figure


def draw(runs: dict[str, Runs], folder: Path) -> None:
    with matplotlib.rc_context(STYLE):
        for part, plot in ("throughput", rates), ("features", rates), ("latency", latencies):
            if runs.get(part):
                plot(runs[part]).savefig(folder / f"{part}.svg", metadata={"Date": None, "Creator": None})
