"""Operators that a method puts forward, and the race that picks one of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from spherical_steering.geometry.operator import Operators
from spherical_steering.learning.budget import at_damage
from spherical_steering.learning.objective import errors, ranking_error
from spherical_steering.learning.rehearsal import Rehearsal
from spherical_steering.progress import progress


@dataclass(frozen=True)
class Candidate:
    operators: Operators
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings of its method that would give it without a search."""
    scaling: Literal["spend", "cap", "done"] = "spend"
    """Whether alpha is to meet the budget, only to stay under it, or already does."""
    details: dict[str, Any] = field(default_factory=dict)
    """Further fields of the report's `search`."""


def race(
    candidates: Sequence[Candidate], pool: Rehearsal, neutral: Rehearsal, budget: float, tries: int
) -> Candidate:
    """Successive halving: each is scaled to the budget, and the better half sees more examples."""
    rounds = math.ceil(math.log2(len(candidates)))
    with progress("Choosing", len(candidates) + rounds) as advance:
        racing = []
        for each in candidates:
            grow = each.scaling == "spend"
            operators = at_damage(each.operators, neutral.divergence, budget, tries, grow)
            racing.append((0.0, replace(each, operators=operators)))
            advance(1)
        done = 0
        for left in reversed(range(rounds)):
            parts = range(done, math.ceil(len(pool) / 2**left))
            if parts:
                racing = [
                    (total + errors(pool, each.operators, ranking_error, parts).sum().item(), each)
                    for total, each in racing
                ]
            racing = sorted(racing, key=lambda entry: entry[0])[: math.ceil(len(racing) / 2)]
            done = parts.stop
            advance(1)
    return racing[0][1]
