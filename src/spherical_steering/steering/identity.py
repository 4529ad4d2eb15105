"""Records which model and template a steering belongs to, and checks them when it is used."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from spherical_steering.data.rendering import Renderer
from spherical_steering.errors import SteeringError
from spherical_steering.models.loading import revision_of
from spherical_steering.models.structure import Structure
from spherical_steering.models.weights import adapters, sample_any, sample_weights
from spherical_steering.steering.header import ModelIdentity, TemplateIdentity

SAMPLED_TOKENS = 256


def identify_model(
    structure: Structure, blocks: str | None, weights: dict[str, list[float]] | None = None
) -> ModelIdentity:
    """`weights` are for a model that has none loaded."""
    name = structure.model.config.name_or_path
    return ModelIdentity(
        # A relative folder would name nothing once the file is used from elsewhere.
        name=str(Path(name).resolve()) if name and Path(name).is_dir() else name,
        revision=revision_of(structure.model),
        architecture=structure.config.model_type,
        layers=len(structure.blocks),
        width=structure.width,
        vocabulary=structure.vocabulary,
        blocks=blocks,
        adapters=adapters(structure),
        weights=sample_weights(structure) if weights is None else weights,
    )


def identify_any(model: Any, width: int) -> ModelIdentity:
    """For a model that is steered as a bare torch module."""
    if not isinstance(model := getattr(model, "_orig_mod", model), nn.Module):
        raise SteeringError(f"Expected a torch model, got {type(model).__name__}.")
    return ModelIdentity(
        name=getattr(model, "name_or_path", ""),
        revision=None,
        architecture=type(model).__name__,
        layers=1,
        width=width,
        vocabulary=0,
        blocks=None,
        adapters=[],
        weights=sample_any(model),
    )


def check_same_model(first: ModelIdentity, other: ModelIdentity) -> None:
    if first.has_tokens != other.has_tokens:
        raise SteeringError(
            "One of these steerings is for a language model's decoder and another for a module "
            "outside one, so they cannot be applied together."
        )
    if not first.has_tokens:  # Its width is that of one module.
        other = other.model_copy(update={"width": first.width})
    try:
        check_model(first, other)
    except SteeringError as error:
        raise SteeringError(
            f"These steerings were fitted on different models, {_name(first)} and {_name(other)}, "
            "so they cannot be applied together. Fit them on one."
        ) from error


def check_shape(fitted: ModelIdentity, given: ModelIdentity) -> None:
    def shape(model: ModelIdentity) -> str:
        return f"{model.architecture}, {model.layers} layers of width {model.width}"

    if shape(fitted) != shape(given):
        raise SteeringError(
            f"This steering was fitted on {_name(fitted)} ({shape(fitted)}) and cannot be used "
            f"on {_name(given)} ({shape(given)}). Fit one for this model."
        )


def check_model(fitted: ModelIdentity, given: ModelIdentity) -> None:
    check_shape(fitted, given)
    both = fitted.weights.keys() & given.weights.keys()
    # bfloat16 rounds by up to 2**-8 of a value, and float16 has steps of 6e-8 near zero.
    same = all(
        len(fitted.weights[name]) == len(given.weights[name])
        and np.allclose(fitted.weights[name], given.weights[name], rtol=1.25 * 2**-8, atol=1e-7)
        for name in both
    )
    if not (
        (both or not (fitted.weights or given.weights))
        and same
        and fitted.adapters == given.adapters
    ):
        raise SteeringError(
            f"This steering was fitted on {_name(fitted)}, and {_name(given)} has the same shape "
            "but other weights. To try it there, use steering.transfer(model) or "
            "--allow-other-weights, and evaluate it again."
        )


def identify_template(renderer: Renderer) -> TemplateIdentity:
    tokenizer, is_raw = renderer.tokenizer, renderer.template == "raw"
    ids = range(0, tokenizer.vocab_size, max(1, tokenizer.vocab_size // SAMPLED_TOKENS))
    added = renderer.texts([""], special=is_raw)[0].tolist()
    return TemplateIdentity(
        name=renderer.template,
        tokens=_digest([added, tokenizer.convert_ids_to_tokens(list(ids))]),
        chat=None if is_raw else _digest(renderer.chat_template),
    )


def check_template(fitted: TemplateIdentity, given: TemplateIdentity) -> None:
    if fitted != given:
        what = (
            "splits text differently"
            if fitted.chat == given.chat
            else "has a different chat template"
        )
        raise SteeringError(
            f"This tokenizer {what} from the one that the steering was fitted with. Use that "
            f"one, or accept the difference by giving the template {fitted.name!r} explicitly."
        )


def _name(model: ModelIdentity) -> str:
    return model.name or "an unnamed model"


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
