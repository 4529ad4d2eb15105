"""Rotations toward one of several classes. The strengths have a channel for each class."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from spherical_steering.geometry.sphere import TINY, bearing, dot, perpendicular, unit
from spherical_steering.geometry.turning import Aimed, Turn

MOST_STEPS = 16


@dataclass(frozen=True, eq=False)
class ClassRotation(Aimed):
    """Turns toward a row of `target`, as far as a softmax over the classes doubts that class.

    With two classes the doubt is the paper's δ, but the prototypes need not be opposite.
    """

    name = "class-rotation"

    probes: Tensor
    """[classes, d]: each class's prototype times κ."""
    sizes: Tensor
    """A factor on alpha for each class, so that all do about the same damage."""
    beta: float
    gated: bool
    _detour: Tensor = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_detour", perpendicular(self.target[0]))

    def plan(self, hidden: Tensor, point: Tensor, strength: Tensor) -> Turn:
        chosen, size = self._chosen(strength)
        target = chosen @ self.target
        cosine, step = dot(point, target), self._step(self._chances(point), chosen, size)
        heading, distance = bearing(point, target, cosine, self._detour)
        return Turn(cosine, step, step * distance, heading)

    def _chosen(self, strength: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's class as a row of zeros and a one, and its step when the gate is open."""
        strength = torch.atleast_1d(strength)
        strength = pad(strength, (0, len(self.target) - strength.shape[-1]))
        chosen = strength / strength.sum(-1, keepdim=True).clamp_min(TINY)
        return chosen, dot(strength, self.sizes) * self.alpha

    def _chances(self, point: Tensor) -> Tensor:
        return linear(point, self.probes).softmax(-1)

    def _step(self, chances: Tensor, chosen: Tensor, size: Tensor) -> Tensor:
        """The paper's opening at δ = 1 - 2p, in the fewest operations."""
        if not self.gated:
            return size.expand_as(chances[..., :1]).clamp_max(1)
        shut = dot(chances, chosen)
        return torch.addcmul(size, size, shut, value=-2 / (1 - self.beta)).clamp(0, 1)


@dataclass(frozen=True, eq=False)
class ClassFlow(ClassRotation):
    """Climbs the chosen class's log-probability along the sphere, asking the gate at each step.

    The gradient is the class's prototype less the prototypes' mean under the softmax. A whole
    step of one is a quarter turn.
    """

    name = "class-flow"

    steps: int

    def __post_init__(self) -> None:
        if not 1 <= self.steps <= MOST_STEPS:
            raise ValueError("A flow's steps are out of range.")
        super().__post_init__()

    def plan(self, hidden: Tensor, point: Tensor, strength: Tensor) -> Turn:
        chosen, size = self._chosen(strength)
        at, total = point, torch.zeros_like(point[..., :1])
        for _ in range(self.steps):
            chances = self._chances(at)
            step, pull = self._step(chances, chosen, size), (chosen - chances) @ self.target
            turn = step * (math.pi / 2 / self.steps)
            way = unit(torch.addcmul(pull, dot(pull, at), at, value=-1))
            at, total = torch.addcmul(at * turn.cos(), way, turn.sin()), total + step
        heading, angle = bearing(point, at, dot(point, at), self._detour)
        return Turn(
            dot(point, chosen @ self.target), total / self.steps, angle * (total > 0), heading
        )
