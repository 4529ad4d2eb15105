"""The operators of several steerings at one site."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from spherical_steering.geometry.operator import Operator, widen
from spherical_steering.geometry.rotation import Rotation, stacked
from spherical_steering.geometry.sphere import TINY, travel, unit
from spherical_steering.geometry.turning import Turning


class Member(NamedTuple):
    channels: slice
    """Its part of the strengths."""
    operator: Operator


@dataclass(frozen=True, eq=False)
class Composed(Operator):
    """Every member sees the same input, so their order does not matter.

    Turns are summed on the tangent space, which keeps the norm. Other moves are then added.
    """

    members: tuple[Member, ...]
    weights: Tensor | None = None
    """A fixed strength for each channel, for where a caller gives one for them all."""
    _stacks: tuple[tuple[Tensor, Rotation], ...] = field(init=False, repr=False)
    _singles: tuple[Member, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        """Small operations cost their overhead, so like rotations share theirs."""
        alike: dict[bool, list] = defaultdict(list)
        singles: list[Member] = []
        for member in self.members:
            shares = type(member.operator) is Rotation and len(self.members) > 1
            (alike[member.operator.gate is None] if shares else singles).append(member)
        stacks = []
        for members in alike.values():
            stack = stacked([operator for _, operator in members])
            channels = [[each.channels.start] for each in members]
            stacks.append((torch.tensor(channels, device=stack.target.device), stack))
        object.__setattr__(self, "_stacks", tuple(stacks))
        object.__setattr__(self, "_singles", tuple(singles))

    def __call__(self, hidden: Tensor, strength: Tensor) -> Tensor:
        if self.weights is not None:
            strength = strength * self.weights * self.alpha
        if len(self.members) == 1:
            return self.members[0].operator(hidden, strength[..., self.members[0].channels])
        wide = widen(hidden)
        norm = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
        point = wide / norm.clamp_min(TINY)
        tangent = shift = torch.zeros_like(wide)
        for rows, stack in self._stacks:
            turn = stack.plan(wide[..., None, :], point[..., None, :], strength[..., rows])
            tangent = tangent + turn.tangent.sum(-2)
        for channels, operator in self._singles:
            if isinstance(operator, Turning):
                tangent = tangent + operator.plan(wide, point, strength[..., channels]).tangent
            else:
                shift = shift + (operator(wide, strength[..., channels]) - wide)
        angle = torch.linalg.vector_norm(tangent, dim=-1, keepdim=True).clamp_max(math.pi)
        return (travel(wide, norm, unit(tangent), angle) + shift).to(hidden.dtype)

    @property
    def width(self) -> int:
        return self.members[0].operator.width

    def to(self, device: torch.device) -> "Composed":
        moved = tuple(Member(channels, each.to(device)) for channels, each in self.members)
        return replace(Operator.to(self, device), members=moved)
