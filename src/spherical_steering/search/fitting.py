"""Examples in, a steering and its verdict out."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from inspect import signature
from typing import Any

import torch

from spherical_steering.data.examples import Example, Prompt
from spherical_steering.data.splits import members
from spherical_steering.evaluation.findings import gather_findings
from spherical_steering.evaluation.setting import CACHE_GB, Judge, Setting, Trial
from spherical_steering.evaluation.verdict import draw_verdict
from spherical_steering.learning.budget import DEFAULT_BUDGET
from spherical_steering.learning.study import Study
from spherical_steering.methods.method import Method
from spherical_steering.methods.registry import as_searched, configured
from spherical_steering.models.runner import Runner
from spherical_steering.search.job import Job, Split, positions_for, splits
from spherical_steering.search.procedure import make_study, search
from spherical_steering.steering.report import Basis
from spherical_steering.steering.steering import Steering


def fit(
    model: Any,
    tokenizer: Any,
    examples: Iterable[Example],
    *,
    method: str | None = None,
    template: str | None = None,
    positions: str | None = None,
    budget: float = DEFAULT_BUDGET,
    regression_prompts: Iterable[Prompt] | None = None,
    instruction: str | None = None,
    judge: Judge | None = None,
    seed: int = 0,
    cache_gb: float = CACHE_GB,
    checkpoint: str | os.PathLike | None = None,
    keep_checkpoint: bool = False,
    blocks: str | None = None,
    judged: bool = True,
    **settings: Any,
) -> Steering:
    """Searches for whatever is left open, and judges the result on prompts that chose nothing.

    `settings` are the method's, such as `layers`, `alpha`, `beta`, `kappa` and `gate`. The method
    is "refined", or "spherical" where one of the paper's settings is given. With those first four
    all given, nothing is searched, every example is used and there is no report.
    docs/fitting.md describes each option.
    """
    (steering,) = fit_each(
        model,
        tokenizer,
        examples,
        [configured(method, settings)],
        template=template,
        positions=positions,
        budget=budget,
        regression_prompts=regression_prompts,
        instruction=instruction,
        judge=judge,
        seed=seed,
        cache_gb=cache_gb,
        checkpoint=checkpoint,
        keep_checkpoint=keep_checkpoint,
        blocks=blocks,
        judged=judged,
    )
    return steering


FIT_OPTIONS = signature(fit).parameters.keys() - {"settings"}


@torch.inference_mode(False)
@torch.no_grad()
def fit_each(
    model: Any,
    tokenizer: Any,
    examples: Iterable[Example],
    methods: Sequence[Method],
    *,
    template: str | None = None,
    positions: str | None = None,
    checkpoint: str | os.PathLike | None = None,
    keep_checkpoint: bool = False,
    blocks: str | None = None,
    judged: bool = True,
    **options: Any,
) -> Iterator[Steering]:
    """What `fit` gives for each method, with their common work done once."""
    wheres = [positions_for(method, positions) for method in methods]
    job = Job(model, tokenizer, examples, template, blocks)
    for method in methods:
        job.check(method)
    studies: dict[int, Study] = {}

    @cache  # Methods whose settings are all given need none of this.
    def prepared() -> tuple[Setting, Basis, list[Split]]:
        setting = job.setting(wheres[0], **options)
        groups = job.groups(job.examples, setting.seed)
        basis, parts = splits(groups)
        return setting, basis, parts if judged else [(groups, [])]

    for method, where in zip(methods, wheres, strict=True):
        if method.is_settled:
            operators = method.as_given(Runner(job.structure), job.encoded)
            yield Steering(operators, job.origin(method, where, None))
            continue
        shared, basis, parts = prepared()
        setting = shared.at(where)
        saved = job.checkpoint(checkpoint, setting, method, where, judged)
        trials, searches = [], []
        for index, (seen, held_out) in enumerate(parts):
            if index not in studies:
                studies[index] = make_study(setting, seen, methods)
            # The last method's verdict can have the study's memory.
            take = studies.pop if method is methods[-1] else studies.__getitem__
            operators, searched = search(
                replace(take(index), bench=setting.bench), seen, method, saved.within(str(index))
            )
            trials.append(Trial(operators, as_searched(searched), held_out, members(seen)))
            searches.append(searched)
        report = None
        if judged:
            report = draw_verdict(gather_findings(setting, trials, basis), searches[0])
        if not keep_checkpoint:
            saved.discard()
        yield Steering(trials[0].operators, job.origin(method, where, parts[0][0]), report)
