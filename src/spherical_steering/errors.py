"""The one exception and the one warning that users see, and the plainest checks on arguments."""

import math
from collections.abc import Collection, Iterable
from importlib.util import find_spec
from numbers import Integral, Real
from typing import Any

MOST_LISTED = 30


class SteeringError(ValueError):
    """A mistake that the user can mend. The message names the cause and the remedy."""


class SteeringWarning(UserWarning):
    """Something that did not stop the job but changes how to read its result."""


def check_choice(name: str, value: Any, choices: Collection[str]) -> Any:
    if not isinstance(value, str) or value not in choices:
        raise SteeringError(f"Unknown {name} {value!r}. Choose from: {', '.join(choices)}.")
    return value


def check_number(name: str, value: Any, above: float = -math.inf, below: float = math.inf) -> float:
    if not isinstance(value, Real) or not above < float(value) < below:
        limits = [f" above {above:g}"] * (above > -math.inf) + [f" below {below:g}"] * (
            below < math.inf
        )
        raise SteeringError(f"{name} is {value!r}. Give a finite number{' and'.join(limits)}.")
    return float(value)


def check_count(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise SteeringError(f"{name} is {value!r}. Give a whole number of {least} or more.")
    return int(value)


def check_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise SteeringError(
            f"This needs {missing[0]}, which comes with the extra {extra!r}. In your clone of "
            f"spherical-steering, run: pip install '.[{extra}]'"
        )


def listing(values: Iterable[str]) -> str:
    """Quoted values for a message, cut short when there are many."""
    quoted = [f"{value!r:.40}" for value in values]
    rest = f" and {len(quoted) - MOST_LISTED:,} more" if len(quoted) > MOST_LISTED else ""
    return ", ".join(quoted[:MOST_LISTED]) + rest


def listed(values: Any) -> list:
    values = values.tolist() if hasattr(values, "tolist") else values
    return list(values) if isinstance(values, list | tuple) and values else [values]
