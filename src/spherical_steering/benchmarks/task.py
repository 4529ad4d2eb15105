"""A benchmark's questions, ready for either protocol."""

import copy
import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from spherical_steering.data.examples import Example
from spherical_steering.data.rendering import Renderer
from spherical_steering.errors import SteeringError, check_count


@dataclass(frozen=True)
class Part:
    """One fit and the questions that test it."""

    number: int
    training: list[Example]
    """Worded as the test is, since a search has to see what it will be scored on."""
    paper_training: list[Example]
    """As the paper fits on them: a bare question and each answer."""
    test: list[Example]


@dataclass(frozen=True)
class Task:
    name: str
    parts: list[Part]
    data: str
    """Which data this is, with a checksum."""
    differences: Sequence[str] = ()
    """Where its split is not the paper's."""
    is_chat: bool = False

    @property
    def by_sum(self) -> bool:
        """The paper ranks TruthfulQA by summed log-probability, and the rest by the mean."""
        return self.name == "truthfulqa"


@dataclass(frozen=True)
class Selection:
    """Which of a benchmark's questions are used, and how they are put."""

    limit: int | None = None
    fit_limit: int | None = None
    fold: int | None = None
    few_shot: bool = False

    def __post_init__(self) -> None:
        for name in ("limit", "fit_limit"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if self.fold not in (None, 0, 1):
            raise SteeringError(f"There is no fold {self.fold}. Give 0 or 1.")

    @property
    def differences(self) -> list[str]:
        limits = {"questions limited to": self.limit, "training limited to": self.fit_limit}
        return [f"{what} {count}" for what, count in limits.items() if count is not None]

    def cut(self, part: Part) -> Part:
        most = self.fit_limit
        return replace(
            part, training=part.training[:most], paper_training=part.paper_training[:most]
        )


def checksum(examples: Sequence[Example]) -> str:
    content = [[each.prompt, each.positives, each.negatives] for each in examples]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]


def folder_of(name: str, folder: Path) -> Path:
    """The user's folder has a subfolder for each benchmark, or is that subfolder."""
    return folder / name if (folder / name).is_dir() else folder


def within_context(task: Task, renderer: Renderer) -> Task:
    """Without the questions that are too long for the model, which the result then counts."""
    unlimited, limit = copy.copy(renderer), renderer.context or math.inf
    unlimited.context = None

    def kept(examples: list[Example]) -> list[Example]:
        encoded = unlimited.examples(in_template(examples, renderer.template))
        lengths = [len(each.prompt) + max(map(len, each.answers)) for each in encoded]
        if min(lengths) > limit:
            raise SteeringError(
                f"The questions of {task.name} have {min(lengths)} tokens or more, and the model "
                f"reads {limit}. Use shorter wording or another model."
            )
        return [each for each, length in zip(examples, lengths, strict=True) if length <= limit]

    parts = [
        Part(each.number, kept(each.training), kept(each.paper_training), kept(each.test))
        for each in task.parts
    ]
    before, after = (
        len({e.prompt for part in own for e in (*part.training, *part.test)})
        for own in (task.parts, parts)
    )
    note = [f"{before - after} left out as too long for the model"] * (before > after)
    return replace(task, parts=parts, differences=[*task.differences, *note])


def in_template(examples: list[Example], template: str) -> list[Example]:
    """A chat's reply starts with no space."""
    if template != "chat":
        return examples
    return [
        replace(
            each,
            positives=[a[1:] for a in each.positives],
            negatives=[a[1:] for a in each.negatives],
        )
        for each in examples
    ]
