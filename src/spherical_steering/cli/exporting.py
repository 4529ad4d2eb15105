"""The commands that take a steering to other projects."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

import spherical_steering as ss
from spherical_steering.cli import display
from spherical_steering.cli.options import (
    Applying,
    Columns,
    File,
    Hardware,
    Json,
    Judging,
    Placing,
    check_output,
    exit_unless_it_works,
)
from spherical_steering.errors import SteeringError, check_extra


def export(
    file: File,
    output: Annotated[Path, Option("--output", "-o", help="The GGUF file to write.")],
    placing: Placing,
    judging: Judging,
    columns: Columns,
    hardware: Hardware,
    data: Annotated[str | None, Option(help="Unseen examples, to fit and judge on.")] = None,
    target: Annotated[str | None, Option(help="The class to steer toward.")] = None,
    as_json: Json = False,
) -> None:
    """Write a control vector for llama.cpp: the steering itself, or the nearest that it can add."""
    check_extra("gguf", "gguf")
    check_output(output, file, data)
    from spherical_steering.integrations.llama_cpp import is_exact

    steering, examples = ss.load(file), None if data is None else columns.load(data)
    model = tokenizer = None
    settings: dict[str, Any] = judging.settings() | {"target": target}
    if examples or not is_exact(steering):
        model, tokenizer, (steering,) = placing.load([steering], hardware)
    result = ss.export_gguf(steering, output, model, tokenizer, examples, **settings)
    display.show_export(result, as_json)
    exit_unless_it_works(result.report)


def push(
    file: File,
    repository: Annotated[str, Argument(help="OWNER/NAME on the Hub.")],
    public: Annotated[bool, Option("--public", help="The file quotes some prompts.")] = False,
    as_json: Json = False,
) -> None:
    """Put a steering on the Hub, with a card made from its verdict."""
    url = ss.load(file).push_to_hub(repository, private=not public)
    print(json.dumps({"url": url}) if as_json else url)


def lm_eval(context: Context, file: File, applying: Applying, hardware: Hardware) -> None:
    """Run lm-eval on the steered model. Other options, such as --tasks, are lm-eval's own."""
    check_extra("lm-eval", "lm_eval")
    if applying.template:
        raise SteeringError("lm-eval writes the prompts. For chat, use its --apply_chat_template.")
    from lm_eval.__main__ import cli_evaluate

    from spherical_steering.integrations.lm_eval import NAME
    from spherical_steering.models.loading import chosen_device, chosen_dtype

    if applying.allow_other_weights:
        raise SteeringError("Save steering.transfer(model) first, and give that file.")
    files = [file, *(applying.also or ())]
    steerings = [ss.load(each) for each in files]
    (strengths, targets), (model, revision) = (
        applying.settings(steerings),
        applying.source(steerings[0]),
    )
    settings = {
        "steering": files,
        "pretrained": model,
        "revision": revision or "main",
        "strength": strengths,
        "target": targets,
        "dtype": str(chosen_dtype(hardware.dtype, hardware.device)).removeprefix("torch."),
        "trust_remote_code": hardware.trust_remote_code,
    }
    own = ["--model", NAME, "--model_args", json.dumps(settings)]
    own += ["--device", str(chosen_device(hardware.device))]
    before, sys.argv = sys.argv, ["lm-eval", "run", *context.args, *own]
    try:
        cli_evaluate()
    except ValueError as error:  # Such as a task that it does not have.
        raise SteeringError(f"lm-eval stopped: {error}") from error
    finally:
        sys.argv = before
