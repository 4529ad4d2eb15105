"""The verdict on a steering, from examples that the user brings."""

from collections.abc import Iterable
from typing import Any

import torch

from spherical_steering.data.examples import Example, Prompt, check_examples
from spherical_steering.data.splits import members, seen_share, shuffled_groups
from spherical_steering.evaluation.findings import gather_findings
from spherical_steering.evaluation.setting import Judge, Setting, Trial
from spherical_steering.evaluation.verdict import draw_verdict
from spherical_steering.learning.budget import DEFAULT_BUDGET
from spherical_steering.methods.registry import refitter
from spherical_steering.steering.applying import (
    check_steering,
    checked_renderer,
    checked_structure,
)
from spherical_steering.steering.report import Basis, Report
from spherical_steering.steering.steering import Steering

# A stray duplicate or two hardly moves the figures.
SEEN_SHARE = 0.05


@torch.inference_mode(False)
@torch.no_grad()
def evaluate(
    model: Any,
    tokenizer: Any,
    examples: Iterable[Example],
    steering: Steering,
    *,
    template: str | None = None,
    budget: float | None = None,
    regression_prompts: Iterable[Prompt] | None = None,
    instruction: str | None = None,
    judge: Judge | None = None,
    seed: int = 0,
) -> Report:
    """The report that `fit` gives, on new examples. `budget` defaults to the steering's own."""
    structure = checked_structure(model, check_steering(steering))
    renderer = checked_renderer(structure, tokenizer, steering, template)
    listed = check_examples(examples)
    renderer.examples(listed)  # So that a bad example is named before any work starts.
    if budget is None:
        budget = steering.report.damage.budget if steering.report else DEFAULT_BUDGET
    setting = Setting.checked(
        structure,
        renderer,
        steering.positions,
        budget,
        regression_prompts,
        instruction,
        judge,
        seed,
    )
    groups = shuffled_groups(listed, setting.seed)
    # The controls and the text classifier for each half are made from the other half.
    halves = [groups[::2], groups[1::2]] if len(groups) > 1 else [groups]
    method = refitter(steering.method, {"layers": steering.layers})
    if steering.report and steering.report.search:
        search = steering.report.search
        method = refitter(search.kept, search.settings or {"layers": steering.layers})
    trials = [
        Trial(steering.operators, method, half, members(other))
        for half, other in zip(halves, reversed(halves), strict=True)
    ]
    seen = seen_share(groups, steering.origin.prompts)
    basis: Basis = "seen" if seen > SEEN_SHARE else "held-out"
    return draw_verdict(gather_findings(setting, trials, basis))
