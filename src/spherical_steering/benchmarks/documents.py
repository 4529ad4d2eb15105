"""The tables and the page of a benchmark's results."""

from collections.abc import Sequence

from spherical_steering.benchmarks.results import Result
from spherical_steering.reports.document import Chart, Document, Point, Section, Table
from spherical_steering.reports.tables import CHANGE_COLUMNS, cells, gain


def result_table(result: Result) -> Table:
    rows = [[name, *cells(change)] for name, change in result.measures.items()]
    rows += [
        ["Pairs won", *cells(result.summed.pairs)],
        ["Pairs won, per token", *cells(result.normalised.pairs)],
    ]
    for row in rows if result.published else ():
        own = result.published.get(row[0])
        row.append(f"{own[0]:.1f} → {own[1]:.1f}" if own else "")
    extra = ["Published"] * bool(result.published)
    return Table(headings=[f"{result.questions} questions", *CHANGE_COLUMNS, *extra], rows=rows)


def result_facts(result: Result) -> dict[str, str]:
    revision = f" at {result.revision[:8]}" if result.revision else ""
    facts = {
        "Model": f"{result.model}{revision}, {result.dtype}",
        "Data": "; ".join([f"{result.benchmark} {result.data}", *result.differences]),
        "Prompts": result.prompts + ", few-shot" * result.few_shot,
        "Method": f"{result.method}, under the {result.protocol} protocol, seed {result.seed}",
    }
    for fold in result.folds:
        verdict = f", verdict {fold.report.verdict}" if fold.report else ""
        fitted = f"{fold.fitted_on} questions, layers {fold.layers}"
        gains = f"MC1 {gain(fold.summed.mc1)}, per token {gain(fold.normalised.mc1)}"
        facts[f"Fold {fold.fold}"] = f"fitted on {fitted}, {gains}{verdict}"
    facts["Tokens steered"] = f"{result.steered_share:.1%}"
    if result.open_ended is not None:
        facts["Judge"] = f"{result.open_ended.judged} questions, by {result.open_ended.judge}"
    return facts


def results_table(results: Sequence[Result]) -> Table:
    """A column for each benchmark, scored as the paper scores it, and a row for each method."""
    by_name = {result.benchmark: result for result in results}
    cell = {(result.method, result.benchmark): result.headline for result in results}
    rows = [["plain model", *(f"{100 * each.headline.plain:.1f}" for each in by_name.values())]]
    for method in dict.fromkeys(result.method for result in results):
        rows.append([method, *(gain(cell[method, name]) for name in by_name)])
    headings = [
        f"{name} ({each.questions}){'*' * bool(each.differences)}" for name, each in by_name.items()
    ]
    return Table(headings=["Method", *headings], rows=rows)


def benchmark_document(results: Sequence[Result]) -> Document:
    series: dict[str, list[Point]] = {}
    for each in results:
        label = f"{each.benchmark}, {each.method}"
        series.setdefault(each.benchmark, []).append(Point.gain(0, each.headline, label))
    y_label = "Gain in accuracy (points)"
    chart = Chart(name="benchmarks", y_label=y_label, series=series, style="rows")
    text = "Question counts are in brackets. A star marks a split that is not the paper's."
    sections = [Section(title="Accuracy", text=text, chart=chart, table=results_table(results))]
    sections += [
        Section(
            title=f"{each.benchmark}, {each.method}",
            text=". ".join(f"{name}: {fact}" for name, fact in result_facts(each).items()) + ".",
            table=result_table(each),
        )
        for each in results
    ]
    return Document(title=f"Benchmarks on {results[0].model or 'one model'}", sections=sections)
