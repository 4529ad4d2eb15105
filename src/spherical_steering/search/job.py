"""What `fit` and `compare` both start from: the checked inputs, their splits and a checkpoint."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from spherical_steering.data.classes import class_groups, class_names, has_classes
from spherical_steering.data.examples import Example, check_examples
from spherical_steering.data.rendering import Encoded
from spherical_steering.data.splits import Group, example_keys, shuffled_groups, sketch
from spherical_steering.errors import SteeringError, listing
from spherical_steering.evaluation.controls import try_instruction
from spherical_steering.evaluation.scorers import ask_judge
from spherical_steering.evaluation.setting import Setting
from spherical_steering.files import as_path
from spherical_steering.learning.checkpoint import Checkpoint
from spherical_steering.methods.method import Method
from spherical_steering.models.positions import Positions, checked_positions
from spherical_steering.steering.applying import checked_renderer, checked_structure
from spherical_steering.steering.header import SIDES, Origin
from spherical_steering.steering.identity import identify_model, identify_template
from spherical_steering.steering.report import Basis

HELD_OUT_SHARE, FEWEST_HELD_OUT, MOST_HELD_OUT = 0.15, 40, 300
FOLDS = 4

Split = tuple[list[Group], list[Group]]
"""The prompts that a search sees, and those that it is judged on."""


class Job:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        examples: Iterable[Example],
        template: str | None,
        blocks: str | None,
    ) -> None:
        self.structure = checked_structure(model, None, blocks)
        self.renderer = checked_renderer(self.structure, tokenizer, None, template)
        self.identity = identify_model(self.structure, blocks)
        self.examples = check_examples(examples)
        self.encoded = self.renderer.examples(self.examples)
        self.has_classes = has_classes(self.examples)
        if not self.has_classes:
            check_classes(self.encoded)

    def check(self, method: Method) -> None:
        method.check_model(self.structure)
        if self.has_classes and not method.takes_classes:
            labels = listing(sorted({str(each.label) for each in self.examples}))
            raise SteeringError(
                f"The examples have the labels {labels} and no negatives. Say which you want with "
                "the positive option, or use the method 'prototypes' to keep them all."
            )

    def groups(self, examples: Sequence[Example], seed: int) -> list[Group]:
        if self.has_classes != has_classes(examples):
            raise SteeringError("One set of examples has classes and the other has two sides.")
        return (class_groups if self.has_classes else shuffled_groups)(examples, seed)

    def setting(self, positions: Positions, **options: Any) -> Setting:
        """An instruction or a judge that cannot work fails here, before any search."""
        self.renderer.classes = class_names(self.examples) if self.has_classes else ()
        setting = Setting.checked(
            self.structure, self.renderer, positions, examples=self.examples, **options
        )
        try_instruction(setting, self.examples)
        if setting.judge is not None:
            ask_judge(setting.judge, self.examples[0].prompt, self.examples[0].answers[0])
        return setting

    def origin(self, method: Method, positions: Positions, seen: list[Group] | None) -> Origin:
        """Without `seen`, every example shaped the steering."""
        keys = example_keys(self.examples) if seen is None else (group.keys for group in seen)
        return Origin(
            method=method.name,
            positions=positions,
            own_positions=method.own_positions is not None,
            template=identify_template(self.renderer),
            classes=list(self.renderer.classes or SIDES) if method.takes_classes else [],
            images=self.renderer.processor is not None,
            model=self.identity,
            examples=len(self.examples),
            prompts=sketch(keys),
        )

    def checkpoint(
        self, path: str | os.PathLike | None, setting: Setting, *more: Any
    ) -> Checkpoint:
        """It is known by a digest of all that decides a search."""
        if path is None:
            return Checkpoint()
        model = self.identity, self.structure.model.dtype, identify_template(self.renderer)
        text = digest([*self.encoded, *setting.neutral.training, *setting.neutral.calibration])
        job = repr(
            (
                model,
                text,
                [each.label for each in self.examples],
                setting.budget,
                setting.seed,
                more,
            )
        )
        return Checkpoint.open(as_path(path), hashlib.sha256(job.encode()).hexdigest())


def digest(examples: Iterable[Encoded]) -> str:
    running = hashlib.sha256()
    for each in examples:
        parts = [each.key, *(part.tobytes() for part in each.answers)]
        running.update(repr((each.positives, parts)).encode())
    return running.hexdigest()


def positions_for(method: Method, given: str | None) -> Positions:
    own = method.own_positions
    if own is not None and given not in (None, own):
        raise SteeringError(
            f"The method {method.name!r} steers positions of its own ({own}). Leave positions out."
        )
    return own or checked_positions(given or "response")


def splits(groups: list[Group]) -> tuple[Basis, list[Split]]:
    if len(groups) < 2 * FOLDS:
        return "seen", [(groups, groups)]
    if len(groups) < 2.5 * FEWEST_HELD_OUT:
        return "cross-fitted", [
            (
                [each for index, each in enumerate(groups) if index % FOLDS != fold],
                groups[fold::FOLDS],
            )
            for fold in range(FOLDS)
        ]
    count = min(max(round(HELD_OUT_SHARE * len(groups)), FEWEST_HELD_OUT), MOST_HELD_OUT)
    return "held-out", [(groups[count:], groups[:count])]


def check_classes(examples: Sequence[Encoded]) -> None:
    """Refuses examples from which no direction can come."""
    sides: tuple[Counter, Counter] = Counter(), Counter()
    for example in examples:
        for index, answer in enumerate(example.answers):
            sides[index >= example.positives][hash((example.key, answer.tobytes()))] += 1
    for side, name in zip(sides, ("positives", "negatives"), strict=True):
        if not side:
            raise SteeringError(f"The examples have no {name}. Add some: a direction needs both.")
    if sides[0].keys() == sides[1].keys() and all(
        count * sides[1].total() == sides[1][text] * sides[0].total()
        for text, count in sides[0].items()
    ):
        raise SteeringError(
            "The positives and the negatives are identical, so there is no direction between "
            "them. Give answers that differ in the behaviour you want."
        )
