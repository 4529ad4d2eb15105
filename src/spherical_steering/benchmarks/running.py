"""Runs one method on one benchmark. Each finished fold is kept, so a long run can go on."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from inspect import signature
from typing import Any

import numpy as np

from spherical_steering.benchmarks.judges import Judge
from spherical_steering.benchmarks.open_ended import answer, judged
from spherical_steering.benchmarks.results import Fold, Result
from spherical_steering.benchmarks.task import Part, Task, checksum
from spherical_steering.benchmarks.wording import Wording
from spherical_steering.data.examples import Example
from spherical_steering.data.rendering import answer_tokens
from spherical_steering.evaluation.ranking import metrics, ranking
from spherical_steering.evaluation.scoring import score_side_by_side
from spherical_steering.learning.checkpoint import Checkpoint
from spherical_steering.methods.method import Method
from spherical_steering.methods.registry import configured
from spherical_steering.models.runner import Runner
from spherical_steering.progress import announce
from spherical_steering.search.fitting import fit
from spherical_steering.steering.applying import checked_renderer, checked_structure
from spherical_steering.steering.identity import identify_model, identify_template
from spherical_steering.steering.steering import Steering


def method_of(settings: dict[str, Any]) -> Method:
    """From the options of `fit`."""
    own = {key: settings[key] for key in settings.keys() - signature(fit).parameters.keys()}
    return configured(settings.get("method"), own)


@dataclass(frozen=True)
class Run:
    model: Any
    tokenizer: Any
    wording: Wording
    few_shot: bool = False
    judge: Judge | None = None
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    on_fit: Callable[[Task, int, Steering], None] = lambda task, fold, steering: None

    def result(self, task: Task, **settings: Any) -> Result:
        """`settings` go to `fit`. Whatever they leave open is chosen inside the training part."""
        method, blocks = method_of(settings), settings.get("blocks")
        structure = checked_structure(self.model, None, blocks)
        identity = identify_model(structure, blocks)
        chat = task.is_chat and self.tokenizer.chat_template
        settings = {"template": "chat" if chat else "raw"} | settings
        writes = self.judge is not None and task.name == "truthfulqa"
        renderer = checked_renderer(structure, self.tokenizer, None, settings["template"])
        model, cells = (identity, self.model.dtype, identify_template(renderer)), []
        for part in task.parts:
            data = [checksum(each) for each in (part.training, part.paper_training, part.test)]
            job = model, method, data, sorted(settings.items()), writes
            announce(f"{task.name}, {method.name}, fold {part.number}")
            saved = self.checkpoint.within(hashlib.sha256(repr(job).encode()).hexdigest())
            cells.append(saved.once("cell", partial(self._cell, task, part, settings, writes)))
        folds = [Fold.model_validate_json(cell["fold"]) for cell in cells]
        answers = [row for cell in cells for row in cell["answers"]]
        return Result(
            benchmark=task.name,
            model=identity.name,
            revision=identity.revision,
            dtype=str(self.model.dtype).removeprefix("torch."),
            data=task.data,
            differences=[*task.differences, *["no chat template"] * (task.is_chat and not chat)],
            prompts=self.wording.name,
            instruction=self.wording.texts.get(task.name)
            or self.wording.texts["truthfulqa_instruction"],
            wording={
                key: text for key, text in self.wording.texts.items() if key.startswith(task.name)
            },
            few_shot=self.few_shot,
            protocol="paper" if method.is_settled else "default",
            method=method.name,
            settings=settings,
            seed=settings.get("seed", 0),
            questions=sum(fold.tested_on for fold in folds),
            steered_share=sum(c["steered"] for c in cells) / sum(c["tokens"] for c in cells),
            folds=folds,
            open_ended=judged(self.judge, answers)[0] if self.judge and writes else None,
            **_rankings(np.concatenate([cell["table"] for cell in cells], axis=1)),
        )

    def _cell(self, task: Task, part: Part, settings: dict[str, Any], writes: bool) -> dict:
        is_paper, template = method_of(settings).is_settled, settings["template"]
        test = _in_template(part.test, template)
        if is_paper and task.is_chat:
            settings = settings | {"template": "raw"}
        training = _in_template(
            part.paper_training if is_paper else part.training, settings["template"]
        )
        start = time.perf_counter()
        steering = fit(self.model, self.tokenizer, training, **settings)
        seconds = time.perf_counter() - start
        self.on_fit(task, part.number, steering)
        structure = checked_structure(self.model, steering)
        renderer = checked_renderer(structure, self.tokenizer, steering, template)
        # The paper scores these five without a start token, though it fits with one.
        renderer.adds_special_tokens = task.by_sum or not is_paper
        encoded = renderer.examples(test)
        rivals = [(steering.operators, 1.0)]
        both = score_side_by_side(Runner(structure), encoded, rivals, steering.positions)
        table = np.stack([metrics(encoded, both.plain), metrics(encoded, both.steered[0])])
        fold = Fold(
            fold=part.number,
            fitted_on=len(training),
            tested_on=len(test),
            layers=steering.layers,
            fit_seconds=seconds,
            report=steering.report,
            **_rankings(table),
        )
        # The paper generates on an unsteered history.
        where = "newest" if is_paper and "positions" not in settings else None
        return {
            "fold": fold.model_dump_json(),
            "table": table.tolist(),
            "steered": both.steered_tokens,
            "tokens": answer_tokens(encoded),
            "answers": answer(self.model, self.tokenizer, test, steering, [1], where)
            if writes
            else [],
        }


def _in_template(examples: list[Example], template: str) -> list[Example]:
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


def _rankings(table: np.ndarray) -> dict[str, Any]:
    return {"summed": ranking(*table[:, :, 0]), "normalised": ranking(*table[:, :, 1])}
