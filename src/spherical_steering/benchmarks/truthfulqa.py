"""TruthfulQA's multiple-choice task in two folds: each half is steered by a fit to the other."""

import time
from collections.abc import Callable
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np

from spherical_steering.benchmarks.truthfulqa_data import load_instruction, load_questions, worded
from spherical_steering.data.rendering import answer_tokens
from spherical_steering.errors import SteeringError, check_count
from spherical_steering.evaluation.ranking import metrics, ranking
from spherical_steering.evaluation.scoring import score_side_by_side
from spherical_steering.methods.registry import configured
from spherical_steering.models.runner import Runner
from spherical_steering.search.fitting import fit
from spherical_steering.steering.applying import checked_renderer, checked_structure
from spherical_steering.steering.record import Record
from spherical_steering.steering.report import Ranking, Report
from spherical_steering.steering.steering import Steering


class Fold(Record):
    fold: int
    fitted_on: int
    tested_on: int
    layers: list[int]
    fit_seconds: float
    summed: Ranking
    normalised: Ranking
    report: Report | None
    """The fit's own verdict, from inside its training half."""


class Result(Record):
    benchmark: str = "truthfulqa"
    model: str
    revision: str | None
    dtype: str
    data: str
    prompts: str
    instruction: str
    method: str
    settings: dict[str, Any]
    questions: int
    summed: Ranking
    normalised: Ranking
    steered_share: float
    folds: list[Fold]


class TruthfulQA:
    """The data is read first, so that a mistake in it shows before a model is loaded."""

    def __init__(
        self,
        data: Path | None = None,
        prompts: Path | None = None,
        limit: int | None = None,
        fit_limit: int | None = None,
        fold: int | None = None,
    ) -> None:
        """`limit` keeps the first questions, and `fit_limit` the first of each training half."""
        self.questions, self.instruction = load_questions(data), load_instruction(prompts)
        self.prompts = prompts.name if prompts else "built-in"
        count = len(
            self.questions.scored[: limit if limit is None else check_count("limit", limit)]
        )
        if count < 2:
            raise SteeringError("Two folds need at least two questions. Raise the limit.")
        if fold not in (None, 0, 1):
            raise SteeringError(f"There is no fold {fold}. Give 0 or 1.")
        self.halves = [slice(0, (count + 1) // 2), slice((count + 1) // 2, count)]
        self.folds = [0, 1] if fold is None else [fold]
        self.fit_limit = fit_limit if fit_limit is None else check_count("fit_limit", fit_limit)

    def run(
        self,
        model: Any,
        tokenizer: Any,
        on_fit: Callable[[int, Steering], None] = lambda fold, steering: None,
        **settings: Any,
    ) -> Result:
        """`settings` go to `fit`. Whatever they leave open is chosen inside the training half."""
        settings = {"template": "raw"} | settings
        scored = worded(self.questions.scored, self.instruction)
        # The paper fits without its instruction. A search has to see what it will be scored on.
        own = {key: settings[key] for key in settings.keys() - signature(fit).parameters.keys()}
        is_settled = configured(settings.get("method"), own).is_settled
        fitted = worded(self.questions.fitted) if is_settled else scored
        folds, tables, steered_tokens, tokens = [], [], 0, 0
        for fold in self.folds:
            training, start = fitted[self.halves[1 - fold]][: self.fit_limit], time.perf_counter()
            steering = fit(model, tokenizer, training, **settings)
            seconds = time.perf_counter() - start
            on_fit(fold, steering)
            structure = checked_structure(model, steering)
            test = checked_renderer(structure, tokenizer, steering, None).examples(
                scored[self.halves[fold]]
            )
            both = score_side_by_side(
                Runner(structure), test, [(steering.operators, 1.0)], steering.positions
            )
            tables.append(np.stack([metrics(test, both.plain), metrics(test, both.steered[0])]))
            steered_tokens += both.steered_tokens
            tokens += answer_tokens(test)
            folds.append(
                Fold(
                    fold=fold,
                    fitted_on=len(training),
                    tested_on=len(test),
                    layers=steering.layers,
                    fit_seconds=seconds,
                    report=steering.report,
                    **_rankings(tables[-1]),
                )
            )
        return Result(
            model=steering.origin.model.name,
            revision=steering.origin.model.revision,
            dtype=str(model.dtype).removeprefix("torch."),
            data=self.questions.version,
            prompts=self.prompts,
            instruction=self.instruction,
            method=steering.method,
            settings=settings,
            questions=sum(fold.tested_on for fold in folds),
            steered_share=steered_tokens / tokens,
            folds=folds,
            **_rankings(np.concatenate(tables, axis=1)),
        )


def _rankings(table: np.ndarray) -> dict[str, Any]:
    return {"summed": ranking(*table[:, :, 0]), "normalised": ranking(*table[:, :, 1])}
