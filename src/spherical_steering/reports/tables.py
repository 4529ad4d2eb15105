"""The tables of a verdict and of a comparison, for the terminal and for pages."""

from typing import TYPE_CHECKING

from rich.filesize import decimal

from spherical_steering.reports.document import Table
from spherical_steering.steering.report import Change, Report

if TYPE_CHECKING:
    from spherical_steering.search.comparison import Row
    from spherical_steering.search.comparison import Table as Compared

METRICS = {"pairs": "Pairs won", "mc1": "MC1", "mc2": "MC2", "mc3": "MC3"}
CHANGE_COLUMNS = ["Plain", "Steered", "Gain (95% interval)"]


def gain(change: Change) -> str:
    return f"{100 * change.gain:+.1f} ({100 * change.low:+.1f} to {100 * change.high:+.1f})"


def cells(change: Change) -> list[str]:
    return [f"{100 * change.plain:.1f}", f"{100 * change.steered:.1f}", gain(change)]


def samples_table(report: Report) -> Table:
    rows = [
        [f"[{each.target}] " * bool(each.target) + each.prompt, each.plain, each.steered]
        for each in report.text.samples
    ]
    return Table(headings=["Prompt", "Plain", "Steered"], rows=rows)


def figures_table(report: Report) -> Table:
    rows = [
        [f"{label}{suffix}", *cells(getattr(ranking, name))]
        for ranking, suffix in ((report.summed, ""), (report.normalised, ", per token"))
        for name, label in METRICS.items()
    ]
    rows += [[f"Pairs won by {name}", *cells(each)] for name, each in report.classes.items()]
    rows.append(["Text like the positives", *cells(report.text.moved)])
    rows += [
        [f"{kind} answers: {name}", *cells(fault.share)]
        for kind, faults in (("Short", report.text.short), ("Long", report.text.long))
        for name, fault in faults.items()
        if fault.share.plain or fault.share.steered
    ]
    return Table(headings=[f"{report.prompts} prompts, {report.basis}", *CHANGE_COLUMNS], rows=rows)


def controls_table(report: Report) -> Table:
    rows = [
        [each.description, gain(each.gain), gain(each.lead)] for each in report.controls.values()
    ]
    return Table(headings=["Control", "Its gain in pairs", "Steering's lead"], rows=rows)


def strengths_table(report: Report) -> Table:
    rows = [
        [f"{s.strength:g}", f"{s.kl:.3f}", gain(s.pairs), gain(s.moved), "yes" if s.sound else "no"]
        for s in report.strengths
    ]
    return Table(headings=["Strength", "KL", "Gain in pairs", "Gain in text", "Sound"], rows=rows)


def report_facts(report: Report) -> dict[str, str]:
    damage = report.damage
    harm = (
        f"KL {damage.kl:.3f} (budget {damage.budget:g}), perplexity {damage.perplexity_ratio:.2f}×"
    )
    return ({} if report.strength == 1 else {"Judged at strength": f"{report.strength:g}"}) | {
        "Tokens steered": f"{report.steered_share:.1%}",
        "Damage": f"{harm}, on {damage.source}",
        "Text scored by": report.text.scorer,
    }


def comparison_table(compared: "Compared") -> Table:
    first = compared.rows[0].gain
    assert first is not None
    plain = first.summed.pairs.plain, first.summed.mc1.plain, first.normalised.pairs.plain
    rows = [["plain model", *(f"{100 * share:.1f}" for share in plain)]]
    rows += [_compared(row) for row in (compared.prompting, *compared.rows) if row]
    headings = ["Method", "Pairs won", "MC1", "Pairs, per token", "KL", "Fit", "File", "Decoding"]
    return Table(headings=headings, rows=rows)


def comparison_facts(compared: "Compared") -> dict[str, str]:
    return {
        "Gains": f"in points, with 95% intervals, on {compared.prompts} prompts, {compared.basis}",
        "Budget": f"a KL of {compared.budget:g}",
        "Shared work": f"{compared.shared_seconds:.0f} s, counted in no row",
        "Winner": f"{compared.winner}, chosen without the held-out prompts",
    }


def _compared(row: "Row") -> list[str]:
    own, cost = [row.method], row.cost
    if row.gain is not None:
        own += map(gain, (row.gain.summed.pairs, row.gain.summed.mc1, row.gain.normalised.pairs))
    if cost is not None:
        own += [f"{cost.kl:.3f}", f"{cost.fit_seconds:.0f} s", decimal(cost.file_bytes)]
        own.append(f"{cost.decoding:+.0%}")
    return own if row.error is None else [row.method, row.error]
