"""The edit of HPR: a turn toward a token's mirror image, by an angle that a network predicts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear

from spherical_steering.geometry.sphere import dot, unit
from spherical_steering.geometry.turning import Turn, Turning


def predicted_angle(hidden: Tensor, layers: Sequence[Tensor]) -> Tensor:
    """π·sigmoid(MLP(h)). Each layer is a matrix whose last column is its bias."""
    for index, layer in enumerate(layers):
        hidden = linear(gelu(hidden) if index else hidden, layer[:, :-1], layer[:, -1])
    return math.pi * hidden.sigmoid()


@dataclass(frozen=True, eq=False)
class PseudoRotation(Turning):
    """Turns tokens on the negative side of a unit `probe`, and leaves the others alone.

    The mirror image lies along the probe, so heading for the probe is the same turn, and that
    stays defined on the mirror itself.
    """

    name = "pseudo-rotation"
    largest_alpha = 1.0
    unit_parts = ("probe",)

    probe: Tensor
    first: Tensor
    second: Tensor
    third: Tensor
    fourth: Tensor

    def plan(self, hidden: Tensor, point: Tensor, strength: Tensor) -> Turn:
        cosine = dot(point, self.probe)
        step = self.amount(hidden, strength) * (cosine <= 0)
        whole = predicted_angle(hidden, [self.first, self.second, self.third, self.fourth])
        heading = unit(torch.addcmul(self.probe, cosine, point, value=-1))
        return Turn(cosine, step, step * whole, heading)
