"""Edits that are linear or affine in the hidden state."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear

from spherical_steering.geometry.operator import Operator


@dataclass(frozen=True, eq=False)
class Addition(Operator):
    """h + amount·vector"""

    name = "addition"
    reversible = True

    vector: Tensor

    def edit(self, hidden: Tensor, amount: Tensor) -> Tensor:
        return torch.addcmul(hidden, amount, self.vector)


@dataclass(frozen=True, eq=False)
class Scaling(Operator):
    """h + amount·gains ⊙ h"""

    name = "scaling"

    gains: Tensor

    def edit(self, hidden: Tensor, amount: Tensor) -> Tensor:
        return torch.addcmul(hidden, amount * self.gains, hidden)


@dataclass(frozen=True, eq=False)
class Projection(Operator):
    """Removes a share of the component along a unit `direction`: all of it at most."""

    name = "projection"
    largest_alpha = 1.0
    unit_parts = ("direction",)

    direction: Tensor

    def edit(self, hidden: Tensor, amount: Tensor) -> Tensor:
        along = linear(hidden, self.direction[None]) * amount.clamp_max(1)
        return torch.addcmul(hidden, along, self.direction, value=-1)


@dataclass(frozen=True, eq=False)
class LowRank(Operator):
    """h + amount·Rᵀ(Wh + b − Rh), with `basis` for R, `weight` for W and `bias` for b."""

    name = "low-rank"
    unit_parts = ("basis",)

    basis: Tensor
    weight: Tensor
    bias: Tensor

    def edit(self, hidden: Tensor, amount: Tensor) -> Tensor:
        return hidden + (linear(hidden, self.weight - self.basis, self.bias) * amount) @ self.basis
