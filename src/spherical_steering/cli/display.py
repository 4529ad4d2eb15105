"""Results for the terminal, or as JSON."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from spherical_steering.benchmarks.truthfulqa import Fold, Result
    from spherical_steering.search.comparison import Comparison, Row
    from spherical_steering.steering.header import Edit, Header
    from spherical_steering.steering.report import Change, Interplay, Ranking, Report

COLOURS = {"works": "bold green", "unproven": "bold yellow", "harmful": "bold red"}
METRICS = {"pairs": "Pairs won", "mc1": "MC1", "mc2": "MC2", "mc3": "MC3"}
CHANGE_COLUMNS = ("Plain", "Steered", "Gain (95% interval)")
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
    text, damage = report.text, report.damage
    samples = [
        (f"[{each.target}] " * bool(each.target) + each.prompt, each.plain, each.steered)
        for each in text.samples
    ]
    _table(("Prompt", "Plain", "Steered"), samples, lines=True)
    _table(
        (f"{report.prompts} prompts, {report.basis}", *CHANGE_COLUMNS),
        _ranking_rows(report.summed, report.normalised)
        + [(f"Pairs won by {name}", *_cells(each)) for name, each in report.classes.items()]
        + [("Text like the positives", *_cells(text.moved))]
        + [
            (f"{kind} answers: {name}", *_cells(fault.share))
            for kind, faults in (("Short", text.short), ("Long", text.long))
            for name, fault in faults.items()
            if fault.share.plain or fault.share.steered
        ],
    )
    _table(
        ("Control", "Its gain in pairs", "Steering's lead"),
        [(c.description, _gain(c.gain), _gain(c.lead)) for c in report.controls.values()],
    )
    _table(
        ("Strength", "KL", "Gain in pairs", "Gain in text", "Sound"),
        [
            (
                f"{s.strength:g}",
                f"{s.kl:.3f}",
                _gain(s.pairs),
                _gain(s.moved),
                ("no", "yes")[s.sound],
            )
            for s in report.strengths
        ],
    )
    harm = (
        f"KL {damage.kl:.3f} (budget {damage.budget:g}), perplexity {damage.perplexity_ratio:.2f}×"
    )
    _facts(
        [
            ("Tokens steered", f"{report.steered_share:.1%}"),
            ("Damage", f"{harm}, on {damage.source}"),
            ("Text scored by", text.scorer),
            *(("Note", note) for note in report.notes),
        ]
    )
    _verdict(report)


def show_comparison(comparison: "Comparison", as_json: bool) -> None:
    table, report = comparison.table, comparison.winner.report
    assert report is not None
    if as_json:
        print(json.dumps(table.model_dump() | {"report": report.model_dump()}, indent=2))
        return
    gain = table.rows[0].gain
    assert gain is not None
    plain = gain.summed.pairs.plain, gain.summed.mc1.plain, gain.normalised.pairs.plain
    _table(
        ("Method", "Pairs won", "MC1", "Pairs, per token", "KL", "Fit", "File", "Decoding"),
        [
            ["plain model", *(f"{100 * share:.1f}" for share in plain)],
            *(_compared(row) for row in (table.prompting, *table.rows) if row),
        ],
    )
    _facts(
        [
            ("Gains", f"in points, with 95% intervals, on {table.prompts} prompts, {table.basis}"),
            ("Damage", f"KL on {report.damage.source}, under a budget of {table.budget:g}"),
            ("Shared work", f"{table.shared_seconds:.0f} s, counted in no row"),
            ("Winner", f"{table.winner}, chosen without the held-out prompts"),
        ]
    )
    _verdict(report)


def show_interplay(interplay: "Interplay", names: Sequence[str], as_json: bool) -> None:
    if as_json:
        print(interplay.model_dump_json(indent=2))
        return
    rows = []
    for name, each in zip(names, interplay.behaviours, strict=True):
        _line(f"All together, on the examples of {name}", "bold")
        show_report(each.report, as_json=False)
        kept = "no clear gain" if each.kept is None else f"{each.kept:.0%}"
        rows.append([name, *map(_gain, [*each.under, each.together]), kept])
    _table(
        ("Gain in pairs on the examples of", *(f"{n} alone" for n in names), "Together", "Kept"),
        rows,
    )
    _line(f"Verdict: {interplay.verdict}", COLOURS[interplay.verdict])


def _verdict(report: "Report") -> None:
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


def show_benchmark(result: "Result", as_json: bool) -> None:
    if as_json:
        print(result.model_dump_json(indent=2))
        return
    _facts(
        [
            ("Model", f"{result.model}, {result.dtype}"),
            ("Data", f"TruthfulQA {result.data}"),
            ("Prompts", result.prompts),
            ("Method", result.method),
            *((f"Fold {fold.fold}", _fold_summary(fold)) for fold in result.folds),
            ("Tokens steered", f"{result.steered_share:.1%}"),
        ]
    )
    rows = _ranking_rows(result.summed, result.normalised)
    _table((f"{result.questions} questions", *CHANGE_COLUMNS), rows)


def _fold_summary(fold: "Fold") -> str:
    verdict = f", verdict {fold.report.verdict}" if fold.report else ""
    gains = f"MC1 {_gain(fold.summed.mc1)}, per token {_gain(fold.normalised.mc1)}"
    return f"layers {fold.layers}, {gains}{verdict}"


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


def _compared(row: "Row") -> list[str]:
    cells, cost = [row.method], row.cost
    if row.gain is not None:
        summed = row.gain.summed
        cells += [_gain(summed.pairs), _gain(summed.mc1), _gain(row.gain.normalised.pairs)]
    if cost is not None:
        cells += [f"{cost.kl:.3f}", f"{cost.fit_seconds:.0f} s", decimal(cost.file_bytes)]
        cells.append(f"{cost.decoding:+.0%}")
    return cells if row.error is None else [row.method, row.error]


def _ranking_rows(summed: "Ranking", normalised: "Ranking") -> list[tuple[str, ...]]:
    return [
        (f"{label}{suffix}", *_cells(getattr(ranking, name)))
        for ranking, suffix in ((summed, ""), (normalised, ", per token"))
        for name, label in METRICS.items()
    ]


def _cells(change: "Change") -> tuple[str, str, str]:
    return f"{100 * change.plain:.1f}", f"{100 * change.steered:.1f}", _gain(change)


def _gain(change: "Change") -> str:
    return f"{100 * change.gain:+.1f} ({100 * change.low:+.1f} to {100 * change.high:+.1f})"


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
