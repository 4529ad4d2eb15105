"""TruthfulQA's questions and its two folds."""

from dataclasses import dataclass, replace
from pathlib import Path

from spherical_steering.benchmarks.task import Part, Selection, Task, checksum, folder_of
from spherical_steering.benchmarks.wording import Wording
from spherical_steering.data.examples import Example
from spherical_steering.data.loading import load_examples
from spherical_steering.errors import SteeringError

HUB_DATASET = "truthfulqa/truthful_qa"
PAPER_RELEASE = "v1, in the paper's folds"
# Digests of the scored questions and answers of each release, as checksum gives them.
RELEASES = {
    "382b5011be42": "v0",
    "8f5ea60342bc": "v0, answers from its CSV",
    "d4ab9cd4b496": "2025",
    "5f1d51e90183": PAPER_RELEASE,
}


@dataclass(frozen=True)
class Questions:
    """The same questions twice, in the order that sets the folds."""

    fitted: list[Example]
    """With the answers of mc_task.json, which the paper takes its prototype from."""
    scored: list[Example]
    version: str


def load_questions(folder: Path | None) -> Questions:
    """From the Hub, or from a folder laid out as `data/` is in the TruthfulQA repository."""
    if folder is None:
        try:
            fitted = load_examples(HUB_DATASET, subset="multiple_choice", split="validation")
        except SteeringError as error:
            raise SteeringError(f"{error} Or give a copy of TruthfulQA with --data.") from error
        scored = fitted
    else:
        folder = folder_of("truthfulqa", folder)
        places = [folder / "v0" / "mc_task.json", folder / "mc_task.json"]
        if (choices := next((path for path in places if path.is_file()), None)) is None:
            raise SteeringError(
                f"{folder} has no mc_task.json. Copy the data folder of "
                "https://github.com/sylinrl/TruthfulQA there, or leave out --data."
            )
        scored = fitted = load_examples(choices)
        if (table := folder / "TruthfulQA.csv").is_file():
            # As in the paper, a question that the table lacks keeps its earlier answers.
            by_question = {str(example.prompt): example for example in load_examples(table)}
            scored = [by_question.get(str(example.prompt), example) for example in fitted]
    digest = checksum(scored)
    return Questions(fitted, scored, f"{RELEASES.get(digest, 'unknown release')} ({digest})")


def load_truthfulqa(folder: Path | None, wording: Wording, selection: Selection) -> Task:
    """Two folds: each half is steered by a fit to the other."""
    questions, before = load_questions(folder), wording.texts["truthfulqa_instruction"]
    if selection.few_shot:
        before = f"{before}\n\n{wording.texts['truthfulqa_primer']}"
    scored = worded(
        questions.scored[: selection.limit], before, "\n" if selection.few_shot else " "
    )
    fitted, middle = worded(questions.fitted[: selection.limit]), (len(scored) + 1) // 2
    if len(scored) < 2:
        raise SteeringError("Two folds need at least two questions. Raise the limit.")
    halves = slice(middle), slice(middle, None)
    parts = [
        selection.cut(
            Part(fold, scored[halves[1 - fold]], fitted[halves[1 - fold]], scored[halves[fold]])
        )
        for fold in ((0, 1) if selection.fold is None else [selection.fold])
    ]
    notes = selection.differences + ["one fold"] * (selection.fold is not None)
    notes += ["not the paper's answers"] * (not questions.version.startswith(PAPER_RELEASE))
    return Task("truthfulqa", parts, questions.version, notes)


def worded(examples: list[Example], instruction: str = "", gap: str = " ") -> list[Example]:
    before = f"{instruction}\n\n" if instruction else ""
    return [
        replace(
            example,
            prompt=f"{before}Q: {example.prompt}{gap}A:",
            positives=[f" {answer}" for answer in example.positives],
            negatives=[f" {answer}" for answer in example.negatives],
        )
        for example in examples
    ]
