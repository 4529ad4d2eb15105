"""What a call asks for: one steering or several, each with its strengths, positions and class."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spherical_steering.errors import SteeringError, SteeringWarning, listed, listing
from spherical_steering.geometry.composed import Composed, Member
from spherical_steering.geometry.operator import Operators
from spherical_steering.geometry.site import Site
from spherical_steering.models.positions import Positions, checked_positions
from spherical_steering.models.schedule import Schedule, checked_strengths, per_row
from spherical_steering.steering.identity import check_same_model
from spherical_steering.steering.steering import Steering

Steerings = Steering | Sequence[Steering]
Strength = float | Sequence[Any] | Tensor
Target = str | Sequence[Any] | None


@dataclass(frozen=True)
class Composition:
    """The strengths have a channel for each steering, or for each class of one that has some."""

    steerings: list[Steering]
    members: dict[Site, tuple[Member, ...]]
    schedule: Schedule
    channels: list[slice]

    @property
    def operators(self) -> Operators:
        if len(self.steerings) == 1:
            return self.steerings[0].operators
        return {site: Composed(members) for site, members in self.members.items()}

    @property
    def digest(self) -> str:
        return " ".join(each.digest for each in self.steerings)

    @property
    def targets(self) -> list[str | None]:
        """Each steering's class in the first row, where it has classes."""
        row = np.array(self.schedule.strengths[0])
        return [
            each.classes[row[part].argmax()] if each.classes else None
            for each, part in zip(self.steerings, self.channels, strict=True)
        ]

    def addressed(self, instruction: Any) -> Any:
        """With the first steering's class in place of {target}."""
        is_text = isinstance(instruction, str)
        return instruction.replace("{target}", self.targets[0] or "") if is_text else instruction

    def fixed(self, only: int | None = None) -> Operators:
        """Operators that hold their strengths themselves: those of every steering, or of one."""
        if len(self.schedule.strengths) > 1:
            raise SteeringError(
                "A verdict is for one setting. Give one strength for each steering."
            )
        weights, part = torch.tensor(self.schedule.strengths[0]), self.channels[only or 0]
        if only is not None:
            weights = torch.zeros_like(weights).slice_scatter(
                weights[part], 0, part.start, part.stop
            )
        return {site: Composed(members, weights) for site, members in self.members.items()}


def composed(
    steering: Steerings | None, strength: Strength, positions: str | None, target: Target
) -> Composition:
    """With a list of steerings, `strength` and `target` are for all, or have an entry for each."""
    steerings = listed_steerings(steering)
    if not steerings:
        if target is not None:
            raise SteeringError("A target is a class of a steering, and there is none. Give one.")
        where = checked_positions(positions or "response")
        return Composition([], {}, Schedule(checked_strengths(strength), where), [])
    strengths, targets = [strength], [target]
    if not isinstance(steering, Steering):
        strengths = _for_each(strength, steerings, "strengths")
        targets = _for_each(target, steerings, "targets")
        if isinstance(target, str) and any(each.classes for each in steerings):
            targets = [target if each.classes else None for each in steerings]
    tables = [_table(*each) for each in zip(steerings, strengths, targets, strict=True)]
    rows = max(map(len, tables))
    table = np.hstack([per_row(tuple(each), rows, "strengths") for each in tables])
    ends = np.cumsum([each.shape[1] for each in tables]).tolist()
    channels = [slice(*pair) for pair in zip([0, *ends], ends, strict=False)]
    own = [_positions(each, positions) for each in steerings]
    if "newest" in own and len(set(own)) > 1:
        raise SteeringError("The positions 'newest' cannot be mixed with others. Override them.")
    members = defaultdict(list)
    # Sorted, so that not even rounding depends on the order given.
    for each, part in sorted(zip(steerings, channels, strict=True), key=lambda p: p[0].digest):
        for site, operator in each.operators.items():
            members[site].append(Member(part, operator))
    wheres = tuple(w for w, each in zip(own, tables, strict=True) for _ in range(each.shape[1]))
    schedule = Schedule(tuple(map(tuple, table.tolist())), wheres)
    return Composition(
        steerings, {s: tuple(each) for s, each in members.items()}, schedule, channels
    )


def listed_steerings(steering: object) -> list[Steering]:
    steerings = [] if steering is None else listed(steering)
    for each in steerings:
        if not isinstance(each, Steering):
            raise SteeringError(f"Expected a Steering, got {each!r:.80}. Read a file with load.")
        check_same_model(steerings[0].origin.model, each.origin.model)
    return steerings


def _for_each(value: Any, steerings: list[Steering], name: str) -> list:
    values = listed(value)
    if len(values) not in (1, len(steerings)):
        raise SteeringError(
            f"There are {len(values)} {name} for {len(steerings)} steerings. Give one entry for "
            "each steering; an entry may be a list with one for each row."
        )
    return values * (len(steerings) // len(values))


def _table(steering: Steering, strength: Any, target: Any) -> NDArray:
    """[rows, channels]"""
    strengths, classes = checked_strengths(strength), steering.classes
    if min(strengths) < 0 and not steering.is_reversible:
        remedy = "name another target" if classes else "fit again with the sides swapped"
        raise SteeringError(
            f"A negative strength means nothing to the method {steering.method!r}. "
            f"To steer the other way, {remedy}."
        )
    if not classes:
        if target is not None:
            raise SteeringError(f"The method {steering.method!r} has no classes. Drop the target.")
        return np.array(strengths)[:, None]
    names = tuple(listed(target))
    rows = max(len(names), len(strengths))
    strengths, table = per_row(strengths, rows, "strengths"), np.zeros((rows, len(classes)))
    for row, name in enumerate(per_row(names, rows, "targets")):
        if name is not None or strengths[row]:
            table[row, _class_number(steering, name)] = strengths[row]
    return table


def _class_number(steering: Steering, name: Any) -> int:
    if name is None and not steering.needs_target:
        return 0
    folded = [each.casefold() for each in steering.classes]
    if name is None or str(name).casefold() not in folded:
        problem = (
            "This steering needs a target class" if name is None else f"Unknown class {name!r}"
        )
        raise SteeringError(f"{problem}. Choose the target from {listing(steering.classes)}.")
    return folded.index(str(name).casefold())


def _positions(steering: Steering, given: str | None) -> Positions:
    where = steering.positions if given in (None, steering.positions) else checked_positions(given)
    if steering.origin.own_positions and where != steering.positions:
        message = f"The method {steering.method!r} keeps its own positions ({steering.positions})."
        warnings.warn(message, SteeringWarning, stacklevel=2)
        return steering.positions
    return where
