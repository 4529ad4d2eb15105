"""Puts a steering on a model, once it is known to belong there."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor

from spherical_steering.data.rendering import Renderer
from spherical_steering.errors import SteeringError, SteeringWarning
from spherical_steering.models.attachment import Attachment
from spherical_steering.models.positions import checked_positions
from spherical_steering.models.schedule import Schedule, checked_lengths, checked_strengths
from spherical_steering.models.sites import width_at
from spherical_steering.models.structure import Structure, find_structure
from spherical_steering.models.trace import Trace
from spherical_steering.steering.identity import (
    check_model,
    check_template,
    identify_model,
    identify_template,
)
from spherical_steering.steering.steering import Steering

Strength = float | Sequence[float] | Tensor


@contextmanager
def steer(
    model: Any,
    steering: Steering,
    strength: Strength = 1.0,
    *,
    positions: str | None = None,
    prompt_lengths: int | Sequence[int] | Tensor | None = None,
    trace: bool = False,
    blocks: str | None = None,
) -> Iterator[Trace | None]:
    """Steers every call to the model inside the block, and leaves it as it was found.

    `strength` is one number or one for each row; zero is the plain model. `positions` overrides
    the steering's own. A forward pass outside `generate` needs `prompt_lengths`, the count of
    each row's prompt tokens without padding, unless the positions are "all". With `trace`, the
    block yields a `Trace`. `blocks` names the model's list of blocks where it cannot be found.
    """
    check_steering(steering)
    structure = checked_structure(model, steering, blocks)
    schedule = replace(
        checked_schedule(steering, strength, positions),
        prompt_lengths=checked_lengths(prompt_lengths),
    )
    record = Trace() if trace else None
    with Attachment(structure, steering.operators, steering.digest, schedule, record).attached():
        yield record


def checked_structure(
    model: Any, steering: Steering | None, blocks: str | None = None
) -> Structure:
    """The model's structure, if the steering was fitted on this model."""
    if steering is None:
        return find_structure(model, blocks)
    check_steering(steering)
    blocks = blocks or steering.origin.model.blocks
    structure = find_structure(model, blocks)
    check_model(steering.origin.model, identify_model(structure, blocks))
    for site, operator in steering.operators.items():
        if operator.width != width_at(structure, site):
            raise SteeringError(f"The steering's edit of {site} is not as wide as the model there.")
    return structure


def checked_schedule(
    steering: Steering | None, strength: Strength, positions: str | None
) -> Schedule:
    strengths = checked_strengths(strength)
    where = checked_positions(positions or (steering.positions if steering else "response"))
    if steering is None:
        return Schedule(strengths, where)
    if min(strengths) < 0 and not all(each.reversible for each in steering.operators.values()):
        raise SteeringError(
            f"A negative strength means nothing to the method {steering.method!r}. "
            "To steer the other way, fit again with the sides swapped."
        )
    if steering.origin.own_positions and where != steering.positions:
        message = f"The method {steering.method!r} keeps its own positions ({steering.positions})."
        warnings.warn(message, SteeringWarning, stacklevel=3)
        where = steering.positions
    return Schedule(strengths, where)


def checked_renderer(
    structure: Structure, tokenizer: Any, steering: Steering | None, template: str | None
) -> Renderer:
    """The steering's own template, checked, unless `template` overrides it."""
    remembered = steering if template is None else None
    name = template if remembered is None else remembered.template
    renderer = Renderer(tokenizer, name, structure.context, structure.vocabulary)
    if remembered is not None:
        check_template(remembered.origin.template, identify_template(renderer))
    return renderer


def check_steering(steering: object) -> Steering:
    if not isinstance(steering, Steering):
        raise SteeringError(f"Expected a Steering, got {steering!r:.80}. Read a file with load.")
    return steering
