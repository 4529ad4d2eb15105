"""Steerings made from the user's own vectors or activations, with no search and no verdict."""

from dataclasses import replace
from typing import Any

import torch

from spherical_steering.data.rendering import Renderer
from spherical_steering.errors import SteeringError, check_count, check_number
from spherical_steering.geometry.linear import Addition
from spherical_steering.geometry.operator import Gate, Operator, calibrated
from spherical_steering.geometry.rotation import Rotation
from spherical_steering.geometry.site import Kind, Site
from spherical_steering.geometry.sphere import unit
from spherical_steering.models.anywhere import decoder_around
from spherical_steering.models.positions import checked_positions
from spherical_steering.models.structure import find_structure
from spherical_steering.steering.header import Origin
from spherical_steering.steering.identity import identify_any, identify_model, identify_template
from spherical_steering.steering.steering import Steering
from spherical_steering.steering.vectors import check_vectors, checked_array, read_vectors


def from_vector(
    model: Any,
    vector: Any,
    *,
    layer: int | None = None,
    module: str | None = None,
    channels_first: bool = False,
    alpha: float | None = None,
    scale: float | None = None,
    positions: str = "all",
    tokenizer: Any = None,
    template: str | None = None,
) -> Steering:
    """Adds `scale` times the vector or, given `alpha`, turns that share of the way to it.

    The place is a language model's `layer`, or the output of any torch model's named `module`.
    `vector` may also be a mapping from layers, a repeng vector, or a .gguf or .npy file.
    """
    vectors = read_vectors(vector)
    if (layer is not None) + (module is not None) != (None in vectors):
        raise SteeringError(
            "Give one vector with either layer or module, or vectors by layer with neither."
        )
    if alpha is not None and scale is not None:
        raise SteeringError("alpha asks for a rotation and scale for an addition. Give one.")
    if channels_first and module is None:
        raise SteeringError("channels_first describes a module's output. Name the module.")
    if layer is not None:
        vectors = {check_count("layer", layer, 0): vectors[None]}
    structure = find_structure(model) if module is None else decoder_around(model, module)
    structure = None if channels_first else structure
    check_vectors(vectors, structure if module is None else None)
    kind: Kind = "block" if module is None else "channels" if channels_first else "module"
    operators: dict[Site, Operator] = {
        Site(at or 0, kind, module or ""): (
            Addition(each, alpha=check_number("scale", 1 if scale is None else scale, above=0))
            if alpha is None
            else Rotation(unit(each), alpha=check_number("alpha", alpha, above=0))
        )
        for at, each in vectors.items()
    }
    where, remembered = checked_positions(positions), None
    if structure is None and where != "all":
        raise SteeringError("Only a language model's decoder has positions. Leave them out.")
    if structure is not None and (tokenizer, template) != (None, None):
        renderer = Renderer(tokenizer, template, structure.context, structure.vocabulary)
        remembered = identify_template(renderer)
    width = next(iter(operators.values())).width
    identity = identify_model(structure, None) if structure else identify_any(model, width)
    origin = Origin(
        method="vector",
        positions=where,
        template=remembered,
        model=identity,
        examples=0,
        prompts="",
    )
    return Steering(operators, origin)


def from_activations(
    model: Any,
    positives: Any,
    negatives: Any,
    *,
    alpha: float = 0.3,
    gate: bool = True,
    **place: Any,
) -> Steering:
    """The paper's rotation from two [examples, width] arrays, behind a gate calibrated on them.

    `place` is as for `from_vector`.
    """
    sides = [checked_array(positives, "positives", 2), checked_array(negatives, "negatives", 2)]
    if sides[0].shape[1] != sides[1].shape[1]:
        raise SteeringError(
            "The positives and the negatives differ in width. Read both at one place."
        )
    gap = sides[0].mean(0) - sides[1].mean(0)
    steering = from_vector(model, gap, alpha=alpha, **place)
    kappa, centre = calibrated(unit(torch.cat(sides)) @ unit(gap))
    own = Gate(kappa, -1.0, centre) if gate else None
    return Steering(
        {site: replace(each, gate=own) for site, each in steering.operators.items()},
        steering.origin.model_copy(update={"examples": sum(map(len, sides))}),
    )
