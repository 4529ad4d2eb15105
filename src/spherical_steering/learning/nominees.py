"""Turns single layers, ranked by their promise, into the few candidates that are raced."""

from collections.abc import Sequence
from typing import NamedTuple

from spherical_steering.geometry.operator import Operator
from spherical_steering.geometry.site import Site, layers_of
from spherical_steering.learning.activations import Reading
from spherical_steering.learning.candidates import Candidate

LAYERS_TOGETHER = 3


class Nominee(NamedTuple):
    promise: float
    reading: Reading
    site: Site
    operator: Operator


def nominate(
    singles: Sequence[Nominee], given: Sequence[int] | None, alone: int
) -> list[Candidate]:
    """The user's layers under each reading, or the best few alone and the very best together."""

    def under(reading: Reading) -> list[Nominee]:
        return [each for each in singles if each.reading == reading]

    readings = list(dict.fromkeys(each.reading for each in singles))
    groups = [under(reading) for reading in readings]
    if given is None:
        groups = [*([each] for each in singles[:alone]), groups[0][:LAYERS_TOGETHER]]
    return [
        Candidate(
            {each.site: each.operator for each in group},
            {"layers": layers_of(each.site for each in group), "reading": group[0].reading},
        )
        for group in groups
    ]
