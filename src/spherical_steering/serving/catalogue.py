"""The steerings that the operator loaded, and what a request may ask of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from spherical_steering.errors import SteeringError, check_number, listed, listing
from spherical_steering.models.positions import channels, span
from spherical_steering.steering.composition import Composition, composed
from spherical_steering.steering.steering import Steering, load
from spherical_steering.steering.storage import SUFFIX

JOINER = "+"
# Far more would overflow one request's hidden states, and with them its batch's attention.
LARGEST_STRENGTH = 100.0

Dose = Sequence[Sequence[Any]]
"""What steers one request: for each channel in use, its number, its strength and its `Span`."""


class UnknownSteering(SteeringError):
    pass


class Wish(NamedTuple):
    """As a request puts it. Each of the last two is for all the names, or has an entry for each."""

    names: str | None = None
    """One, or several with a + between them. None is the plain model."""
    strength: Any = None
    target: Any = None


@dataclass(frozen=True)
class Catalogue:
    steerings: Mapping[str, Steering]
    allowed: Sequence[float] = (0.0, 0.0)
    """Strengths that the operator allows on top of those that were judged sound."""
    composition: Composition = field(init=False)
    """Of all the steerings, in the order that they were loaded."""

    @classmethod
    def read(cls, files: Iterable[str], allowed: Sequence[float] | None = None) -> "Catalogue":
        steerings: dict[str, Steering] = {}
        for file in files:
            name = PurePosixPath(str(file).replace("\\", "/")).name.removesuffix(SUFFIX)
            if name in steerings or not name or JOINER in name:
                raise SteeringError(
                    f"Requests would know {file} as {name!r}, which is taken, empty or has a "
                    f"{JOINER} in it. Rename the file."
                )
            steerings[name] = load(file)
        return cls(steerings, allowed or (0.0, 0.0))

    def __post_init__(self) -> None:
        low, high = (check_number("An end of the range of strengths", end) for end in self.allowed)
        if not -LARGEST_STRENGTH <= low <= high <= LARGEST_STRENGTH:
            raise SteeringError(
                f"Give the range of strengths low end first, within ±{LARGEST_STRENGTH:g}."
            )
        for name, steering in self.steerings.items():
            if not steering.origin.model.has_tokens or steering.origin.images:
                raise SteeringError(f"{name} is not for a text-only model, so it cannot be served.")
            if steering.positions == "newest":
                raise SteeringError(
                    f"{name} steers the positions 'newest', which take two passes for each token "
                    "and no engine runs. Fit it again with the positions 'response'."
                )
        every = composed(list(self.steerings.values()), 0.0, None, None)
        object.__setattr__(self, "composition", every)

    def range_of(self, name: str) -> tuple[float, float]:
        steering = self.steerings[name]
        low, high = steering.report.sound_strengths if steering.report else (0.0, 1.0)
        lowest = self.allowed[0] if steering.is_reversible else 0.0
        return min(low, lowest), max(high, self.allowed[1])

    def names(self, wish: Wish) -> list[str]:
        if wish.names is None:
            if wish.target is not None or any(listed(wish.strength)):
                raise SteeringError("The plain model takes no strength or target. Name a steering.")
            return []
        names = str(wish.names).split(JOINER)
        if unknown := [name for name in names if name not in self.steerings]:
            raise UnknownSteering(
                f"Unknown steering {unknown[0]!r:.80}. Choose from {listing(list(self.steerings))}."
            )
        if len(set(names)) < len(names):
            raise SteeringError("A steering is named twice. Name it once, and raise its strength.")
        return names

    def dose(self, wish: Wish, prompt_tokens: int) -> Dose:
        if not (names := self.names(wish)):
            return []
        strengths = listed(1.0 if wish.strength is None else wish.strength)
        strengths = [check_number("The strength", each) for each in strengths]
        # The stock server's extra arguments cannot hold a null, so "" stands for one.
        target = [t or None for t in wish.target] if isinstance(wish.target, list) else wish.target
        asked = composed([self.steerings[name] for name in names], strengths, None, target)
        (row,), wheres, dose = asked.schedule.strengths, channels(asked.schedule.positions), []
        for name, part in zip(names, asked.channels, strict=True):
            (low, high), strength = self.range_of(name), sum(row[part])
            if not low <= strength <= high:
                raise SteeringError(
                    f"The strength {strength:g} is outside what {name} allows, {low:g} to "
                    f"{high:g}. Ask for a strength in that range."
                )
            dose += [
                (channel, own, *span(wheres[part.start], prompt_tokens))
                for channel, own in zip(self.channels_of(name), row[part], strict=True)
                if own
            ]
        return dose

    def channels_of(self, name: str) -> range:
        part = self.composition.channels[list(self.steerings).index(name)]
        return range(part.start, part.stop)
