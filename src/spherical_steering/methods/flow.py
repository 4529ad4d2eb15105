"""`flow`: a few gated gradient steps on the prototypes' log-density, in place of one rotation."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from spherical_steering.geometry.classes import MOST_STEPS, ClassFlow
from spherical_steering.methods.prototypes import Prototypes


class Flow(Prototypes):
    """The gradient leaves out what the prototypes share, so they are not centred."""

    name = "flow"
    without = (*Prototypes.without, "centring")
    centrings = ("none",)

    steps: Annotated[int, Field(ge=1, le=MOST_STEPS)] = 3

    def _operator(self, targets: Tensor, probes: Tensor) -> ClassFlow:
        single = super()._operator(targets, probes)
        return ClassFlow(**single.parts, steps=self.steps, alpha=single.alpha)
