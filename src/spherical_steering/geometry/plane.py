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
    _read: Tensor = field(init=False, repr=False)
    _write: Tensor = field(init=False, repr=False)
    _phases: Tensor = field(init=False, repr=False)
    _at_rest: Tensor = field(init=False, repr=False)

    def __post_init__(self) -> None:
        """It runs twice in every block, so all that can be is folded into two small matrices.

        With u along the target and v across it, a turn of t moves h by
        (cos t - 1)(u·U + v·V) + sin t·(v·U - u·V): four products, which are taken at once.
        """
        cos, sin = math.cos(math.radians(self.degrees)), math.sin(math.radians(self.degrees))
        u, v = self.basis.new_tensor([[cos, sin], [-sin, cos]]) @ self.basis
        at_rest = self.basis.new_tensor([1, 1, 0, 0])
        for name, value in {
            "_read": torch.stack([u, v, self.basis[0], u, v, v, -u]),
            "_write": torch.stack([u, v, u, v]),
            "_phases": at_rest * (math.pi / 2),
            "_at_rest": at_rest,
        }.items():
            object.__setattr__(self, name, value)

    def edit(self, hidden: Tensor, amount: Tensor) -> Tensor:
        u, v, leaning, factors = linear(hidden, self._read).split_with_sizes((1, 1, 1, 4), dim=-1)
        away = torch.atan2(v, u) * (leaning > 0) if self.adaptive else torch.atan2(v, u)
        waves = torch.addcmul(self._phases, away, amount.clamp_max(1)).sin() - self._at_rest
        return hidden + (factors * waves) @ self._write
