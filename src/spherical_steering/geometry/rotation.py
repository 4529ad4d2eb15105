"""The gated rotation of Spherical Steering."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from spherical_steering.geometry.operator import Gate
from spherical_steering.geometry.sphere import bearing, dot, perpendicular
from spherical_steering.geometry.turning import Aimed, Turn


@dataclass(frozen=True, eq=False)
class Rotation(Aimed):
    """Turns hidden states toward a unit `target`.

    The step is `alpha` times the gate's opening, or `alpha` itself where there is no gate.
    """

    name = "rotation"
    reversible = True
    largest_alpha = 1.0

    _detour: Tensor = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_detour", perpendicular(self.target.detach()))

    def plan(self, hidden: Tensor, point: Tensor, strength: Tensor) -> Turn:
        sign = strength.sign()
        cosine = dot(point, self.target)
        heading, distance = bearing(point, sign * self.target, sign * cosine, self._detour)
        if self.gate is None:
            step = (torch.ones_like(cosine) * self.alpha).clamp_max(1)
        else:
            if self.gate.direction is not None:
                cosine = dot(point, self.gate.direction)
            step = (self.gate.opening(cosine, sign) * self.alpha).clamp_max(1)
        step = (step * strength.abs()).clamp_max(1)
        return Turn(cosine, step, step * distance, heading)


def stacked(rotations: Sequence[Rotation]) -> Rotation:
    """One that plans them all at once, for hidden states [..., 1, d] and strengths [..., n, 1].

    Either all of them have a gate, or none has.
    """
    targets = torch.stack([each.target for each in rotations])

    def column(owners: Sequence[Any], name: str) -> Tensor:
        return targets.new_tensor([[float(getattr(each, name))] for each in owners])

    gate, gates = None, [each.gate for each in rotations if each.gate is not None]
    if gates:
        pairs = zip(gates, targets, strict=True)
        directions = [
            target if each.direction is None else each.direction for each, target in pairs
        ]
        kappa, beta, centre = (column(gates, name) for name in ("kappa", "beta", "centre"))
        gate = Gate(kappa, beta, centre, torch.stack(directions))
    return Rotation(targets, alpha=column(rotations, "alpha"), gate=gate)
