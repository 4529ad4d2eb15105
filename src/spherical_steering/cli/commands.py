"""The commands. Each reads its cheap inputs first, so that a mistake shows at once."""

import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

import spherical_steering as ss
from spherical_steering.cli import display
from spherical_steering.cli.options import (
    Columns,
    Fitting,
    Hardware,
    Json,
    Judging,
    Method,
    Target,
    grouped,
)
from spherical_steering.errors import SteeringError, SteeringWarning, check_choice
from spherical_steering.steering.storage import check_writable, locate

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO_EXAMPLES = Path(ss.__file__).parent / "data" / "bundled" / "enthusiasm.jsonl"

Model = Annotated[str, Argument(help="A Hub id or a folder.")]
File = Annotated[str, Argument(help="A steering file, or a Hub repository that holds one.")]
Data = Annotated[str, Argument(help="A JSONL, JSON, CSV, TSV or Parquet file, or a dataset id.")]

app = Typer(
    help="Change how a language model behaves by rotating its hidden states.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
@grouped
def demo(
    hardware: Hardware,
    model: Annotated[str, Option(help="An instruct model.")] = DEMO_MODEL,
    output: Annotated[Path | None, Option("--output", "-o", help="Keep the steering.")] = None,
    as_json: Json = False,
) -> None:
    """Teach a small model enthusiasm from bundled, model-written examples."""
    if output is not None:
        check_writable(output)
    steering = ss.fit(*hardware.load(model), ss.load_examples(DEMO_EXAMPLES))
    if output is not None:
        steering.save(output)
    display.show_steering(steering.header(), output, as_json)


@app.command()
@grouped
def fit(
    model: Model,
    data: Data,
    output: Annotated[Path, Option("--output", "-o", help="The steering file to write.")],
    method: Method,
    fitting: Fitting,
    judging: Judging,
    columns: Columns,
    hardware: Hardware,
    as_json: Json = False,
) -> None:
    """Fit a steering, and judge it on prompts that it never saw. Exits 3 unless it works."""
    _check_output(output, data)
    examples, settings = (
        columns.load(data),
        method.settings() | fitting.settings() | judging.settings(),
    )
    steering = ss.fit(*hardware.load(model), examples, checkpoint=_checkpoint(output), **settings)
    steering.save(output)
    display.show_steering(steering.header(), output, as_json)
    _exit_unless_it_works(steering.report)


@app.command()
@grouped
def generate(
    file: File,
    prompts: Annotated[list[str], Argument(help="One prompt or several.", metavar="PROMPT...")],
    target: Target,
    hardware: Hardware,
    strength: Annotated[float, Option(help="Zero is plain; negative steers away.")] = 1.0,
    max_new_tokens: Annotated[int | None, Option(help="By default 128.")] = None,
    temperature: Annotated[float, Option(min=0, help="Zero is greedy.")] = 0.0,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="For sampling.")] = 0,
    positions: Annotated[str | None, Option(help="Over the file's own.")] = None,
    as_json: Json = False,
) -> None:
    """Print the plain and the steered answer side by side."""
    from transformers import set_seed

    model, tokenizer, steering = target.load(file, hardware)
    set_seed(seed)
    sampling: dict[str, Any] = {"temperature": temperature} if temperature > 0 else {}
    texts = ss.generate(
        model,
        tokenizer,
        prompts * 2,
        steering,
        [0.0] * len(prompts) + [strength] * len(prompts),
        template=target.template,
        positions=positions,
        max_new_tokens=max_new_tokens,
        do_sample=temperature > 0,
        **sampling,
    )
    if steering.report and not 0 <= strength <= steering.report.sound_strengths[1]:
        warnings.warn(
            f"Strength {strength:g} is outside the range judged sound, "
            f"0 to {steering.report.sound_strengths[1]:g}.",
            SteeringWarning,
            stacklevel=1,
        )
    plain, steered = texts[: len(prompts)], texts[len(prompts) :]
    if strength and plain == steered:
        warning = "The steering changed no word. `steer evaluate` shows how often its gate opens."
        warnings.warn(warning, SteeringWarning, stacklevel=1)
    display.show_answers(prompts, plain, steered, as_json)


@app.command()
@grouped
def evaluate(
    file: File,
    data: Data,
    target: Target,
    judging: Judging,
    columns: Columns,
    hardware: Hardware,
    as_json: Json = False,
) -> None:
    """Judge a steering on new examples, plain beside steered."""
    examples, settings = columns.load(data), judging.settings()
    model, tokenizer, steering = target.load(file, hardware)
    report = ss.evaluate(model, tokenizer, examples, steering, template=target.template, **settings)
    display.show_report(report, as_json)
    _exit_unless_it_works(report)


@app.command()
@grouped
def compare(
    model: Model,
    data: Data,
    fitting: Fitting,
    judging: Judging,
    columns: Columns,
    hardware: Hardware,
    method: Annotated[list[str] | None, Option(help="Repeatable; by default all.")] = None,
    test: Annotated[str | None, Option(help="Held-out examples; else some of DATA.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Keep the winner.")] = None,
    keep: Annotated[Path | None, Option(help="A folder for every method's steering.")] = None,
    checkpoint: Annotated[Path | None, Option(help="Where finished methods wait.")] = None,
    as_json: Json = False,
) -> None:
    """Fit several methods under one budget, and set them side by side on unseen prompts."""
    if output is not None:
        _check_output(output, data, test)
    if keep is not None:
        check_writable(keep / "refined.safetensors")
    examples, settings = columns.load(data), fitting.settings() | judging.settings()
    held_out = None if test is None else columns.load(test)
    names = method and [name.strip() for names in method for name in names.split(",")]
    checkpoint = checkpoint or _checkpoint(output or (keep or Path()) / "compare")
    comparison = ss.compare(
        *hardware.load(model), examples, names, test=held_out, checkpoint=checkpoint, **settings
    )
    if output is not None:
        comparison.winner.save(output)
    if keep is not None:
        for name, steering in comparison.steerings.items():
            steering.save(keep / f"{name}.safetensors")
    display.show_comparison(comparison, as_json)


@app.command()
def inspect(file: File, as_json: Json = False) -> None:
    """Show what a steering file holds."""
    from spherical_steering.steering.header import read_file

    path = locate(file)
    display.show_steering(read_file(path)[0], path, as_json)


@app.command()
@grouped
def benchmark(
    name: Annotated[str, Argument(help="truthfulqa")],
    model: Annotated[str, Option(help="A Hub id or a folder.")],
    method: Method,
    fitting: Fitting,
    judging: Judging,
    hardware: Hardware,
    data: Annotated[Path | None, Option(help="A copy of the data; else the Hub's.")] = None,
    prompts: Annotated[Path | None, Option(help="A JSON file of other wording.")] = None,
    limit: Annotated[int | None, Option(help="Use only the first questions.")] = None,
    fit_limit: Annotated[int | None, Option(help="Fit each fold on this many.")] = None,
    fold: Annotated[int | None, Option(help="Run only fold 0 or fold 1.")] = None,
    keep: Annotated[Path | None, Option(help="A folder for each fold's steering.")] = None,
    as_json: Json = False,
) -> None:
    """Run one of the paper's benchmarks. Open settings are chosen without the test half."""
    check_choice("benchmark", name, ["truthfulqa"])
    from spherical_steering.benchmarks.truthfulqa import TruthfulQA

    def save(fold: int, steering: Any) -> None:
        if keep is not None:
            steering.save(keep / f"fold{fold}.safetensors")

    if keep is not None:
        check_writable(keep / "fold0.safetensors")
    task = TruthfulQA(data, prompts, limit, fit_limit, fold)
    settings = method.settings() | fitting.settings() | judging.settings()
    display.show_benchmark(task.run(*hardware.load(model), save, **settings), as_json)


def _check_output(output: Path, *sources: str | None) -> None:
    check_writable(output)
    if output.exists() and any(s and Path(s).exists() and output.samefile(s) for s in sources):
        raise SteeringError(f"{output} holds the examples. Write the result somewhere else.")


def _checkpoint(output: Path) -> Path:
    return output.with_name(f"{output.name}.checkpoint")


def _exit_unless_it_works(report: Any) -> None:
    if report is not None and report.verdict != "works":
        raise Exit(3)
