"""Log-probabilities of answers, under no steering, one, or several at once."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spherical_steering import processes
from spherical_steering.data.examples import Example, check_examples
from spherical_steering.data.rendering import Encoded, answer_tokens
from spherical_steering.errors import SteeringError
from spherical_steering.geometry.operator import Operators
from spherical_steering.geometry.site import last_untouched
from spherical_steering.learning.gating import warn_of_shut_gate
from spherical_steering.models.likelihood import target_log_probs
from spherical_steering.models.paths import first_answers, scoring_paths
from spherical_steering.models.positions import Where
from spherical_steering.models.runner import Pass, Runner
from spherical_steering.progress import progress
from spherical_steering.steering.applying import (
    checked_renderer,
    checked_structure,
)
from spherical_steering.steering.composition import Steerings, Strength, Target, composed

Rival = tuple[Operators, float]
"""Operators, and the strength to try them at."""

# A smooth gate is never exactly shut. Below this step a token counts as unsteered.
SMALLEST_STEP = 1e-3


@dataclass(frozen=True)
class Scores:
    """The summed log-probability of each of an example's answers, in the order given."""

    positives: list[float]
    negatives: list[float]


def score(
    model: Any,
    tokenizer: Any,
    examples: Iterable[Example],
    steering: Steerings | None = None,
    strength: Strength = 1.0,
    *,
    target: Target = None,
    template: str | None = None,
    positions: str | None = None,
) -> list[Scores]:
    """Scores every answer. `strength` and `target` are as for `steer`, an example to a row."""
    structure = checked_structure(model, steering)
    renderer = checked_renderer(structure, tokenizer, steering, template)
    encoded = renderer.examples(check_examples(examples))
    asked = composed(steering, strength, positions, target)
    schedule = asked.schedule.for_rows(len(encoded))
    runner = Runner(structure)
    if steering is None or schedule.is_plain:
        sums = score_answers(runner, encoded)
    else:
        operators = asked.operators
        sums = score_answers(runner, encoded, operators, schedule.positions, schedule.strengths)
    return [
        Scores(own[: example.positives].tolist(), own[example.positives :].tolist())
        for example, own in zip(encoded, sums.split([len(e.answers) for e in encoded]), strict=True)
    ]


def score_answers(
    runner: Runner,
    examples: Sequence[Encoded],
    operators: Operators | None = None,
    positions: Where = "response",
    strengths: Sequence[Any] | None = None,
) -> Tensor:
    """One score for each answer, counting through the examples."""
    sums = torch.zeros(first_answers(examples)[-1], dtype=torch.float64)
    batches = runner.pack(scoring_paths(examples, runner.order(examples), positions, strengths))
    with torch.no_grad(), progress("Scoring", answer_tokens(examples)) as advance:
        edits, opened = runner.structure.placed(operators or {}), not operators
        for done in runner.run(batches, edits, record=edits.keys()):
            _add_scores(sums, done)
            opened = opened or _turned(done, edits) > 0
            advance(len(done.batch.reads))
    processes.add_up([sums])
    if not any(processes.gathered(opened)):
        warn_of_shut_gate("these answers")
    return sums


@dataclass(frozen=True)
class SideBySide:
    plain: Tensor
    steered: list[Tensor]
    steered_tokens: list[int]
    """How many answer tokens each set of operators moved, at any site."""


def score_side_by_side(
    runner: Runner, examples: Sequence[Encoded], rivals: Sequence[Rival], positions: Where
) -> SideBySide:
    """The plain model and each rival, with all that they have in common computed once."""
    sums = torch.zeros(1 + len(rivals), first_answers(examples)[-1], dtype=torch.float64)
    rivals = [(runner.structure.placed(operators), strength) for operators, strength in rivals]
    steered_tokens = torch.zeros(len(rivals), dtype=torch.long)
    batches = runner.pack(scoring_paths(examples, runner.order(examples), positions))
    with torch.no_grad(), progress("Scoring", answer_tokens(examples)) as advance:
        for plain, fork in runner.fork(batches, {last_untouched(rival) for rival, _ in rivals}):
            _add_scores(sums[0], plain)
            for index, (rival, strength) in enumerate(rivals):
                done = runner.rerun(fork.at_strength(strength), rival, rival.keys())
                _add_scores(sums[1 + index], done)
                steered_tokens[index] += _turned(done, rival)
            advance(len(plain.batch.reads))
    processes.add_up([sums, steered_tokens])
    return SideBySide(sums[0], list(sums[1:]), steered_tokens.tolist())


def _add_scores(sums: Tensor, done: Pass) -> None:
    log_probs = target_log_probs(done)
    if log_probs.isnan().any():
        raise SteeringError("The model's output is not finite. Load it in bfloat16 or float32.")
    sums.index_add_(0, done.batch.answers, log_probs.double())


def _turned(done: Pass, operators: Operators) -> int:
    steps = [
        operators[site].effect(hidden, done.batch.strengths.to(hidden.device)).step.flatten().cpu()
        for site, hidden in done.hidden.items()
    ]
    moved, meant = (
        torch.stack(steps).amax(0) > SMALLEST_STEP,
        done.batch.strengths.any(-1).flatten(),
    )
    if meant.any() and not meant[done.batch.reads].any():  # Image tokens are never read.
        return math.ceil(moved[meant].float().mean() * len(done.batch.reads))
    return int(moved[done.batch.reads].sum())
