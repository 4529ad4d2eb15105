"""The one exception and the one warning that users see, and the plainest checks."""

import math
from collections.abc import Collection
from importlib.util import find_spec
from numbers import Integral, Real
from typing import Any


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
