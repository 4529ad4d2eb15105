"""The pages of a verdict, a trace, a comparison and a benchmark, from figures already measured."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from spherical_steering.reports import tables
from spherical_steering.reports.document import Chart, Document, Point, Section, Shaded
from spherical_steering.steering.report import Report

if TYPE_CHECKING:
    from spherical_steering.benchmarks.results import Result
    from spherical_steering.models.trace import Trace
    from spherical_steering.search.comparison import Comparison

GAIN = "Gain in pairs won (points)"


def report_document(report: Report) -> Document:
    """Tables alone, so that it needs no extra."""
    sections = [
        Section(title="Figures", table=tables.figures_table(report)),
        Section(title="Controls", table=tables.controls_table(report)),
        Section(title="Strengths", table=tables.strengths_table(report)),
        Section(title="Samples", table=tables.samples_table(report)),
    ]
    return Document(
        title="Verdict", facts=tables.report_facts(report), report=report, sections=sections
    )


def trace_document(trace: "Trace") -> Document:
    samples = [
        Shaded(
            prompt=f"{f'Layer {key}' if isinstance(key, int) else key}, row {row}",
            plain="",
            pieces=[(f" {column} ", angle) for column, angle in enumerate(angles)],
        )
        for key, rows in trace.angle.items()
        for row, angles in enumerate(rows.rad2deg().tolist())
    ]
    text = "Each input token's column, shaded by how far it was turned."
    return Document(title="Trace", sections=[Section(title="Angles", text=text, samples=samples)])


def comparison_document(comparison: "Comparison") -> Document:
    compared = comparison.table
    series = {
        name: [
            Point.gain(0, row.gain.summed.pairs, label or row.method)
            for row in rows
            if row and row.gain
        ]
        for name, label, rows in (
            ("methods", "", compared.rows),
            ("control", "prompting", [compared.prompting]),
        )
    }
    chart = Chart(name="methods", x_label="method", y_label=GAIN, series=series, style="rows")
    assert comparison.winner.report is not None
    return Document(
        title=f"Methods on {compared.model or 'one model'}: {compared.winner} wins",
        facts=tables.comparison_facts(compared),
        report=comparison.winner.report,
        sections=[
            Section(title="Under one budget", chart=chart, table=tables.comparison_table(compared)),
            Section(
                title="The winner's answers", table=tables.samples_table(comparison.winner.report)
            ),
        ],
    )


def benchmark_document(results: Sequence["Result"]) -> Document:
    series: dict[str, list[Point]] = {}
    for each in results:
        label = f"{each.benchmark}, {each.method}"
        series.setdefault(each.benchmark, []).append(Point.gain(0, each.headline, label))
    y_label = "Gain in accuracy (points)"
    chart = Chart(
        name="benchmarks", x_label="benchmark", y_label=y_label, series=series, style="rows"
    )
    text = "Question counts are in brackets. A star marks a split that is not the paper's."
    sections = [
        Section(title="Accuracy", text=text, chart=chart, table=tables.results_table(results))
    ]
    sections += [
        Section(
            title=f"{each.benchmark}, {each.method}",
            text=". ".join(f"{name}: {fact}" for name, fact in tables.result_facts(each).items())
            + ".",
            table=tables.result_table(each),
        )
        for each in results
    ]
    return Document(title=f"Benchmarks on {results[0].model or 'one model'}", sections=sections)
