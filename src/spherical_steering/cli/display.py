"""Results for the terminal, or as JSON."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from spherical_steering.benchmarks import documents
from spherical_steering.reports import tables
from spherical_steering.reports.document import Document
from spherical_steering.reports.document import Table as Figures

if TYPE_CHECKING:
    from spherical_steering.benchmarks.results import Result
    from spherical_steering.integrations.llama_cpp import Export
    from spherical_steering.search.comparison import Comparison
    from spherical_steering.steering.header import Edit, Header
    from spherical_steering.steering.report import Interplay, Report

COLOURS = {"works": "bold green", "unproven": "bold yellow", "harmful": "bold red"}
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show_steering(header: "Header", path: Path | None, as_json: bool) -> None:
    if as_json:
        print(header.model_dump_json(indent=2))
        return
    origin, model = header.origin, header.origin.model
    template = origin.template.name if origin.template else "any"
    shape = f"{model.architecture}, {model.layers} layers of width {model.width}"
    _facts(
        [("File", f"{path} (format {header.format_version})")] * (path is not None)
        + [
            ("Model", f"{model.name or 'unnamed'} ({shape})"),
            ("Method", f"{origin.method}, from {origin.examples} examples"),
            ("Template", f"{template}, steering {origin.positions} positions"),
        ]
        + [("Classes", ", ".join(origin.classes))] * bool(origin.classes)
        + _edits(header.edits)
    )
    if header.report is None:
        _line("Not judged. Run `steer evaluate` on examples that it has not seen.")
    else:
        show_report(header.report, as_json=False)


def show_report(report: "Report", as_json: bool) -> None:
    if as_json:
        print(report.model_dump_json(indent=2))
        return
    _show(tables.samples_table(report), lines=True)
    for table in (tables.figures_table, tables.controls_table, tables.strengths_table):
        _show(table(report))
    _facts([*tables.report_facts(report).items(), *(("Note", note) for note in report.notes)])
    show_verdict(report)


def show_comparison(comparison: "Comparison", as_json: bool) -> None:
    if as_json:
        print(comparison.to_json())
        return
    _show(tables.comparison_table(comparison.table))
    _facts(tables.comparison_facts(comparison.table).items())
    assert comparison.winner.report is not None
    show_verdict(comparison.winner.report)


def show_interplay(interplay: "Interplay", names: Sequence[str], as_json: bool) -> None:
    if as_json:
        print(interplay.model_dump_json(indent=2))
        return
    rows = []
    for name, each in zip(names, interplay.behaviours, strict=True):
        _line(f"All together, on the examples of {name}", "bold")
        show_report(each.report, as_json=False)
        kept = "no clear gain" if each.kept is None else f"{each.kept:.0%}"
        rows.append([name, *map(tables.gain, [*each.under, each.together]), kept])
    _table(
        ("Gain in pairs on the examples of", *(f"{n} alone" for n in names), "Together", "Kept"),
        rows,
    )
    _line(f"Verdict: {interplay.verdict}", COLOURS[interplay.verdict])


def show_export(export: "Export", as_json: bool) -> None:
    if as_json:
        print(export.model_dump_json(indent=2))
        return
    if export.report is not None:
        show_report(export.report, as_json=False)
    _line(export.label, "bold")
    if not export.exact and export.report is None:
        _line("Give examples with --data to fit them to your behaviour and to judge them.")


def show_verdict(report: "Report") -> None:
    _line(f"Verdict: {report.verdict}", COLOURS[report.verdict])
    _line(f"{report.reason} {report.advice}")


def show_answers(
    prompts: Sequence[str], plain: Sequence[str], steered: Sequence[str], as_json: bool
) -> None:
    rows = list(zip(prompts, plain, steered, strict=True))
    if as_json:
        named = [dict(zip(("prompt", "plain", "steered"), row, strict=True)) for row in rows]
        print(json.dumps(named, indent=2))
    else:
        _table(("Prompt", "Plain", "Steered"), rows, lines=True)


def show_results(results: Sequence["Result"]) -> None:
    for result in results:
        _facts(documents.result_facts(result).items())
        _show(documents.result_table(result))
    if len(results) > 1:
        _show(documents.results_table(results))


def show_document(document: Document) -> None:
    _facts(document.facts.items())
    for section in document.sections:
        _line(section.title, "bold")
        _line(section.text)
        if section.table is not None:
            _show(section.table)


def _edits(edits: Sequence["Edit"]) -> list[tuple[str, str]]:
    """Sites with like settings share a line, since some methods edit every layer twice."""
    layers = defaultdict(list)
    for edit in edits:
        gate = edit.gate.model_dump(exclude={"own_direction"}) if edit.gate else {}
        numbers = {"alpha": edit.alpha} | edit.settings | gate
        listed = [f"{name} {value:.3g}" for name, value in numbers.items()]
        layers[edit.site.module or edit.site.kind, f"{edit.operator}, {', '.join(listed)}"].append(
            edit.site.layer
        )
    return [
        (f"Layer {_layers(own)}" + f", {kind}" * (kind != "block"), text)
        for (kind, text), own in layers.items()
    ]


def _layers(layers: Sequence[int]) -> str:
    if len(layers) > 3 and list(layers) == list(range(layers[0], layers[-1] + 1)):
        return f"{layers[0]} to {layers[-1]}"
    return " ".join(map(str, layers))


def _show(table: Figures, lines: bool = False) -> None:
    _table(table.headings, table.rows, lines)


def _literal(text: str, style: str = "") -> Text:
    """Text from examples, files and models is never read as markup or as terminal codes."""
    return Text(CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text), style)


def _line(text: str, style: str = "") -> None:
    Console().print(_literal(text, style))


def _facts(rows: Iterable[tuple[str, str]]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*map(_literal, row))
    Console().print(table)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], lines: bool = False) -> None:
    table = Table(box=box.HORIZONTALS if lines else box.SIMPLE_HEAD, show_lines=lines)
    for heading in headings:
        table.add_column(_literal(heading), overflow="fold")
    for row in rows:
        table.add_row(*map(_literal, row))
    Console().print(table)
