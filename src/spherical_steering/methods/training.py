"""Gradient descent on an edit's few parameters, through the frozen model and under a budget."""

import copy
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from spherical_steering.errors import SteeringError
from spherical_steering.geometry.rotation import Operators
from spherical_steering.methods.checkpoint import Checkpoint
from spherical_steering.methods.objective import (
    Terms,
    errors,
    overall_error,
    ranking_error,
    training_loss,
)
from spherical_steering.methods.rehearsal import Rehearsal
from spherical_steering.progress import progress

EPOCHS, FEWEST_STEPS, MOST_STEPS = 3, 48, 300
# Answers of a token or two teach little in a pass, and cost little, so they get more passes.
SHORT_ANSWER_TOKENS, SHORT_ANSWER_EPOCHS = 4, 10
WARM_UP_STEPS = 8
CHECKS, PATIENCE = 4, 2
NEGLIGIBLE_ERROR = 0.01
NEUTRAL_EVERY = 2
# The budget is a ceiling and not a goal: spending all of it must lower the loss by this much.
LEAST_PRICE, GREATEST_PRICE = 0.09, 9.0
# Training aims under the budget, since damage on unseen text is higher than on the text it saw.
AIM = 0.6


@dataclass(frozen=True)
class Course:
    training: Rehearsal
    selection: Rehearsal | None
    """Training stops early and keeps its best state by these examples, where there are some."""
    neutral: Rehearsal
    budget: float
    seed: int
    most_steps: int = MOST_STEPS


def train(
    parameters: torch.nn.Module,
    groups: list[dict[str, Any]],
    build: Callable[[], Operators],
    course: Course,
    checkpoint: Checkpoint,
) -> int:
    """Leaves the parameters at their best, and returns the step at which that was.

    `groups` are the optimiser's, and `build` makes operators from the parameters as they stand.
    """
    short = course.training.mean_answer_tokens <= SHORT_ANSWER_TOKENS
    epochs = SHORT_ANSWER_EPOCHS if short else EPOCHS
    steps = min(max(epochs * len(course.training), FEWEST_STEPS), course.most_steps)
    order = _order(len(course.training), steps, course.seed)
    neutral_order = _order(len(course.neutral), steps, course.seed)
    optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99))
    rates = [group["lr"] for group in optimiser.param_groups]
    state: dict[str, Any] = {"step": 0, "price": LEAST_PRICE, "best": None}
    if (saved := checkpoint.get("training")) is not None:
        state = copy.deepcopy(saved)
        parameters.load_state_dict(state["parameters"])
        optimiser.load_state_dict(state["optimiser"])
    interval = math.ceil(steps / CHECKS)
    with progress("Refining", steps) as advance:
        advance(state["step"])
        while (step := state["step"]) < steps and not _stalled(state, interval):
            for group, rate in zip(optimiser.param_groups, rates, strict=True):
                group["lr"] = rate * min((step + 1) / WARM_UP_STEPS, 1, 2 * (1 - step / steps))
            _learn(course, order[step], build)
            if step % NEUTRAL_EVERY == 0:
                index = neutral_order[step // NEUTRAL_EVERY]
                state["price"] = _restrain(course, index, build, state["price"])
            optimiser.step()
            optimiser.zero_grad()
            state["step"] += 1
            if state["step"] % interval == 0 or state["step"] == steps:
                state |= {
                    "parameters": parameters.state_dict(),
                    "optimiser": optimiser.state_dict(),
                }
                _keep_if_best(state, course, build)
                checkpoint.put("training", copy.deepcopy(state))
            advance(1)
    parameters.load_state_dict(state["best"]["parameters"])
    return state["best"]["step"]


def _learn(course: Course, index: int, build: Callable[[], Operators]) -> None:
    runner, minibatch = course.training.bench.runner, course.training[index]
    loss = training_loss(minibatch, minibatch.run(runner, runner.structure.placed(build())))
    if not loss.isfinite():
        raise SteeringError("The loss is not finite. Load the model in bfloat16 or float32.")
    loss.backward()


def _restrain(course: Course, index: int, build: Callable[[], Operators], price: float) -> float:
    """Charges for damage on one neutral minibatch. The price rises while that is over the aim."""
    runner, minibatch = course.neutral.bench.runner, course.neutral[index]
    steered = minibatch.run(runner, runner.structure.placed(build()))
    spent = minibatch.divergence(steered).mean() / course.budget
    (NEUTRAL_EVERY * price * spent).backward()
    price *= math.exp(0.1 * NEUTRAL_EVERY * min(1, spent.item() / AIM - 1))
    return min(max(price, LEAST_PRICE), GREATEST_PRICE)


def _keep_if_best(state: dict[str, Any], course: Course, build: Callable[[], Operators]) -> None:
    """A later state has had longer to settle, so it must be clearly worse to be passed over.

    That means by both measures: the positives' likelihood often dips while the ranking improves.
    """
    best, now = state["best"], torch.zeros(1, 2)
    if course.selection is not None:
        with torch.no_grad():
            now = errors(course.selection, build(), _both_errors)
    lowest = now
    if best is not None and len(now) > 1:
        worse = now - best["errors"]
        if (worse.mean(0) > (worse.std(0) / math.sqrt(len(now))).clamp_min(NEGLIGIBLE_ERROR)).all():
            return
        lowest = torch.where(worse.mean(0) < 0, now, best["errors"])
    parameters = copy.deepcopy(state["parameters"])
    state["best"] = {"step": state["step"], "parameters": parameters, "errors": lowest}


def _both_errors(own: Terms) -> torch.Tensor:
    return torch.stack([ranking_error(own), overall_error(own)], dim=1)


def _stalled(state: dict[str, Any], interval: int) -> bool:
    return (
        state["best"] is not None and state["step"] - state["best"]["step"] >= PATIENCE * interval
    )


def _order(count: int, steps: int, seed: int) -> list[int]:
    shuffler = random.Random(seed)
    epochs = (shuffler.sample(range(count), count) for _ in range(math.ceil(steps / count)))
    return [index for epoch in epochs for index in epoch]
