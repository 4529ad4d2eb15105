"""The edit of Angular Steering: a turn within one fixed plane."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import linear

from spherical_steering.geometry.operator import Operator


@dataclass(frozen=True, eq=False)
class PlaneTurn(Operator):
    """Turns the part of h in the plane of an orthonormal [2, d] `basis` toward `degrees`.

    The amount is the share of the way that is turned, so at one the angle is `degrees` exactly.
    An `adaptive` turn leaves tokens alone unless they lean toward the first axis.
    """

    name = "plane-turn"
    largest_alpha = 1.0
    unit_parts = ("basis",)

    basis: Tensor
    degrees: float
    adaptive: bool
    _axes: Tensor = field(init=False, repr=False)
    """The target, a quarter turn on from it, and the first axis."""

    def __post_init__(self) -> None:
        cos, sin = math.cos(math.radians(self.degrees)), math.sin(math.radians(self.degrees))
        frame = self.basis.new_tensor([[cos, sin], [-sin, cos], [1, 0]])
        object.__setattr__(self, "_axes", frame @ self.basis)

    def edit(self, hidden: Tensor, amount: Tensor) -> Tensor:
        along, across, leaning = linear(hidden, self._axes).split(1, dim=-1)
        turn = torch.atan2(across, along) * amount.clamp_max(1)
        if self.adaptive:
            turn = turn * (leaning > 0)
        shrink, sin = turn.cos() - 1, turn.sin()
        hidden = torch.addcmul(hidden, along * shrink + across * sin, self._axes[0])
        return torch.addcmul(hidden, across * shrink - along * sin, self._axes[1])
