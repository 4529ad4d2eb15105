"""What every edit of hidden states has in common."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from spherical_steering.geometry.site import Site
from spherical_steering.geometry.sphere import dot, length, unit

OPERATORS: dict[str, type["Operator"]] = {}
"""Every subclass of `Operator` that has a name, which is how files refer to it."""


@dataclass(frozen=True, eq=False)
class Gate:
    """The von Mises-Fisher gate. It opens as a token looks more like the unwanted class."""

    kappa: float | Tensor
    beta: float | Tensor
    centre: float | Tensor = 0.0
    direction: Tensor | None = None
    """What the cosine is taken to. The paper's gate has none and uses its rotation's target."""

    def opening(self, cosine: Tensor, sign: Tensor) -> Tensor:
        """From 0, shut, to 1. A negative sign swaps the two classes."""
        doubt = torch.tanh((cosine - self.centre) * (sign * -self.kappa))
        return ((doubt - self.beta) / (1 - self.beta)).relu()


def calibrated(cosines: Tensor) -> tuple[float, float]:
    """The kappa and the centre that put a gate's input in standard deviations."""
    return 1 / max(cosines.std(correction=0).item(), 1e-3), cosines.mean().item()


class Effect(NamedTuple):
    """What an operator does to each token. Each field keeps the hidden axis."""

    cosine: Tensor
    """What the gate reads, or zero where there is nothing to read."""
    step: Tensor
    """The share of the way to a rotation's target; for other edits, the move over the norm."""
    angle: Tensor
    """Between the hidden state before and after, in radians."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Operator:
    """A pure function of each token, with no data-dependent branch, that is the identity at zero.

    A subclass is a frozen dataclass of float32 tensors and plain numbers, with an `edit`.
    """

    name: ClassVar[str]
    reversible: ClassVar[bool] = False
    """Whether a negative strength steers toward the negatives."""
    largest_alpha: ClassVar[float] = math.inf
    unit_parts: ClassVar[tuple[str, ...]] = ()
    """The tensors whose rows have length one, which is checked when a file is read."""

    alpha: float | Tensor = 1.0
    """The size of the edit. The search sets it to meet the budget."""
    gate: Gate | None = None

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            OPERATORS[cls.name] = cls

    def edit(self, hidden: Tensor, amount: Tensor) -> Tensor:
        """`hidden` is [..., d] in float32, and `amount` broadcasts to [..., 1]."""
        raise NotImplementedError

    def __call__(self, hidden: Tensor, strength: Tensor) -> Tensor:
        wide = widen(hidden)
        return self.edit(wide, self.amount(wide, strength)).to(hidden.dtype)

    def amount(self, hidden: Tensor, strength: Tensor) -> Tensor:
        """The strength, times alpha, times the gate's opening."""
        if self.gate is None:
            return strength * self.alpha
        return strength * self.alpha * self.gate.opening(self._cosine(hidden), strength.sign())

    def effect(self, hidden: Tensor, strength: Tensor) -> Effect:
        before = widen(hidden)
        after = self(before, strength)
        step = (after - before).norm(dim=-1, keepdim=True) / length(before)
        chord = (unit(after) - unit(before)).norm(dim=-1, keepdim=True)
        return Effect(self._cosine(before), step, 2 * (chord / 2).clamp_max(1).asin())

    @property
    def parts(self) -> dict[str, Any]:
        """The subclass's own fields."""
        names = [field.name for field in fields(self) if field.init]
        return {name: getattr(self, name) for name in names if name not in ("alpha", "gate")}

    @property
    def width(self) -> int:
        """Of the hidden states that it edits: the last axis of its first tensor."""
        return next(part for part in self.parts.values() if isinstance(part, Tensor)).shape[-1]

    def to(self, device: torch.device) -> Self:
        gate = self.gate
        if gate is not None and gate.direction is not None:
            gate = replace(gate, direction=gate.direction.to(device))
        moved = {n: part.to(device) for n, part in self.parts.items() if isinstance(part, Tensor)}
        return replace(self, gate=gate, **moved)

    def _cosine(self, hidden: Tensor) -> Tensor:
        if self.gate is None or self.gate.direction is None:
            return torch.zeros_like(hidden[..., :1])
        return dot(hidden, self.gate.direction) / length(hidden)


Operators = Mapping[Site, Operator]


def widen(hidden: Tensor) -> Tensor:
    """Half precision overflows squares and blurs angles."""
    return hidden if hidden.dtype == torch.float64 else hidden.float()
