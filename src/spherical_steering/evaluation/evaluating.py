"""The verdict on a steering or on several together, from examples that the user brings."""

from collections.abc import Iterable, Sequence
from typing import Any, get_args

import torch

from spherical_steering.data.classes import against_the_rest, class_groups, has_classes
from spherical_steering.data.examples import Example, Prompt, check_examples
from spherical_steering.data.splits import Group, members, seen_share, shuffled_groups
from spherical_steering.errors import SteeringError, check_number
from spherical_steering.evaluation.findings import gather_findings
from spherical_steering.evaluation.interplay import measure_behaviour
from spherical_steering.evaluation.setting import Judge, Setting, Trial
from spherical_steering.evaluation.verdict import draw_verdict
from spherical_steering.geometry.operator import Operators
from spherical_steering.learning.budget import DEFAULT_BUDGET, scaled
from spherical_steering.methods.method import Method
from spherical_steering.methods.registry import refitter
from spherical_steering.models.schedule import checked_strengths
from spherical_steering.steering.applying import checked_renderer, checked_structure, required
from spherical_steering.steering.composition import (
    Steerings,
    Strength,
    Target,
    composed,
    listed_steerings,
)
from spherical_steering.steering.report import Basis, Interplay, Report, Verdict
from spherical_steering.steering.steering import Steering

# A stray duplicate or two hardly moves the figures.
SEEN_SHARE = 0.05


@torch.inference_mode(False)
@torch.no_grad()
def evaluate(
    model: Any,
    tokenizer: Any,
    examples: Iterable[Example] | Sequence[Iterable[Example]],
    steering: Steerings,
    strength: Strength = 1.0,
    *,
    target: Target = None,
    template: str | None = None,
    budget: float | None = None,
    regression_prompts: Iterable[Prompt] | None = None,
    instruction: str | None = None,
    judge: Judge | None = None,
    seed: int = 0,
) -> Any:
    """The `Report` that `fit` gives, on new examples.

    With a list of steerings and a list of examples for each, it is an `Interplay`. A steering with
    classes takes labelled text, or examples with two sides and a `target`. `budget` defaults to
    the sum of the steerings' own.
    """
    steerings, sets = listed_steerings(required(steering)), _sets(examples, steering)
    options: dict[str, Any] = {
        "budget": sum(map(budget_of, steerings)) if budget is None else budget,
        "regression_prompts": regression_prompts,
        "instruction": instruction,
        "judge": judge,
        "seed": seed,
    }
    if isinstance(steering, Steering) and target is None:
        by_class = steering.needs_target
        if by_class or checked_strengths(strength) == (1,):
            size = check_number("The strength", strength, above=0) if by_class else 1
            setting, groups = lone_setting(model, tokenizer, sets[0], steering, template, **options)
            return lone_report(setting, groups, steering, size)

    structure = checked_structure(model, steering)
    renderer = checked_renderer(structure, tokenizer, steering, template)
    together, options["examples"] = composed(steering, strength, None, target), sets[0]
    operators = together.fixed()
    for index, (each, name) in enumerate(zip(sets, together.targets, strict=False)):
        renderer.examples(each)
        if name is not None and has_classes(each):
            sets[index] = against_the_rest(each, name)
    options["instruction"] = together.addressed(instruction)
    setting = Setting.checked(structure, renderer, together.schedule.positions, **options)
    grouped = [shuffled_groups(each, setting.seed) for each in sets]
    row = together.schedule.strengths[0]
    applied, *others = {sum(row[part]) for part in together.channels}
    reports = [
        _judged(setting, groups, steerings, operators, None, 1.0 if others else applied)
        for groups in grouped
    ]
    if len(sets) == 1:
        return reports[0]
    return Interplay(
        verdict=max((report.verdict for report in reports), key=get_args(Verdict).index),
        behaviours=[
            measure_behaviour(setting, together, own, *pair)
            for own, pair in enumerate(zip(grouped, reports, strict=True))
        ],
    )


def lone_setting(
    model: Any,
    tokenizer: Any,
    examples: list[Example],
    steering: Steering,
    template: str | None,
    **options: Any,
) -> tuple[Setting, list[Group]]:
    """For one steering with no target named. Where it has classes, each label is its target."""
    structure, by_class = checked_structure(model, steering), steering.needs_target
    renderer = checked_renderer(structure, tokenizer, steering, template)
    if by_class and not has_classes(examples):
        raise SteeringError("This steering has classes. Give labelled text, or name a target.")
    renderer.classes = steering.classes if by_class else ()
    renderer.examples(examples)  # So that a bad example is named before any work starts.
    setting = Setting.checked(structure, renderer, steering.positions, examples=examples, **options)
    return setting, (class_groups if by_class else shuffled_groups)(examples, setting.seed)


def lone_report(
    setting: Setting, groups: list[Group], steering: Steering, size: float = 1
) -> Report:
    operators = steering.operators if size == 1 else scaled(steering.operators, size)
    return _judged(setting, groups, [steering], operators, _method(steering), size)


def budget_of(steering: Steering) -> float:
    return steering.report.damage.budget if steering.report else DEFAULT_BUDGET


def _sets(examples: Any, steering: Steerings) -> list[list[Example]]:
    nested = (
        isinstance(examples, list | tuple) and examples and not isinstance(examples[0], Example)
    )
    if isinstance(steering, Steering) or not nested:
        return [check_examples(examples)]
    if len(examples) != len(steering):
        raise SteeringError(
            f"There are {len(examples)} sets of examples for {len(steering)} steerings. "
            "Give one for each."
        )
    return [check_examples(each) for each in examples]


def _method(steering: Steering) -> Method | None:
    search = steering.report.search if steering.report else None
    settings = search.settings if search else None
    return refitter(
        search.kept if search else steering.method, settings or {"layers": steering.layers}
    )


def _judged(
    setting: Setting,
    groups: list[Group],
    steerings: list[Steering],
    operators: Operators,
    method: Method | None,
    applied: float,
) -> Report:
    # The controls and the text classifier for each half are made from the other half.
    halves = [groups[::2], groups[1::2]] if len(groups) > 1 else [groups]
    trials = [
        Trial(operators, method, half, members(other))
        for half, other in zip(halves, reversed(halves), strict=True)
    ]
    seen = max(seen_share(groups, each.origin.prompts) for each in steerings)
    basis: Basis = "seen" if seen > SEEN_SHARE else "held-out"
    report = draw_verdict(gather_findings(setting, trials, basis, applied))
    return with_budget_notes(report, steerings)


def with_budget_notes(report: Report, steerings: Sequence[Steering]) -> Report:
    sources = {each.report.damage.source for each in steerings if each.report}
    notes = [
        f"It was fitted to a budget on {source}, and this damage is on {report.damage.source}. "
        "To compare the two, give the regression prompts that the fit had, if any."
        for source in sorted(sources - {report.damage.source})
    ]
    return report.model_copy(update={"notes": report.notes + notes})
