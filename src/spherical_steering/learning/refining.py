"""Improves gated rotations by gradient through the frozen model."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import torch
from torch import Tensor, nn

from spherical_steering.geometry.operator import Gate, Operator, Operators
from spherical_steering.geometry.rotation import Rotation
from spherical_steering.geometry.site import Site
from spherical_steering.geometry.sphere import unit
from spherical_steering.learning.budget import DEFAULT_BUDGET, at_damage
from spherical_steering.learning.checkpoint import Checkpoint
from spherical_steering.learning.course import Course, ThroughModel
from spherical_steering.learning.directions import SMALL_STEP, random_like
from spherical_steering.learning.objective import training_loss
from spherical_steering.learning.training import train

# The first two are in units of the model's reach: see _reach.
FIRST_STEP = 0.7
TARGET_RATE = 1.1
GATE_RATE = 0.05
# Axes after the first have no known sign, so they start small.
LATER_AXIS_SHARE = 0.2


class Learner(nn.Module):
    """One rotation, in the form that trains well."""

    def __init__(self, prototype: Tensor, alpha: float, states: Tensor, gated: bool) -> None:
        super().__init__()
        self.gated = gated
        # The target times alpha, so that its length and its direction are learnt as one.
        self.move = nn.Parameter(prototype * alpha)
        # The gate is a logistic regression on standardised coordinates, since a few raw ones
        # are far larger than the rest. It starts half open, leaning as the paper's does.
        points = unit(states)
        self.mean = points.mean(0)
        self.scale = (points.std(0) * math.sqrt(len(prototype))).clamp_min(0.01)
        self.weight = nn.Parameter(1e-2 * prototype * self.scale)
        self.bias = nn.Parameter(torch.zeros(()))

    def rotation(self) -> Rotation:
        """At beta = -1 the paper's gate is sigmoid(-2 kappa (cosine - centre))."""
        if not self.gated:
            return Rotation(unit(self.move), alpha=self.move.norm() / 2)
        weight = self.weight / self.scale
        direction, kappa = unit(weight), weight.norm() / 2
        centre = direction @ self.mean + self.bias / (2 * kappa)
        gate = Gate(kappa, -1.0, centre, direction)
        return Rotation(unit(self.move), alpha=self.move.norm(), gate=gate)


def refine(
    axes: Mapping[Site, Tensor],
    course: Course,
    checkpoint: Checkpoint,
    combine: Callable[[Sequence[Rotation]], Operator],
    gated: bool = True,
) -> tuple[Operators, int]:
    """Operators, and the steps that they had. A site has a rotation for each row of its `axes`."""
    reach = _reach({site: rows[0] for site, rows in axes.items()}, course)
    states, learners = _states(list(axes), course), {}
    for site, rows in axes.items():
        shares = [1.0] + [LATER_AXIS_SHARE] * (len(rows) - 1)
        learners[site] = [
            Learner(row, FIRST_STEP * reach * share, states[site], gated)
            for row, share in zip(rows, shares, strict=True)
        ]
    every = list(chain(*learners.values()))
    # Axes add up, so each moves more slowly where there are several.
    rate = TARGET_RATE * reach / math.sqrt(len(every[0].move)) * math.sqrt(len(axes) / len(every))
    groups = [
        {"params": [each.move for each in every], "lr": rate},
        {"params": [part for each in every for part in (each.weight, each.bias)], "lr": GATE_RATE},
    ]

    def build(finish: Callable[[Rotation], Rotation] = lambda rotation: rotation) -> Operators:
        return {
            site: combine([finish(each.rotation()) for each in own])
            for site, own in learners.items()
        }

    steps = train(
        nn.ModuleList(every), groups, ThroughModel(course, build, training_loss), checkpoint
    )
    with torch.no_grad():
        return build(_plain_numbers), steps


def _reach(prototypes: Mapping[Site, Tensor], course: Course) -> float:
    """The step in a random direction that costs the default budget. Models differ tenfold."""
    ungated = {site: Rotation(target, alpha=SMALL_STEP) for site, target in prototypes.items()}
    divergence = partial(course.neutral.divergence, count=2)
    reached = at_damage(random_like(ungated, 0), divergence, DEFAULT_BUDGET, tries=2)
    return min(float(reached[min(reached)].alpha), 0.2)


@torch.no_grad()
def _states(sites: list[Site], course: Course) -> dict[Site, Tensor]:
    """A sample of what the gate will see, on the examples and on neutral text."""
    runner = course.training.bench.runner
    sample = chain(islice(course.training, 4), islice(course.neutral, 4))
    watched = [minibatch.watch(runner, sites)[1] for minibatch in sample]
    return {site: torch.cat([each.states(site) for each in watched]) for site in sites}


def _plain_numbers(rotation: Rotation) -> Rotation:
    gate = rotation.gate
    if gate is not None:
        gate = replace(gate, kappa=float(gate.kappa), centre=float(gate.centre))
    return replace(rotation, alpha=float(rotation.alpha), gate=gate)
