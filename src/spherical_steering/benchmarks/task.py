"""A benchmark's questions, ready for either protocol."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from spherical_steering.data.examples import Example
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
