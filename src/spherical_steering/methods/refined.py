"""`refined`: the paper's gated rotation, with its target and its gate improved by gradient."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import torch
from torch import Tensor, nn

from spherical_steering.geometry.operator import Gate, Operators
from spherical_steering.geometry.rotation import Rotation
from spherical_steering.geometry.site import Site, layers_of
from spherical_steering.geometry.sphere import unit
from spherical_steering.learning.activations import Reading
from spherical_steering.learning.budget import DEFAULT_BUDGET, SMALL_STEP, at_damage, random_like
from spherical_steering.learning.candidates import Candidate
from spherical_steering.learning.course import Course, ThroughModel
from spherical_steering.learning.objective import training_loss
from spherical_steering.learning.study import Effort, Shared, Study
from spherical_steering.learning.training import train
from spherical_steering.methods.method import Method
from spherical_steering.methods.spherical import Spherical

# The closed form is only a start and a fallback, so less is spent on it.
EFFORT, NOMINEES = Effort((256, 6000), (32, 1200), (32, 1200)), 3
LAYERS, EPOCHS = 3, 3
# The first two are in units of the model's reach: see _reach.
FIRST_STEP = 0.7
TARGET_RATE = 1.1
GATE_RATE = 0.05


class Refined(Method):
    name = "refined"
    trained = True
    own_gate = True
    without = ("scale", "beta", "kappa", "centre")

    gate: bool = True
    reading: Reading | None = None

    def fit(self, study: Study) -> Candidate:
        """The closed form is kept where training does no better."""
        closed, starts, kappas = study.checkpoint.once("closed form", lambda: self._start(study))
        operators, steps = refine(study, starts, self.gate)
        settings = closed.settings | {"layers": layers_of(starts)}
        refined = Candidate(study.within_budget(operators, grow=False), settings, "done")
        choices = {"spherical": closed, "refined": refined}
        scores = {name: study.error(each.operators) for name, each in choices.items()}
        kept = min(scores, key=lambda name: scores[name])
        details = closed.details | {"kept": kept, "steps": steps, "selection_errors": scores}
        details["vmf_kappa"] = {n: kappas[n] for n in layers_of(choices[kept].operators)}
        return replace(choices[kept], details=details)

    def refit(self, study: Study, operators: Operators) -> Operators:
        starts = {site: unit(study.gap(site)) for site in operators}
        return refine(study, starts, any(each.gate for each in operators.values()))[0]

    def _start(self, study: Study) -> tuple[Candidate, dict[Site, Tensor], dict[int, float]]:
        """The paper's method at its best, where training starts, and each layer's concentration."""
        light = replace(study, effort=EFFORT, reads=frozenset(), shared=Shared())
        closed = Spherical(gate=self.gate).model_copy(update={"reading": self.reading})
        best, profile = closed.fit(light, NOMINEES), light.profile()
        ranked = sorted(study.upper_layers, key=profile.leverage)[::-1]
        sites = map(Site, sorted(study.given_layers or _spread(ranked, study.depth)))
        starts = {site: unit(light.gap(site, best.settings["reading"])) for site in sites}
        return best, starts, {layer: profile.concentration(layer) for layer in ranked}


class Learner(nn.Module):
    """One layer's rotation, in the form that trains well."""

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


def refine(study: Study, prototypes: Mapping[Site, Tensor], gated: bool) -> tuple[Operators, int]:
    """Operators at the prototypes' sites, and how many steps of training they had."""
    course = study.course(prototypes, EPOCHS)
    reach, states = _reach(prototypes, course), _states(list(prototypes), course)
    learners = {
        site: Learner(prototype, FIRST_STEP * reach, states[site], gated)
        for site, prototype in prototypes.items()
    }
    moves = [learner.move for learner in learners.values()]
    gates = [part for learner in learners.values() for part in (learner.weight, learner.bias)]
    groups = [
        {"params": moves, "lr": TARGET_RATE * reach / math.sqrt(study.structure.width)},
        {"params": gates, "lr": GATE_RATE},
    ]

    def build() -> dict[Site, Rotation]:
        return {site: learner.rotation() for site, learner in learners.items()}

    lesson = ThroughModel(course, build, training_loss)
    steps = train(nn.ModuleList(learners.values()), groups, lesson, study.checkpoint)
    with torch.no_grad():
        return {site: _plain_numbers(rotation) for site, rotation in build().items()}, steps


def _spread(ranked: list[int], depth: int) -> list[int]:
    """The best layers that are not neighbours, since neighbours do much the same."""
    chosen: list[int] = []
    for layer in ranked:
        if all(abs(layer - other) >= max(1, depth // 10) for other in chosen):
            chosen.append(layer)
    return chosen[:LAYERS]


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
