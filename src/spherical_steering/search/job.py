"""What `fit` and `compare` both start from: the checked inputs, their splits and a checkpoint."""

import hashlib
import os
from collections.abc import Iterable
from typing import Any

from spherical_steering.data.examples import Example, check_examples
from spherical_steering.data.rendering import Encoded
from spherical_steering.data.splits import Group, example_keys, sketch
from spherical_steering.errors import SteeringError
from spherical_steering.evaluation.controls import try_instruction
from spherical_steering.evaluation.scorers import ask_judge
from spherical_steering.evaluation.setting import Setting
from spherical_steering.learning.activations import check_classes
from spherical_steering.learning.checkpoint import Checkpoint
from spherical_steering.methods.method import Method
from spherical_steering.models.positions import Positions, checked_positions
from spherical_steering.steering.applying import checked_renderer, checked_structure
from spherical_steering.steering.header import Origin
from spherical_steering.steering.identity import identify_model, identify_template
from spherical_steering.steering.report import Basis
from spherical_steering.steering.storage import as_path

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
        check_classes(self.encoded)

    def setting(self, positions: Positions, **options: Any) -> Setting:
        """An instruction or a judge that cannot work fails here, before any search."""
        setting = Setting.checked(self.structure, self.renderer, positions, **options)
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
        job = repr((model, text, setting.budget, setting.seed, more))
        return Checkpoint.open(as_path(path), hashlib.sha256(job.encode()).hexdigest())


def digest(examples: Iterable[Encoded]) -> str:
    running = hashlib.sha256()
    for each in examples:
        parts = [part.tobytes() for part in (each.prompt, *each.answers)]
        running.update(repr((each.positives, parts)).encode())
    return running.hexdigest()


def positions_for(method: Method, given: str | None) -> Positions:
    own = method.own_positions
    if own is not None and given not in (None, own):
        raise SteeringError(
            f"The method {method.name!r} steers positions of its own ({own}). Leave positions out."
        )
    return checked_positions(own or given or "response")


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
