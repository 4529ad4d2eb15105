"""Scales operators to do a given amount of damage."""

import math
from collections.abc import Callable
from dataclasses import replace

from spherical_steering.geometry.operator import Operators

DEFAULT_BUDGET = 0.045
TOLERANCE = 0.1


def scaled(operators: Operators, factor: float) -> Operators:
    return {
        site: replace(each, alpha=min(float(each.alpha) * factor, each.largest_alpha))
        for site, each in operators.items()
    }


def at_damage(
    operators: Operators,
    divergence: Callable[[Operators], float],
    wanted: float,
    tries: int = 4,
    grow: bool = True,
) -> Operators:
    """The operators with alpha scaled until their KL is near `wanted`, or alpha is at its largest.

    KL grows as a power of alpha that starts at two, so a secant in logarithms needs few tries.
    Without `grow`, operators that are under `wanted` stay as they are.
    """
    power, previous = 2.0, None
    for _ in range(tries):
        largest = max(operators.values(), key=lambda operator: float(operator.alpha))
        size = math.log(largest.alpha)
        miss = math.log(max(wanted, 1e-9) / max(divergence(operators), 1e-9))
        if previous is None and miss >= 0 and not grow:
            break
        if previous is not None and size != previous[0]:
            power = min(max((previous[1] - miss) / (size - previous[0]), 1.0), 4.0)
        previous = size, miss
        operators = scaled(operators, math.exp(min(max(miss / power, -3), 2)))
        if abs(miss) < TOLERANCE or (miss > 0 and largest.alpha == largest.largest_alpha):
            break
    return operators
