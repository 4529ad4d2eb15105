"""Runs methods on one benchmark. Each finished fit and fold is kept, so a long run can go on."""

import hashlib
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from spherical_steering.benchmarks.judges import Judge
from spherical_steering.benchmarks.open_ended import answer, answer_rows, judged
from spherical_steering.benchmarks.results import Fold, OpenEnded, Result
from spherical_steering.benchmarks.task import Part, Task, checksum, in_template, within_context
from spherical_steering.benchmarks.wording import Wording
from spherical_steering.data.rendering import answer_tokens
from spherical_steering.evaluation.ranking import metrics, ranking
from spherical_steering.evaluation.scoring import score_side_by_side
from spherical_steering.learning.checkpoint import Checkpoint
from spherical_steering.methods.method import Method
from spherical_steering.methods.registry import configured
from spherical_steering.models.runner import Runner
from spherical_steering.progress import announce
from spherical_steering.search.fitting import FIT_OPTIONS, fit_each
from spherical_steering.steering.applying import checked_renderer, checked_structure
from spherical_steering.steering.header import Header, ModelIdentity
from spherical_steering.steering.identity import identify_model, identify_template
from spherical_steering.steering.steering import Steering


def method_of(settings: dict[str, Any]) -> Method:
    """From the options of `fit`."""
    own = {key: settings[key] for key in settings.keys() - FIT_OPTIONS}
    return configured(settings.get("method"), own)


class _Cell(NamedTuple):
    """One method on one fold, and where its work waits."""

    method: Method
    saved: Checkpoint


@dataclass(frozen=True)
class Run:
    model: Any
    tokenizer: Any
    wording: Wording
    few_shot: bool = False
    judge: Judge | None = None
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    on_fit: Callable[[Task, int, Steering], None] = lambda task, fold, steering: None

    def results(self, task: Task, names: Sequence[str | None], **settings: Any) -> list[Result]:
        """One for each method named. `settings` go to `fit`, and must leave something open for
        all of the methods or for none. That is then chosen inside the training part."""
        methods = [method_of(settings | {"method": name}) for name in names]
        structure = checked_structure(self.model, None, settings.get("blocks"))
        identity = identify_model(structure, settings.get("blocks"))
        chat = task.is_chat and self.tokenizer.chat_template
        settings = {"template": "chat" if chat else "raw"} | settings
        if task.is_chat and not chat:
            task = replace(task, differences=[*task.differences, "no chat template"])
        renderer = checked_renderer(structure, self.tokenizer, None, settings["template"])
        task = within_context(task, renderer)
        model, table = (identity, self.model.dtype, identify_template(renderer)), []
        deciding = sorted(each for each in settings.items() if each[0] != "cache_gb")
        judge, answers = self.judge if task.name == "truthfulqa" else None, []
        for part in task.parts:
            data = [checksum(each) for each in (part.training, part.paper_training, part.test)]
            jobs = [(model, each, data, deciding) for each in methods]
            places = [hashlib.sha256(repr(job).encode()).hexdigest() for job in jobs]
            cells = list(map(_Cell, methods, map(self.checkpoint.within, places)))
            self._fit(task, part, [c for c in cells if not c.saved.get("fit")], settings)
            for cell in cells:
                self.on_fit(task, part.number, _steering(cell))
            self._score(task, part, [c for c in cells if not c.saved.get("scores")], settings)
            table.append([_finished(part, cell) for cell in cells])
            if judge:
                answers += self._answers(part, cells, settings)
        qualities = judged(judge, answers) if judge else [None] * len(names)
        return [
            self._result(task, identity, method, settings | {"method": name}, cells, quality)
            for name, method, quality, *cells in zip(names, methods, qualities, *table, strict=True)
        ]

    def _result(
        self,
        task: Task,
        identity: ModelIdentity,
        method: Method,
        settings: dict[str, Any],
        cells: list[dict],
        quality: OpenEnded | None,
    ) -> Result:
        folds = [cell["fold"] for cell in cells]
        return Result(
            benchmark=task.name,
            model=identity.name,
            revision=identity.revision,
            dtype=str(self.model.dtype).removeprefix("torch."),
            data=task.data,
            differences=list(task.differences),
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
            open_ended=quality,
            **_rankings(np.concatenate([cell["table"] for cell in cells], axis=1)),
        )

    def _fit(self, task: Task, part: Part, cells: list[_Cell], settings: dict[str, Any]) -> None:
        if not cells:
            return
        is_paper, methods = cells[0].method.is_settled, [cell.method for cell in cells]
        options = {key: settings[key] for key in settings.keys() & FIT_OPTIONS}
        if is_paper and task.is_chat:
            options["template"] = "raw"
        examples = part.paper_training if is_paper else part.training
        training = in_template(examples, options["template"])
        steerings = fit_each(self.model, self.tokenizer, training, methods, **options)
        for cell in cells:
            announce(f"{task.name}, fold {part.number}: fitting {cell.method.name}")
            start, steering = time.perf_counter(), next(steerings)
            seconds = time.perf_counter() - start
            header = steering.header().model_dump_json()
            cell.saved.put("fit", (steering.operators, header, seconds))

    def _score(self, task: Task, part: Part, cells: list[_Cell], settings: dict[str, Any]) -> None:
        """Steerings of the same positions share the plain model's pass."""
        test, alike = in_template(part.test, settings["template"]), defaultdict(list)
        for cell in cells:
            alike[_steering(cell).positions].append(cell)
        for positions, own in alike.items():
            announce(f"{task.name}, fold {part.number}: scoring {len(test)} questions")
            steerings = list(map(_steering, own))
            structure = checked_structure(self.model, steerings)
            renderer = checked_renderer(structure, self.tokenizer, None, settings["template"])
            # The paper scores these five without a start token, though it fits with one.
            renderer.adds_special_tokens = task.by_sum or not own[0].method.is_settled
            encoded, rivals = renderer.examples(test), [(e.operators, 1.0) for e in steerings]
            both = score_side_by_side(Runner(structure), encoded, rivals, positions)
            plain = metrics(encoded, both.plain).tolist()
            for cell, scores, steered in zip(own, both.steered, both.steered_tokens, strict=True):
                table = [plain, metrics(encoded, scores).tolist()]
                kept = {"table": table, "steered": steered, "tokens": answer_tokens(encoded)}
                cell.saved.put("scores", kept)

    def _answers(
        self, part: Part, cells: list[_Cell], settings: dict[str, Any]
    ) -> list[Sequence[str]]:
        test = in_template(part.test, settings["template"])

        def column(cell: _Cell, strength: float) -> list[str]:
            # The paper generates on an unsteered history.
            where = "newest" if cell.method.is_settled and "positions" not in settings else None
            write = partial(answer, self.model, self.tokenizer, test, _steering(cell), strength)
            return cell.saved.once(f"answers at {strength}", partial(write, where))

        return answer_rows(test, [column(cells[0], 0), *(column(cell, 1) for cell in cells)])


def _finished(part: Part, cell: _Cell) -> dict:
    steering, scores = _steering(cell), cell.saved.get("scores")
    search = steering.report.search if steering.report else None
    fold = Fold(
        fold=part.number,
        fitted_on=(
            search.training_prompts + search.selection_prompts
            if search
            else steering.origin.examples
        ),
        tested_on=len(part.test),
        layers=steering.layers,
        fit_seconds=cell.saved.get("fit")[2],
        report=steering.report,
        **_rankings(np.array(scores["table"])),
    )
    return scores | {"fold": fold}


def _steering(cell: _Cell) -> Steering:
    operators, text, _ = cell.saved.get("fit")
    header = Header.model_validate_json(text)
    return Steering(operators, header.origin, header.report)


def _rankings(table: np.ndarray) -> dict[str, Any]:
    return {"summed": ranking(*table[:, :, 0]), "normalised": ranking(*table[:, :, 1])}
