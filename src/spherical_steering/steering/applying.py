"""Puts steerings on a model, once they are known to belong there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor

from spherical_steering.data.rendering import Renderer
from spherical_steering.errors import SteeringError
from spherical_steering.models.anywhere import attached_anywhere
from spherical_steering.models.attachment import Attachment
from spherical_steering.models.schedule import checked_lengths
from spherical_steering.models.sites import width_at
from spherical_steering.models.structure import Structure, find_structure
from spherical_steering.models.trace import Trace
from spherical_steering.steering.composition import (
    Steerings,
    Strength,
    Target,
    composed,
    listed_steerings,
)
from spherical_steering.steering.identity import (
    check_model,
    check_template,
    identify_any,
    identify_model,
    identify_template,
)
from spherical_steering.steering.steering import Steering


@contextmanager
def steer(
    model: Any,
    steering: Steerings,
    strength: Strength = 1.0,
    *,
    target: Target = None,
    positions: str | None = None,
    prompt_lengths: int | Sequence[int] | Tensor | None = None,
    trace: bool = False,
    blocks: str | None = None,
) -> Iterator[Trace | None]:
    """Steers every call to the model inside the block, and leaves it as it was found.

    `strength` is one number or one for each row; zero is the plain model. `target` is likewise
    the class to steer toward. With a list of steerings, both have an entry for each steering.
    `positions` overrides the steering's own. A forward pass outside `generate` needs
    `prompt_lengths`, the count of each row's prompt tokens without padding, unless the positions
    are "all". With `trace`, the block yields a `Trace`. `blocks` names the model's list of blocks
    where it cannot be found.
    """
    asked = composed(required(steering), strength, positions, target)
    fitted = asked.steerings[0].origin.model
    if not fitted.has_tokens:
        if trace or asked.schedule.needs_prompts:
            raise SteeringError("Only a language model's decoder has positions and traces.")
        check_model(fitted, identify_any(model, fitted.width))
        with attached_anywhere(model, asked.operators, asked.schedule.strengths):
            yield None
        return
    structure = checked_structure(model, steering, blocks)
    schedule = replace(asked.schedule, prompt_lengths=checked_lengths(prompt_lengths))
    record = Trace() if trace else None
    with Attachment(structure, asked.operators, asked.digest, schedule, record).attached():
        yield record


def checked_structure(
    model: Any, steering: Steerings | None, blocks: str | None = None
) -> Structure:
    """The model's structure, if the steerings were fitted on this model."""
    if not (steerings := listed_steerings(steering)):
        return find_structure(model, blocks)
    fitted = steerings[0].origin.model
    if not fitted.has_tokens:
        raise SteeringError("This steering edits a module outside a decoder. Use it with steer.")
    blocks = blocks or fitted.blocks
    structure = find_structure(model, blocks)
    check_model(fitted, identify_model(structure, blocks))
    for site, operator in (pair for each in steerings for pair in each.operators.items()):
        if not site.module and operator.width != width_at(structure, site):
            raise SteeringError(f"The steering's edit of {site} is not as wide as the model there.")
    return structure


def checked_renderer(
    structure: Structure, tokenizer: Any, steering: Steerings | None, template: str | None
) -> Renderer:
    """The steerings' own template, checked, unless `template` overrides it."""
    origins = [each.origin for each in listed_steerings(steering) if template is None]
    remembered = [origin.template for origin in origins if origin.template]
    if len({each.name for each in remembered}) > 1:
        raise SteeringError("These steerings have different templates. Say which one to use.")
    name = remembered[0].name if remembered else template
    renderer = Renderer(
        tokenizer, name, structure.context, structure.vocabulary, structure.image_token
    )
    for each in remembered:
        check_template(each, identify_template(renderer))
    return renderer


def check_lone(steering: Any) -> None:
    if not isinstance(steering, Steering):
        raise SteeringError(
            f"Expected one Steering, got {type(steering).__name__}. Read a file with load."
        )


def required(steering: Steerings | None) -> Steerings:
    if steering is None:
        raise SteeringError("Expected a Steering, got None. Read a file with load.")
    return steering
