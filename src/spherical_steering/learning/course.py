"""Training through the frozen model, at a price for the damage done to neutral text."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from spherical_steering.errors import SteeringError
from spherical_steering.geometry.operator import Operators
from spherical_steering.learning.objective import Terms, errors, overall_error, ranking_error
from spherical_steering.learning.rehearsal import Minibatch, Rehearsal
from spherical_steering.learning.training import Lesson, shuffled_order

NEUTRAL_EVERY = 2
# The budget is a ceiling and not a goal: spending all of it must lower the loss by this much.
LEAST_PRICE, GREATEST_PRICE = 0.09, 9.0
# Training aims under the budget, since damage on unseen text is higher than on the text it saw.
AIM = 0.6

Loss = Callable[[Minibatch, Tensor], Tensor]
"""Of a minibatch and its log-probabilities under the edit."""


@dataclass(frozen=True)
class Course:
    training: Rehearsal
    selection: Rehearsal | None
    """Training stops early and keeps its best state by these examples, where there are some."""
    neutral: Rehearsal
    budget: float
    seed: int
    steps: int


class ThroughModel(Lesson):
    """`build` makes operators from the parameters as they stand."""

    def __init__(self, course: Course, build: Callable[[], Operators], loss: Loss) -> None:
        super().__init__(steps=course.steps, checks=4 if course.selection else 1)
        self.course, self.build, self.loss = course, build, loss
        self.order = shuffled_order(len(course.training), course.steps, course.seed)
        self.neutral_order = shuffled_order(len(course.neutral), course.steps, course.seed)

    def learn(self, step: int, memory: dict[str, float]) -> None:
        minibatch = self.course.training[self.order[step]]
        loss = self.loss(minibatch, self._run(minibatch))
        if not loss.isfinite():
            raise SteeringError("The loss is not finite. Load the model in bfloat16 or float32.")
        loss.backward()
        if step % NEUTRAL_EVERY == 0:
            passage = self.course.neutral[self.neutral_order[step // NEUTRAL_EVERY]]
            memory["price"] = self._restrain(passage, memory.get("price", LEAST_PRICE))

    def errors(self) -> Tensor:
        if self.course.selection is None:
            return super().errors()
        return errors(self.course.selection, self.build(), _both_errors)

    def _restrain(self, passage: Minibatch, price: float) -> float:
        """Charges for the damage. The price rises while that is over the aim."""
        spent = passage.divergence(self._run(passage)).mean() / self.course.budget
        (NEUTRAL_EVERY * price * spent).backward()
        price *= math.exp(0.1 * NEUTRAL_EVERY * min(1, spent.item() / AIM - 1))
        return min(max(price, LEAST_PRICE), GREATEST_PRICE)

    def _run(self, minibatch: Minibatch) -> Tensor:
        runner = self.course.training.bench.runner
        return minibatch.run(runner, runner.structure.placed(self.build()))


def _both_errors(own: Terms) -> Tensor:
    return torch.stack([ranking_error(own), overall_error(own)], dim=1)
