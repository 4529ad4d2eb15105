"""`steer benchmark`: the paper's benchmarks and analyses."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from spherical_steering.benchmarks.presets import NAMES, PRESETS, Preset
from spherical_steering.cli import display
from spherical_steering.cli.options import (
    Fitting,
    Hardware,
    Json,
    Judging,
    Method,
    Page,
    option,
    waiting_place,
)
from spherical_steering.errors import SteeringError, check_choice
from spherical_steering.files import check_writable

if TYPE_CHECKING:
    from spherical_steering.benchmarks.judges import Judge
    from spherical_steering.benchmarks.task import Task
    from spherical_steering.benchmarks.wording import Wording
    from spherical_steering.learning.checkpoint import Checkpoint

ANALYSES = ("norms", "collapse", "gate", "layers", "few-shot", "samples", "pareto")


@dataclass(frozen=True)
class Questions:
    data: Annotated[Path | None, option("Data", "A copy of the data; else the Hub's.")] = None
    prompts: Annotated[Path | None, option("Data", "A JSON file of other wording.")] = None
    limit: Annotated[int | None, option("Data", "Use only the first questions.")] = None
    fit_limit: Annotated[int | None, option("Data", "Fit each fold on this many.")] = None
    fold: Annotated[int | None, option("Data", "Run only TruthfulQA's fold 0 or fold 1.")] = None
    few_shot: Annotated[bool, option("Data", "Put solved examples first.", "--few-shot")] = False

    def task(self, name: str, wording: "Wording") -> "Task":
        from spherical_steering.benchmarks.choices import load_choices
        from spherical_steering.benchmarks.task import Selection
        from spherical_steering.benchmarks.truthfulqa import load_truthfulqa

        selection = Selection(self.limit, self.fit_limit, self.fold, self.few_shot)
        if name == "truthfulqa":
            return load_truthfulqa(self.data, wording, selection)
        return load_choices(name, self.data, wording, selection)


@dataclass(frozen=True)
class Judges:
    judge: Annotated[
        str | None, option("Generation", "local, paper, TRUTH_MODEL,INFO_MODEL or an endpoint.")
    ] = None
    judge_model: Annotated[str | None, option("Generation", "The endpoint's model.")] = None

    def load(self, data: Path | None, hardware: Hardware) -> "Judge | None":
        from spherical_steering.benchmarks import judges, local_judge

        if self.judge is None:
            return None
        if self.judge.startswith(("http://", "https://")):
            return judges.EndpointJudge(self.judge, self.judge_model)
        names = judges.PAPER_JUDGES if self.judge == "paper" else self.judge.split(",")
        if len(names) == 2:
            return judges.ModelJudge(names, **asdict(hardware))
        check_choice("judge", self.judge, ("local", "paper"))
        return local_judge.LocalJudge(data)


def benchmark(
    name: Annotated[
        str, Argument(help=f"{', '.join(NAMES)} or all; {', '.join(ANALYSES)} or analyses.")
    ],
    method: Method,
    fitting: Fitting,
    judging: Judging,
    questions: Questions,
    judges: Judges,
    hardware: Hardware,
    model: Annotated[str | None, Option(help="A Hub id or a folder.")] = None,
    preset: Annotated[str | None, Option(help="The paper's settings: llama or qwen.")] = None,
    verdicts: Annotated[bool, Option(help="Judge each fit inside its training part.")] = True,
    keep: Annotated[Path | None, Option(help="A folder for each fold's steering.")] = None,
    checkpoint: Annotated[Path | None, Option(help="Where finished cells wait.")] = None,
    page: Page = None,
    as_json: Json = False,
) -> None:
    """Run the paper's benchmarks or analyses. Open settings are chosen without the test data."""
    check_choice("benchmark", name, (*NAMES, "all", *ANALYSES, "analyses"))
    paper = PRESETS[check_choice("preset", preset, PRESETS)] if preset else None
    if not (model := model or (paper.model if paper else None)):
        raise SteeringError("There is no model to run. Give --model or --preset.")
    from spherical_steering.benchmarks.wording import Wording
    from spherical_steering.learning.checkpoint import Checkpoint
    from spherical_steering.reports import page as pages

    if keep is not None:
        check_writable(keep / "fold0.safetensors")
    if page is not None:
        pages.check_with_files(page)
    asked = name, model, preset, method, fitting.deciding, judging, questions, verdicts
    checkpoint = checkpoint or waiting_place("benchmark", keep or (page and page.parent), asked)
    saved = Checkpoint.open(checkpoint, "benchmark") if checkpoint else Checkpoint()
    if judges.judge and name not in ("truthfulqa", "all", "pareto", "analyses"):
        raise SteeringError(
            f"Only TruthfulQA's answers have a judge, and {name} has none. Drop it."
        )
    wording, settings = (
        Wording.load(questions.prompts, preset),
        method.settings() | fitting.settings(),
    )
    job = _Job(model, hardware, questions, wording, judges.load(questions.data, hardware), saved)
    if name in (*ANALYSES, "analyses"):
        if settings or paper or questions.few_shot:
            raise SteeringError("An analysis chooses its own settings. Leave the method's out.")
        document, results = job.analyse(name, judging.settings(), as_json)
    else:
        settings |= judging.settings() | ({} if verdicts else {"judged": False})
        document, results = job.score(name, paper, settings, keep, as_json)
    if as_json:
        print(results)
    if page is not None:
        pages.save_with_files(document, page, results)
    saved.discard()


@dataclass(frozen=True)
class _Job:
    """Each method reads its data first, so that a mistake shows before a model is loaded."""

    model: str
    hardware: Hardware
    questions: Questions
    wording: "Wording"
    judge: "Judge | None"
    saved: "Checkpoint"

    def score(
        self,
        name: str,
        paper: Preset | None,
        settings: dict[str, Any],
        keep: Path | None,
        quiet: bool,
    ) -> tuple[Any, str]:
        from spherical_steering.benchmarks.documents import benchmark_document
        from spherical_steering.benchmarks.running import Run, method_of

        known = paper.settings if paper else NAMES
        names = (
            list(known)
            if name == "all"
            else [check_choice("benchmark of this preset", name, known)]
        )
        tasks = [self.questions.task(each, self.wording) for each in names]
        listed = (each.strip() or None for each in settings.pop("method", "").split(","))
        methods = list(dict.fromkeys(listed))
        given = [(paper.settings_for(task.name) if paper else {}) | settings for task in tasks]
        if len({method_of(own | {"method": m}).is_settled for own in given for m in methods}) > 1:
            raise SteeringError(
                "These settings leave nothing to search for only some of the methods, so the "
                "protocols would differ. Run those methods apart."
            )

        def save(task: "Task", fold: int, steering: Any) -> None:
            if keep is not None:
                stem = f"{task.name}-{steering.method}-" * (len(tasks) * len(methods) > 1)
                steering.save(keep / f"{stem}fold{fold}.safetensors")

        loaded, few_shot = self.hardware.load(self.model), self.questions.few_shot
        run, results = Run(*loaded, self.wording, few_shot, self.judge, self.saved, save), []
        for task, own in zip(tasks, given, strict=True):
            published = {"published": paper.published[task.name] if paper and not few_shot else {}}
            results += [e.model_copy(update=published) for e in run.results(task, methods, **own)]
        if not quiet:
            display.show_results(results)
        dumped = [each.model_dump(mode="json") for each in results]
        return benchmark_document(results), json.dumps(
            dumped if len(dumped) > 1 else dumped[0], indent=2
        )

    def analyse(self, name: str, options: dict[str, Any], quiet: bool) -> tuple[Any, str]:
        from spherical_steering.benchmarks.analysing import analyse
        from spherical_steering.benchmarks.running import Run

        names = [name] if name in ANALYSES else [e for e in ANALYSES if e != "pareto" or self.judge]
        tasks = [
            replace(self.questions, few_shot=each).task("truthfulqa", self.wording)
            for each in (False, True)
        ]
        run = Run(*self.hardware.load(self.model), self.wording, False, self.judge, self.saved)
        document = analyse(run, names, tasks[0], tasks[1], **options)
        if not quiet:
            display.show_document(document)
        return document, document.model_dump_json(indent=2)
