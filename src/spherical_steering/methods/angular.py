"""`angular`: Angular Steering (Vu and Nguyen) turns every norm's output within one plane."""

import math
from functools import partial
from itertools import product

import torch
from torch import Tensor

from spherical_steering.errors import SteeringError
from spherical_steering.geometry.plane import PlaneTurn
from spherical_steering.geometry.site import Site
from spherical_steering.geometry.sphere import dot, perpendicular, unit
from spherical_steering.learning.candidates import Candidate
from spherical_steering.learning.profile import promises
from spherical_steering.learning.study import Study
from spherical_steering.methods.method import Method

Choice = tuple[float, bool]
"""An angle, and whether the turn is adaptive."""

ANGLES = range(0, 360, 10)
NOMINEES, APART, FIRST_STEP = 8, 30, 0.2


class Angular(Method):
    """`angle` is the absolute target in degrees, and `scale` the share of the way to it.

    The plane's first axis points to the negatives, since the adaptive mask suits suppression.
    """

    name = "angular"
    own_positions = "all"
    needs = ("attention_norm", "middle", "mlp_norm")
    reads = ("middle",)

    angle: float | None = None
    adaptive: bool | None = None

    def fit(self, study: Study) -> Candidate:
        read = [Site(layer, kind) for layer in study.layers for kind in ("middle", "block")]
        sides = [(each.negatives, each.positives) for each in map(study.states, read)]
        basis = plane(torch.stack([_pole(unwanted) - _pole(wanted) for unwanted, wanted in sides]))
        sites = [Site(layer, "mlp_norm") for layer in study.layers]
        sites += [Site(layer, "attention_norm") for layer in study.layers if layer]

        forms = (True, False) if self.adaptive is None else [self.adaptive]
        choices = list(product(ANGLES if self.angle is None else [self.angle], forms))
        if len(choices) > NOMINEES and not study.quick:
            ranked = promises(*study.profiled(-1), sites, partial(_slopes, basis, choices))
            choices = [choices[index] for index in _apart(ranked, choices)]
        return study.best(
            Candidate(
                dict.fromkeys(sites, PlaneTurn(basis, float(angle), adaptive, alpha=FIRST_STEP)),
                {"angle": angle, "adaptive": adaptive},
            )
            for angle, adaptive in choices
        )


def _slopes(basis: Tensor, choices: list[Choice], states: Tensor, gradient: Tensor) -> Tensor:
    """[tokens, choices]: how a loss moves as each token sets out for each angle."""
    (a, b), (pull_a, pull_b) = ((each @ basis.T).split(1, -1) for each in (states, gradient))
    degrees, adaptive = torch.tensor(choices, dtype=torch.float32).T
    way = (degrees.deg2rad() - torch.atan2(b, a) + math.pi).remainder(math.tau) - math.pi
    return (a * pull_b - b * pull_a) * way * ((a > 0) | (adaptive == 0))


def _apart(promise: Tensor, choices: list[Choice]) -> list[int]:
    """The best few, passing over near neighbours, which do much the same."""
    chosen: list[int] = []
    for index in promise.argsort(descending=True).tolist():
        angle, form = choices[index]
        rivals = (choices[other][0] for other in chosen if choices[other][1] == form)
        if all(abs(math.remainder(angle - other, 360)) >= APART for other in rivals):
            chosen.append(index)
    return chosen[:NOMINEES]


def plane(candidates: Tensor) -> Tensor:
    """The most typical of the directions, and their first principal component, made orthonormal."""
    if candidates.norm(dim=-1).max() < 1e-9:
        raise SteeringError("The positives and the negatives have identical means at every layer.")
    directions = unit(candidates)
    first = directions[(directions @ directions.T).mean(-1).argmax()]
    component = torch.linalg.svd(candidates - candidates.mean(0), full_matrices=False).Vh[0]
    second = component - dot(component, first) * first
    second = unit(second) if second.norm() > 1e-3 else perpendicular(first)
    # A component's sign is arbitrary and would mirror every angle.
    return torch.stack([first, second * second[second.abs().argmax()].sign()])


def _pole(states: Tensor) -> Tensor:
    return unit(unit(states).mean(0))
