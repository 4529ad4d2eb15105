"""A rotation whose target lies in a subspace, and depends on the token."""

from dataclasses import dataclass, field

from torch import Tensor
from torch.nn.functional import linear

from spherical_steering.geometry.sphere import bearing, dot, length, perpendicular
from spherical_steering.geometry.turning import Aimed, Turn


@dataclass(frozen=True, eq=False)
class SubspaceRotation(Aimed):
    """Each row of `target` is an axis with a logistic gate of its own.

    The axes, weighted by their `sizes` and their gates, sum to a vector whose direction is the
    token's target and whose length is its step. With one axis this is a `Rotation` at β = -1.
    """

    name = "subspace-rotation"
    reversible = True

    sizes: Tensor
    probes: Tensor
    biases: Tensor
    _detour: Tensor = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_detour", perpendicular(self.target[0].detach()))

    def plan(self, hidden: Tensor, point: Tensor, strength: Tensor) -> Turn:
        sign = strength.sign()
        openings = (linear(point, self.probes, self.biases) * sign).sigmoid()
        pull = (openings * self.sizes * sign) @ self.target
        size = length(pull)
        cosine = dot(point, pull) / size
        heading, distance = bearing(point, pull / size, cosine, self._detour)
        step = (size * self.alpha * strength.abs()).clamp_max(1)
        return Turn(cosine, step, step * distance, heading)
