"""The one loop that trains an edit's few parameters, stops early and goes on from a checkpoint."""

import copy
import math
import random
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spherical_steering import processes
from spherical_steering.learning.checkpoint import Checkpoint
from spherical_steering.progress import progress

PATIENCE = 2
NEGLIGIBLE_ERROR = 0.01


@dataclass(kw_only=True)
class Lesson:
    """What is learnt from, and for how long."""

    steps: int
    warm_up_steps: int = 8
    checks: int = 4

    def learn(self, step: int, memory: dict[str, float]) -> None:
        """Adds one step's gradients to the parameters. `memory` outlasts an interruption."""
        raise NotImplementedError

    def errors(self) -> Tensor:
        """[examples, measures] on examples that are not learnt from. One row decides nothing."""
        return torch.zeros(1, 1)


@torch.enable_grad()
def train(
    parameters: torch.nn.Module,
    groups: list[dict[str, Any]],
    lesson: Lesson,
    checkpoint: Checkpoint,
) -> int:
    """Leaves the parameters at their best, and returns the step at which that was.

    `groups` are the optimiser's.
    """
    steps = lesson.steps
    optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99))
    rates = [group["lr"] for group in optimiser.param_groups]
    state: dict[str, Any] = {"step": 0, "memory": {}, "best": None}
    if (saved := checkpoint.get("training")) is not None:
        state = copy.deepcopy(saved)
        parameters.load_state_dict(state["parameters"])
        optimiser.load_state_dict(state["optimiser"])
    interval = math.ceil(steps / lesson.checks)
    with progress("Training", steps) as advance:
        advance(state["step"])
        while (step := state["step"]) < steps and not _stalled(state, interval):
            share = min((step + 1) / lesson.warm_up_steps, 1, 2 * (1 - step / steps))
            for group, rate in zip(optimiser.param_groups, rates, strict=True):
                group["lr"] = rate * share
            lesson.learn(step, state["memory"])
            processes.average_gradients(parameters.parameters())
            optimiser.step()
            optimiser.zero_grad()
            state["step"] += 1
            if state["step"] % interval == 0 or state["step"] == steps:
                state |= {
                    "parameters": parameters.state_dict(),
                    "optimiser": optimiser.state_dict(),
                }
                with torch.no_grad():
                    _keep_if_best(state, lesson.errors())
                checkpoint.put("training", copy.deepcopy(state))
            advance(1)
    parameters.load_state_dict(state["best"]["parameters"])
    return state["best"]["step"]


def shuffled_order(count: int, steps: int, seed: int) -> list[int]:
    """Whole epochs over `count` items, for at least `steps` steps."""
    shuffler = random.Random(seed)
    epochs = (shuffler.sample(range(count), count) for _ in range(math.ceil(steps / count)))
    return [index for epoch in epochs for index in epoch]


def _keep_if_best(state: dict[str, Any], now: Tensor) -> None:
    """A later state has had longer to settle, so it must be clearly worse to be passed over.

    That means by every measure: the positives' likelihood often dips while the ranking improves.
    """
    best, lowest = state["best"], now
    if best is not None and len(now) > 1:
        worse = now - best["errors"]
        if (worse.mean(0) > (worse.std(0) / math.sqrt(len(now))).clamp_min(NEGLIGIBLE_ERROR)).all():
            return
        lowest = torch.where(worse.mean(0) < 0, now, best["errors"])
    parameters = copy.deepcopy(state["parameters"])
    state["best"] = {"step": state["step"], "parameters": parameters, "errors": lowest}


def _stalled(state: dict[str, Any], interval: int) -> bool:
    return (
        state["best"] is not None and state["step"] - state["best"]["step"] >= PATIENCE * interval
    )
