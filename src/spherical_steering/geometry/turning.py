"""Operators that move hidden states along their sphere, and so keep the norm."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from spherical_steering.geometry.operator import Effect, Operator, widen
from spherical_steering.geometry.sphere import TINY, travel, unit


class Turn(NamedTuple):
    """An `Effect`, and the unit tangent that its angle is travelled along."""

    cosine: Tensor
    step: Tensor
    angle: Tensor
    heading: Tensor

    @property
    def tangent(self) -> Tensor:
        """The move as a tangent vector. Moves at one point add up in this form."""
        return self.angle * self.heading


@dataclass(frozen=True, eq=False)
class Turning(Operator):
    def plan(self, hidden: Tensor, point: Tensor, strength: Tensor) -> Turn:
        """`point` is `hidden` at unit length."""
        raise NotImplementedError

    def __call__(self, hidden: Tensor, strength: Tensor) -> Tensor:
        wide = widen(hidden)
        norm = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
        turn = self.plan(wide, wide / norm.clamp_min(TINY), strength)
        return travel(wide, norm, turn.heading, turn.angle).to(hidden.dtype)

    def turn(self, hidden: Tensor, strength: Tensor) -> Turn:
        """What calling the operator would do."""
        wide = widen(hidden)
        return self.plan(wide, unit(wide), strength)

    def effect(self, hidden: Tensor, strength: Tensor) -> Effect:
        return Effect(*self.turn(hidden, strength)[:3])


@dataclass(frozen=True, eq=False)
class Aimed(Turning):
    """It turns toward a unit `target`, or toward several, one to a row."""

    unit_parts = ("target",)

    target: Tensor

    def toward(self, target: Tensor) -> Self:
        """Other targets behind the same gate, which goes on opening for the same tokens."""
        gate = self.gate
        if gate is not None and gate.direction is None:
            gate = replace(gate, direction=self.target)
        return replace(self, target=target, gate=gate)
