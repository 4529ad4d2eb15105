"""The pages of a verdict, a trace and a comparison, from figures already measured."""

from typing import TYPE_CHECKING

from spherical_steering.reports import tables
from spherical_steering.reports.document import Chart, Document, Point, Section, Shaded
from spherical_steering.steering.report import Report

if TYPE_CHECKING:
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
    chart = Chart(name="methods", y_label=GAIN, series=series, style="rows")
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
