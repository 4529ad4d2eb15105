"""The commands. Each reads its cheap inputs first, so that a mistake shows at once."""

import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import spherical_steering as ss
from spherical_steering.cli import display
from spherical_steering.cli.benchmarking import benchmark
from spherical_steering.cli.exporting import export, lm_eval, push
from spherical_steering.cli.options import (
    Applying,
    Columns,
    File,
    Fitting,
    Hardware,
    Json,
    Judging,
    Method,
    Page,
    check_output,
    exit_unless_it_works,
    grouped,
    waiting_place,
)
from spherical_steering.cli.serving import serve
from spherical_steering.errors import SteeringError, SteeringWarning
from spherical_steering.files import check_writable, remove
from spherical_steering.steering.storage import locate

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO_EXAMPLES = Path(ss.__file__).parent / "data" / "bundled" / "enthusiasm.jsonl"

Model = Annotated[str, Argument(help="A Hub id or a folder.")]
Data = Annotated[
    str, Argument(help="A JSONL, JSON, CSV, TSV, xlsx or Parquet file, or a dataset id.")
]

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
    check_output(output, data)
    checkpoint = output.with_name(f"{output.name}.checkpoint")
    examples, settings = (
        columns.load(data),
        method.settings() | fitting.settings() | judging.settings(),
    )
    steering = ss.fit(
        *hardware.load(model, images=_have_images(examples)),
        examples,
        checkpoint=checkpoint,
        keep_checkpoint=True,
        **settings,
    )
    steering.save(output)
    if steering.report is not None:  # Otherwise nothing was searched, and it is not this fit's.
        remove(checkpoint)
    display.show_steering(steering.header(), output, as_json)
    exit_unless_it_works(steering.report)


@app.command()
@grouped
def generate(
    file: File,
    prompts: Annotated[list[str], Argument(help="One prompt or several.", metavar="PROMPT...")],
    applying: Applying,
    hardware: Hardware,
    image: Annotated[Path | None, Option(help="For a vision-language model.")] = None,
    max_new_tokens: Annotated[int | None, Option(help="By default 128.")] = None,
    temperature: Annotated[float, Option(min=0, help="Zero is greedy.")] = 0.0,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="For sampling.")] = 0,
    positions: Annotated[str | None, Option(help="Over the file's own.")] = None,
    as_json: Json = False,
) -> None:
    """Print the plain and the steered answer side by side."""
    from transformers import set_seed

    model, tokenizer, steerings = applying.read(file, hardware, image is not None)
    strengths, targets = applying.settings(steerings)
    set_seed(seed)
    sampling: dict[str, Any] = {"temperature": temperature} if temperature > 0 else {}
    texts = ss.generate(
        model,
        tokenizer,
        prompts * 2,
        steerings,
        [[0.0] * len(prompts) + [strength] * len(prompts) for strength in strengths],
        target=targets,
        images=image,
        template=applying.template,
        positions=positions,
        max_new_tokens=max_new_tokens,
        do_sample=temperature > 0,
        **sampling,
    )
    for steering, strength in zip(steerings, strengths, strict=True):
        if steering.report and not 0 <= strength <= (most := steering.report.sound_strengths[1]):
            warning = f"Strength {strength:g} is outside the range judged sound, 0 to {most:g}."
            warnings.warn(warning, SteeringWarning, stacklevel=1)
    plain, steered = texts[: len(prompts)], texts[len(prompts) :]
    if any(strengths) and plain == steered:
        warning = "The steering changed no word. `steer evaluate` shows how often its gate opens."
        warnings.warn(warning, SteeringWarning, stacklevel=1)
    display.show_answers(prompts, plain, steered, as_json)


@app.command()
@grouped
def evaluate(
    file: File,
    data: Data,
    applying: Applying,
    judging: Judging,
    columns: Columns,
    hardware: Hardware,
    with_data: Annotated[
        list[str] | None, Option(help="The examples of each --with file, to see how they interact.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Judge a steering, or several together, on new examples."""
    if with_data and len(with_data) != len(applying.also or ()):
        raise SteeringError("Give --with-data once for each --with.")
    sets = [columns.load(each) for each in (data, *(with_data or ()))]
    settings: dict[str, Any] = judging.settings() | {"template": applying.template}
    model, tokenizer, steerings = applying.read(file, hardware, any(map(_have_images, sets)))
    strengths, targets = applying.settings(steerings)
    one = len(steerings) == 1
    report = ss.evaluate(
        model,
        tokenizer,
        sets if with_data else sets[0],
        steerings[0] if one else steerings,
        strengths[0] if one else strengths,
        target=targets[0] if one else targets,
        **settings,
    )
    if with_data:
        display.show_interplay(report, [file, *(applying.also or ())], as_json)
    else:
        display.show_report(report, as_json)
    exit_unless_it_works(report)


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
    sae: Annotated[str | None, Option(help="An SAE, for the method sae.")] = None,
    test: Annotated[str | None, Option(help="Held-out examples; else some of DATA.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Keep the winner.")] = None,
    keep: Annotated[Path | None, Option(help="A folder for every method's steering.")] = None,
    checkpoint: Annotated[Path | None, Option(help="Where finished methods wait.")] = None,
    page: Page = None,
    as_json: Json = False,
) -> None:
    """Fit several methods under one budget, and set them side by side on unseen prompts."""
    if output is not None:
        check_output(output, data, test)
    from spherical_steering.reports.documents import comparison_document
    from spherical_steering.reports.page import check_with_files, save_with_files

    if page is not None:
        check_with_files(page)
    if keep is not None:
        check_writable(keep / "refined.safetensors")
    examples, settings = columns.load(data), fitting.settings() | judging.settings()
    held_out = None if test is None else columns.load(test)
    names: Any = method and [name.strip() for names in method for name in names.split(",")]
    if sae is not None:
        from spherical_steering.methods.registry import compared_methods

        names = names or [each.name for each in compared_methods(None, None)]
        names = {name: {} for name in names} | {"sae": {"sae": sae}}
    asked = model, data, test, fitting.deciding, judging, columns
    checkpoint = checkpoint or waiting_place("compare", keep or (output and output.parent), asked)
    comparison = ss.compare(
        *hardware.load(model, images=_have_images(examples)),
        examples,
        names,
        test=held_out,
        checkpoint=checkpoint,
        keep_checkpoint=True,
        **settings,
    )
    display.show_comparison(comparison, as_json)
    if output is not None:
        comparison.winner.save(output)
    if keep is not None:
        for name, steering in comparison.steerings.items():
            steering.save(keep / f"{name}.safetensors")
    if page is not None:
        save_with_files(comparison_document(comparison), page, comparison.to_json())
    remove(checkpoint)


@app.command("import")
@grouped
def import_vector(
    model: Model,
    vector: Annotated[Path, Argument(help="A GGUF control vector, or a vector in a .npy file.")],
    output: Annotated[Path, Option("--output", "-o", help="The steering file to write.")],
    hardware: Hardware,
    layer: Annotated[int | None, Option(help="For a vector that names no layer.")] = None,
    scale: Annotated[float | None, Option(help="How much of it is added; by default 1.")] = None,
    alpha: Annotated[float | None, Option(help="Turn this far toward it instead.")] = None,
    positions: Annotated[str, Option(help="llama.cpp and repeng steer all.")] = "all",
    as_json: Json = False,
) -> None:
    """Make a steering file from a vector of repeng's, llama.cpp's or your own."""
    from spherical_steering.steering.vectors import read_vectors

    check_output(output, str(vector))
    vectors = read_vectors(vector)
    loaded, tokenizer = hardware.load(model)
    options: dict[str, Any] = {
        "layer": layer,
        "scale": scale,
        "alpha": alpha,
        "positions": positions,
    }
    steering = ss.from_vector(loaded, vectors.get(None, vectors), tokenizer=tokenizer, **options)
    steering.save(output)
    display.show_steering(steering.header(), output, as_json)


@app.command()
def inspect(file: File, as_json: Json = False) -> None:
    """Show what a steering file holds."""
    from spherical_steering.steering.header import read_file

    path = locate(file)
    display.show_steering(read_file(path)[0], path, as_json)


@app.command()
@grouped
def report(
    file: File,
    data: Data,
    output: Annotated[Path, Option("--output", "-o", help="The HTML page to write.")],
    applying: Applying,
    judging: Judging,
    columns: Columns,
    hardware: Hardware,
    as_json: Json = False,
) -> None:
    """Judge a steering on new examples, and write one page that shows what it does."""
    from spherical_steering.reports.page import check_page

    if applying.also or applying.strength or applying.target:
        raise SteeringError(
            "A page is of one file as it stands. Use `steer evaluate` for the rest."
        )
    check_page(output)
    examples, settings = columns.load(data), judging.settings()
    model, tokenizer, (steering,) = applying.read(file, hardware, _have_images(examples))
    document = ss.portray(
        model, tokenizer, examples, steering, template=applying.template, **settings
    )
    ss.save_page(document, output)
    assert document.report is not None
    if as_json:
        print(document.model_dump_json(indent=2))
    else:
        display.show_verdict(document.report)
    exit_unless_it_works(document.report)


for command in (benchmark, serve, export, push):
    app.command()(grouped(command))
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(
    grouped(lm_eval)
)


def _have_images(examples: list[ss.Example]) -> bool:
    return any(each.image is not None for each in examples)
