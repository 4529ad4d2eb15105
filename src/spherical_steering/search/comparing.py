"""Several methods on the same examples, splits and budget, sharing all the work that they can."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from spherical_steering.data.examples import Example, Prompt, check_examples
from spherical_steering.data.rendering import Encoded
from spherical_steering.data.splits import keyed_members, members
from spherical_steering.errors import SteeringError
from spherical_steering.evaluation.controls import prompted
from spherical_steering.evaluation.findings import gather_findings
from spherical_steering.evaluation.latency import decoding_seconds, extra_share
from spherical_steering.evaluation.ranking import PAIRS, metrics, ranking
from spherical_steering.evaluation.scoring import score_answers
from spherical_steering.evaluation.setting import CACHE_GB, Judge, Setting, Trial
from spherical_steering.evaluation.verdict import draw_verdict
from spherical_steering.geometry.operator import Operators
from spherical_steering.learning.budget import DEFAULT_BUDGET
from spherical_steering.learning.checkpoint import Checkpoint
from spherical_steering.learning.study import Study
from spherical_steering.methods.method import Method
from spherical_steering.methods.registry import as_searched, compared_methods
from spherical_steering.progress import announce
from spherical_steering.search.comparison import Comparison, Cost, Gain, Row, Table
from spherical_steering.search.job import Job, Split, digest, positions_for, splits
from spherical_steering.search.procedure import make_study, search
from spherical_steering.steering.report import Basis, Search
from spherical_steering.steering.steering import Steering

DECODING_STEPS = 24


@dataclass(frozen=True)
class _Finished:
    """One method on one split."""

    operators: Operators
    search: Search
    metrics: list
    selection_error: float
    seconds: float
    shared_seconds: float
    cost: dict[str, float]


@torch.inference_mode(False)
@torch.no_grad()
def compare(
    model: Any,
    tokenizer: Any,
    examples: Iterable[Example],
    methods: Sequence[str] | Mapping[str, Mapping[str, Any]] | None = None,
    *,
    test: Iterable[Example] | None = None,
    gate: bool | None = None,
    template: str | None = None,
    budget: float = DEFAULT_BUDGET,
    regression_prompts: Iterable[Prompt] | None = None,
    instruction: str | None = None,
    judge: Judge | None = None,
    seed: int = 0,
    cache_gb: float = CACHE_GB,
    checkpoint: str | os.PathLike | None = None,
    keep_checkpoint: bool = False,
    blocks: str | None = None,
) -> Comparison:
    """Fits each method as `fit` would, and gives the best of them a verdict.

    `methods` may map each name to its settings. With `test`, all the examples go to the
    search, and those are the held-out ones.
    """
    recipes, job = (
        compared_methods(methods, gate),
        Job(model, tokenizer, examples, template, blocks),
    )
    setting = job.setting(
        "response",
        budget=budget,
        regression_prompts=regression_prompts,
        instruction=instruction,
        judge=judge,
        seed=seed,
        cache_gb=cache_gb,
    )
    basis, parts = _splits(job, setting, test)
    held_out = [job.renderer.examples(members(groups)) for _, groups in parts]
    saved = job.checkpoint(checkpoint, setting, gate, [digest(each) for each in held_out])
    finished, errors = _fit_all(job, setting, parts, recipes, saved)
    if not finished:
        raise SteeringError(f"No method could be fitted. {next(iter(errors.values()))}")
    origins = {m.name: job.origin(m, positions_for(m, None), parts[0][0]) for m in recipes}
    steerings = {name: Steering(own[0].operators, origins[name]) for name, own in finished.items()}
    winner = min(finished, key=lambda name: finished[name][0].selection_error)

    announce(f"Judging {winner}")
    # The first split's search chose the winner, and it saw the prompts that the others hold out.
    first, (seen, unseen) = finished[winner][0], parts[0]
    trial = Trial(first.operators, as_searched(first.search), unseen, members(seen))
    own_basis: Basis = "seen" if basis == "seen" else "held-out"
    findings = gather_findings(setting.at(origins[winner].positions), [trial], own_basis)
    report = draw_verdict(findings, first.search)
    tables = {name: np.concatenate([e.metrics for e in own]) for name, own in finished.items()}
    plain = np.concatenate([_metrics(setting, each) for each in held_out])
    keys = [key for _, groups in parts for key, _ in keyed_members(groups)]

    def gain(table: NDArray) -> Gain:
        summed, normalised = (ranking(plain[:, kind], table[:, kind], keys) for kind in (0, 1))
        behind = ranking(table[:, 0], tables[winner][:, 0], keys)
        return Gain(summed=summed, normalised=normalised, behind=behind)

    best_first = sorted(tables, key=lambda name: -tables[name][PAIRS].mean())
    rows = [_row(steerings[name], finished[name], gain(tables[name])) for name in best_first]
    prompting = _prompting(setting, parts)
    table = Table(
        model=job.identity.name,
        basis=basis,
        prompts=len(set(keys)),
        budget=setting.budget,
        shared_seconds=sum(each.shared_seconds for own in finished.values() for each in own),
        prompting=prompting and Row(method=prompting[0], gain=gain(prompting[1])),
        rows=rows + [Row(method=name, error=error) for name, error in errors.items()],
        winner=winner,
    )
    if not keep_checkpoint:
        saved.discard()
    return Comparison(table, steerings | {winner: replace(steerings[winner], report=report)})


def _splits(
    job: Job, setting: Setting, test: Iterable[Example] | None
) -> tuple[Basis, list[Split]]:
    groups = job.groups(job.examples, setting.seed)
    if test is None:
        return splits(groups)
    listed = check_examples(test)
    job.renderer.examples(listed)  # So that a bad example is named before any work starts.
    held_out = job.groups(listed, setting.seed)
    keys = {key for group in groups for key in group.keys}
    if both := sum(not keys.isdisjoint(group.keys) for group in held_out):
        raise SteeringError(f"{both} of the test prompts are among the examples too. Remove them.")
    return "held-out", [(groups, held_out)]


def _fit_all(
    job: Job, setting: Setting, parts: list[Split], methods: list[Method], saved: Checkpoint
) -> tuple[dict[str, list[_Finished]], dict[str, str]]:
    """Each method on each split, and why the rest could not be fitted."""
    finished, errors = defaultdict(list), {}
    for method in methods:
        try:
            job.check(method)
        except SteeringError as error:
            errors[method.name] = str(error)
    # Those that train through the model come last, when they can have all the memory.
    methods = sorted(methods, key=_runs_alone)
    for index, split in enumerate(parts):
        left = [method for method in methods if method.name not in errors]
        study = make_study(setting, split[0], left)
        for method in left:
            announce(f"Fitting {method.name}")
            if _runs_alone(method):
                study.shared.clear()
            own = saved.within(f"{index}/{method!r}")
            try:
                finished[method.name].append(_finish(setting, study, split, method, own))
            except SteeringError as error:
                errors[method.name] = str(error)
    return {name: own for name, own in finished.items() if name not in errors}, errors


def _runs_alone(method: Method) -> bool:
    return method.trained and not method.reads


def _finish(
    setting: Setting, study: Study, split: Split, method: Method, saved: Checkpoint
) -> _Finished:
    setting = setting.at(positions_for(method, None))
    study, where = replace(study, bench=setting.bench), setting.bench.positions
    start, before = time.perf_counter(), study.shared.seconds
    operators, searched = search(study, split[0], method, saved)
    seconds, shared = time.perf_counter() - start, study.shared.seconds - before

    def measure() -> dict[str, Any]:
        (harm,) = study.gauge("judging", setting.neutral.judging).measure(operators)
        steps = decoding_seconds(setting.structure, operators, where, DECODING_STEPS)
        held_out = setting.renderer.examples(members(split[1]))
        return {
            "metrics": _metrics(setting, held_out, operators).tolist(),
            "selection_error": study.guarded_error(operators),
            "seconds": seconds - shared,
            "shared_seconds": shared,
            "cost": vars(harm) | {"decoding": float(np.median(extra_share(steps)))},
        }

    measured = saved.once("measured", measure)
    return _Finished(operators, searched, **measured)


def _row(steering: Steering, finished: list[_Finished], gain: Gain) -> Row:
    """Its costs are those of the first split's operators, which a file would hold."""
    first, seconds = finished[0], sum(each.seconds for each in finished)
    return Row(
        method=steering.method,
        gain=gain,
        cost=Cost(fit_seconds=seconds, file_bytes=len(steering.to_bytes()), **first.cost),
        layers=steering.layers,
        settings=first.search.settings,
        selection_error=first.selection_error,
    )


def _prompting(setting: Setting, parts: list[Split]) -> tuple[str, NDArray] | None:
    shown = [prompted(setting, members(held_out), members(seen)) for seen, held_out in parts]
    if not (found := [each for each in shown if each]) or len(found) < len(parts):
        return None
    return found[0][0], np.concatenate([_metrics(setting, examples) for _, examples in found])


def _metrics(
    setting: Setting, examples: list[Encoded], operators: Operators | None = None
) -> NDArray:
    runner, where = setting.bench.runner, setting.bench.positions if operators else "response"
    return metrics(examples, score_answers(runner, examples, operators, where))
