"""Groups of options that several commands share."""

import hashlib
import inspect
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from spherical_steering import processes
from spherical_steering.data.examples import Example
from spherical_steering.errors import SteeringError
from spherical_steering.files import check_writable

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
File = Annotated[str, Argument(help="A steering file, or a Hub repository that holds one.")]
Page = Annotated[Path | None, Option(help="Also write an HTML page, with JSON and figures.")]


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Spreads a command's dataclass parameters into options, and gathers them again."""
    groups, spread = {}, []
    for parameter in inspect.signature(command).parameters.values():
        parts = [parameter]
        if isinstance(group := parameter.annotation, type) and is_dataclass(group):
            parts = list(inspect.signature(group).parameters.values())
            groups[parameter.name] = group, [part.name for part in parts]
        spread += [part.replace(kind=inspect.Parameter.KEYWORD_ONLY) for part in parts]

    @wraps(command)
    def gathered(**values: Any) -> None:
        made = {
            name: group(**{field: values.pop(field) for field in names})
            for name, (group, names) in groups.items()
        }
        command(**values, **made)

    vars(gathered)["__signature__"] = inspect.Signature(spread)
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in spread}
    return gathered


def option(panel: str, text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, show_default=False)


@dataclass(frozen=True)
class Hardware:
    dtype: Annotated[str, option("Model", "auto, float32, bfloat16 or float16.")] = "auto"
    device: Annotated[str, option("Model", "auto, cpu, or one such as cuda:0.")] = "auto"
    trust_remote_code: Annotated[
        bool, option("Model", "Run the code in the model's repository.", "--trust-remote-code")
    ] = False

    def load(self, name: str, revision: str | None = None, images: bool = False) -> tuple[Any, Any]:
        from spherical_steering.models.loading import load_model, silence_progress

        if not (sys.stderr.isatty() and processes.is_first()):
            silence_progress()
        return load_model(name, revision=revision, images=images, **asdict(self))


@dataclass(frozen=True)
class Placing:
    model: Annotated[str | None, option("Model", "Where the file's model is now.")] = None
    allow_other_weights: Annotated[
        bool, option("Model", "Accept a fine-tune of the file's model.", "--allow-other-weights")
    ] = False

    def source(self, steering: Any) -> tuple[str, str | None]:
        """The model's name and its revision."""
        fitted = steering.origin.model
        if self.model is None and not fitted.name:
            raise SteeringError("The file does not name its model. Say where it is with --model.")
        return (fitted.name, fitted.revision) if self.model is None else (self.model, None)

    def load(
        self, steerings: list[Any], hardware: Hardware, images: bool = False
    ) -> tuple[Any, Any, list[Any]]:
        """The model, its tokenizer, and the steerings as they apply to it."""
        source = self.source(steerings[0])
        images = images or any(each.origin.images for each in steerings)
        try:
            model, tokenizer = hardware.load(*source, images)
        except SteeringError as error:
            if self.model is not None or not isinstance(error.__cause__, OSError):
                raise
            raise SteeringError(f"{error} Say where it is with --model.") from error
        own = [each.transfer(model) if self.allow_other_weights else each for each in steerings]
        return model, tokenizer, own


@dataclass(frozen=True)
class Applying(Placing):
    template: Annotated[str | None, option("Model", "chat or raw, over the file's own.")] = None

    also: Annotated[
        list[str] | None, option("Steering", "A file to apply as well; repeatable.", "--with")
    ] = None
    strength: Annotated[
        list[float] | None,
        option("Steering", "Zero is plain; negative steers away. One, or one for each file."),
    ] = None
    target: Annotated[
        list[str] | None, option("Steering", "The class to steer toward, for each file with some.")
    ] = None

    def settings(self, steerings: list[Any]) -> tuple[list[float], list[str | None]]:
        """A strength and a target for each steering."""
        strengths, names = self.strength or [1.0], list(self.target or ())
        if len(strengths) not in (1, len(steerings)):
            raise SteeringError("Give --strength once, or once for each file.")
        if names and len(names) != sum(bool(each.classes) for each in steerings):
            raise SteeringError("Give --target once for each file that has classes, and no other.")
        targets = [names.pop(0) if names and each.classes else None for each in steerings]
        return strengths * (len(steerings) // len(strengths)), targets

    def read(self, file: str, hardware: Hardware, images: bool) -> tuple[Any, Any, list[Any]]:
        """As `load`, for a file and those that go with it."""
        from spherical_steering.steering.steering import load

        steerings = [load(each) for each in (file, *(self.also or ()))]
        self.settings(steerings)
        return self.load(steerings, hardware, images)


@dataclass(frozen=True)
class Columns:
    prompt_column: Annotated[str | None, option("Data", "The column of prompts.")] = None
    chosen_column: Annotated[str | None, option("Data", "The column of wanted answers.")] = None
    rejected_column: Annotated[str | None, option("Data", "That of unwanted answers.")] = None
    text_column: Annotated[str | None, option("Data", "The column of labelled text.")] = None
    label_column: Annotated[str | None, option("Data", "The column of labels.")] = None
    image_column: Annotated[str | None, option("Data", "The column of image files.")] = None
    classes: Annotated[
        list[str] | None, option("Data", "A LABEL, or NAME=LABEL, to keep; repeatable.", "--class")
    ] = None
    positive: Annotated[list[str] | None, option("Data", "A wanted label; repeatable.")] = None
    negative: Annotated[list[str] | None, option("Data", "An unwanted label; repeatable.")] = None
    columns: Annotated[str | None, option("Data", "Names for a headerless table: a,b,c.")] = None
    split: Annotated[str | None, option("Data", "A Hub dataset's split.")] = None
    subset: Annotated[str | None, option("Data", "A dataset's subset, or a sheet.")] = None

    def load(self, source: str) -> list[Example]:
        from spherical_steering.data.loading import load_examples

        options = {name.removesuffix("_column"): value for name, value in asdict(self).items()}
        options["columns"] = self.columns.split(",") if self.columns else None
        classes = defaultdict(list)
        for name, _, label in (each.partition("=") for each in self.classes or ()):
            classes[name].append(label or name)
        options["classes"] = classes or None
        return load_examples(source, **options)


@dataclass(frozen=True)
class Method:
    method: Annotated[str | None, option("Method", "refined (the default), spherical, caa …")] = (
        None
    )
    layer: Annotated[list[int] | None, option("Method", "A zero-based block; repeatable.")] = None
    alpha: Annotated[float | None, option("Method", "The paper's largest step.")] = None
    beta: Annotated[float | None, option("Method", "The paper's gate threshold, below 1.")] = None
    kappa: Annotated[float | None, option("Method", "The paper's gate sharpness.")] = None
    centre: Annotated[float | None, option("Method", "The cosine the gate is centred on.")] = None
    reading: Annotated[str | None, option("Method", "Read answers by last, mean or choice.")] = None
    positions: Annotated[str | None, option("Method", "response, all, newest, text or image.")] = (
        None
    )
    scale: Annotated[float | None, option("Method", "The size of another method's edit.")] = None
    heads: Annotated[int | None, option("Method", "How many iti, sadi or lofit edits.")] = None
    direction: Annotated[str | None, option("Method", "iti's: mean or probe.")] = None
    angle: Annotated[float | None, option("Method", "angular's target, in degrees.")] = None
    adaptive: Annotated[bool | None, option("Method", "angular's mask.")] = None
    rank: Annotated[int | None, option("Method", "loreft's or subspace's.")] = None
    rate: Annotated[float | None, option("Method", "loreft's or lofit's learning rate.")] = None
    loss: Annotated[str | None, option("Method", "loreft's: likelihood or dpo.")] = None
    centring: Annotated[
        str | None, option("Method", "Of prototypes: classes, neutral or none.")
    ] = None
    steps: Annotated[int | None, option("Method", "flow's.")] = None
    sae: Annotated[str | None, option("Method", "An SAE's folder, or its place on the Hub.")] = None
    feature: Annotated[list[int] | None, option("Method", "An SAE feature; repeatable.")] = None
    vector: Annotated[str | None, option("Method", "A direction in a .npy or .gguf file.")] = None
    set: Annotated[list[str] | None, option("Method", "NAME=VALUE, for an added method.")] = None

    def settings(self) -> dict[str, Any]:
        named = asdict(self) | {
            "layers": self.layer,
            "layer": None,
            "features": self.feature,
            "feature": None,
            "set": None,
        }
        for setting in self.set or ():
            name, equals, value = setting.partition("=")
            if not equals or name in named or name in _fit_options():
                raise SteeringError(
                    f"--set takes NAME=VALUE, for a setting with no flag: {setting}"
                )
            named[name] = value
        return _given(named)


@dataclass(frozen=True)
class Fitting:
    gate: Annotated[
        bool | None, option("Method", "Put the paper's gate on any method, or take it off ours.")
    ] = None
    template: Annotated[str | None, option("Method", "chat or raw.")] = None
    blocks: Annotated[str | None, option("Method", "The name of the list of blocks.")] = None
    cache_gb: Annotated[float | None, option("Method", "Memory for cached activations.")] = None

    @property
    def deciding(self) -> "Fitting":
        """Without what changes no result."""
        return replace(self, cache_gb=None)

    def settings(self) -> dict[str, Any]:
        return _given(asdict(self))


@dataclass(frozen=True)
class Judging:
    budget: Annotated[
        float | None, option("Verdict", "Allowed KL on neutral text, in nats a token (0.045).")
    ] = None
    regression_prompts: Annotated[
        Path | None, option("Verdict", "A table of prompts whose answers should not change.")
    ] = None
    instruction: Annotated[
        str | None, option("Verdict", "A request for the behaviour, to compare with.")
    ] = None
    seed: Annotated[int, option("Verdict", "Decides the splits and the samples.")] = 0

    def settings(self) -> dict[str, Any]:
        from spherical_steering.data.loading import load_prompts

        prompts = self.regression_prompts and load_prompts(self.regression_prompts)
        return _given(asdict(self) | {"regression_prompts": prompts})


def _fit_options() -> set[str]:
    from spherical_steering.search.fitting import FIT_OPTIONS

    return FIT_OPTIONS | {field.name for field in fields(Fitting)}


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def waiting_place(stem: str, folder: Path | None, asked: object) -> Path | None:
    """A checkpoint that only the same command shares. A read-only folder gets none."""
    folder, digest = folder or Path(), hashlib.sha256(repr(asked).encode()).hexdigest()[:8]
    return folder / f"{stem}-{digest}.checkpoint" if os.access(folder, os.W_OK) else None


def check_output(output: Path, *sources: str | None) -> None:
    check_writable(output)
    if output.exists() and any(s and Path(s).exists() and output.samefile(s) for s in sources):
        raise SteeringError(f"{output} is one of the inputs. Write the result somewhere else.")


def exit_unless_it_works(report: Any) -> None:
    if report is not None and report.verdict != "works" and processes.is_first():
        raise Exit(3)
