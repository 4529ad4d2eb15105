"""Operators that point somewhere else, for controls."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from spherical_steering.geometry.composed import Composed, Member
from spherical_steering.geometry.operator import Operator, Operators
from spherical_steering.geometry.rotation import Rotation
from spherical_steering.geometry.sphere import unit
from spherical_steering.geometry.turning import Aimed

SMALL_STEP = 0.05


def random_like(operators: Operators, seed: int, sign: int = 1) -> Operators:
    """The same sites and gates, turning toward random directions or, by `sign`, their opposites."""
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape: int) -> Tensor:
        return sign * unit(torch.randn(shape, generator=generator))

    return {site: _redirected(operator, draw) for site, operator in sorted(operators.items())}


def _redirected(operator: Operator, draw: Callable[..., Tensor]) -> Operator:
    if isinstance(operator, Composed):
        members = tuple(Member(part, _redirected(each, draw)) for part, each in operator.members)
        return replace(operator, members=members)
    if isinstance(operator, Aimed):
        return operator.toward(draw(*operator.target.shape))
    # Unlike an addition, a rotation needs no unit of length.
    return Rotation(draw(operator.width), alpha=SMALL_STEP, gate=operator.gate)
