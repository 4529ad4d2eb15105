"""Draws a chart, at the width of a column in a paper."""

import io
from typing import Any

from spherical_steering.errors import check_extra
from spherical_steering.reports.document import Chart, Point

# Okabe and Ito's colours, which stay apart under colour blindness. Markers differ as well.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")
MARKERS = "osD^vPX"
STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ececec",
    "font.size": 9,
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "svg.hashsalt": "figure",
    "text.parse_math": False,
}


def draw(chart: Chart, kind: str) -> bytes:
    """As "svg", "pdf" or "png". No global setting is changed and no window is opened."""
    check_extra("plots", "matplotlib")
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(STYLE):
        rows = sum(map(len, chart.series.values()))
        height = max(1.6, 0.8 + 0.3 * rows) if chart.style == "rows" else 3.0
        figure = Figure(figsize=(4.4, height), layout="constrained")
        axes = figure.subplots()
        (_rows if chart.style == "rows" else _series)(axes, chart)
        if chart.mark is not None:
            axes.axvline(
                chart.mark[0], color="#555555", linestyle=":", linewidth=1, label=chart.mark[1]
            )
        if len(axes.get_legend_handles_labels()[1]) > 1:
            figure.legend(loc="outside upper center", ncols=3, fontsize=8)
        buffer = io.BytesIO()
        figure.savefig(buffer, format=kind, dpi=200)
    return buffer.getvalue()


def _series(axes: Any, chart: Chart) -> None:
    for index, (name, points) in enumerate(chart.series.items()):
        colour, xs, ys = COLOURS[index % len(COLOURS)], [p.x for p in points], [p.y for p in points]
        lows, highs = zip(*map(_interval, points), strict=True)
        if chart.style == "steps":
            axes.fill_between(xs, ys, step="mid", color=colour, alpha=0.15, linewidth=0)
            axes.step(xs, ys, where="mid", color=colour, label=name, linewidth=1.2)
            continue
        line = "-" if chart.style == "lines" else ""
        marker = MARKERS[index % len(MARKERS)]
        axes.plot(xs, ys, linestyle=line, marker=marker, markersize=3.5, color=colour, label=name)
        if line:
            axes.fill_between(xs, lows, highs, color=colour, alpha=0.12, linewidth=0)
        else:
            axes.vlines(xs, lows, highs, color=colour, alpha=0.5, linewidth=1)
        for each in points:
            axes.annotate(
                each.label, (each.x, each.y), (3, 4), textcoords="offset points", fontsize=7
            )
    if all(each.x.is_integer() for points in chart.series.values() for each in points):
        axes.locator_params(axis="x", integer=True)
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)


def _rows(axes: Any, chart: Chart) -> None:
    points = [(index, each) for index, own in enumerate(chart.series.values()) for each in own]
    for row, (index, each) in enumerate(points):
        colour = COLOURS[index % len(COLOURS)]
        axes.hlines(row, *_interval(each), color=colour, linewidth=1.5)
        axes.plot(each.y, row, "o", color=colour, markersize=4.5)
    axes.axvline(0, color="#555555", linewidth=0.8)
    axes.set_yticks(range(len(points)), [each.label for _, each in points])
    axes.set(xlabel=chart.y_label, ylim=(len(points) - 0.5, -0.5))


def _interval(point: Point) -> tuple[float, float]:
    return (
        (point.y, point.y) if point.low is None or point.high is None else (point.low, point.high)
    )
