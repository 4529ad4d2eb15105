"""Directions that come from outside: arrays, repeng's objects and files."""

import os
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spherical_steering.errors import SteeringError
from spherical_steering.files import as_path
from spherical_steering.formats.gguf import read_control_vector
from spherical_steering.models.structure import Structure


def read_vectors(source: Any) -> dict[int | None, Tensor]:
    """By layer, or under None for a vector that names none."""
    if isinstance(source, str | os.PathLike):
        path = as_path(source)
        source = _read_array(path) if path.suffix == ".npy" else read_control_vector(path)
    source = getattr(source, "directions", source)
    if not isinstance(source, Mapping):
        return {None: checked_array(source, "The vector", 1)}
    if not source or not all(isinstance(layer, Integral) for layer in source):
        raise SteeringError("Vectors must be keyed by layer, and there must be at least one.")
    vectors = {int(n): checked_array(each, f"Layer {n}'s vector", 1) for n, each in source.items()}
    # A control vector marks a layer that it leaves alone with zeros.
    used = {layer: vector for layer, vector in sorted(vectors.items()) if vector.any()}
    return dict(used.items() or vectors.items())


def _read_array(path: Path) -> Any:
    try:
        return np.load(path)
    except (OSError, EOFError, ValueError) as error:
        raise SteeringError(f"Cannot read the vector in {path}: {error}") from error


def checked_array(value: Any, name: str, axes: int) -> Tensor:
    try:
        array = torch.as_tensor(value).detach().float().cpu().clone()
    except (TypeError, ValueError, RuntimeError) as error:
        raise SteeringError(f"{name} is {value!r:.60}. Give an array of numbers.") from error
    if array.ndim != axes or not array.numel() or not array.isfinite().all():
        shape = "[width]" if axes == 1 else "[examples, width]"
        raise SteeringError(
            f"{name} has the shape {list(array.shape)}. Give {shape} finite numbers."
        )
    return array


def check_vectors(vectors: Mapping[int | None, Any], structure: Structure | None) -> None:
    """With a structure, they must fit its blocks' outputs."""
    for layer, vector in vectors.items():
        if not any(vector):
            raise SteeringError("The vector is zero, so it has no direction. Give another.")
        if structure is None:
            continue
        depth, width = len(structure.blocks), structure.width
        if len(vector) != width or not 0 <= (layer or 0) < depth:
            raise SteeringError(
                f"The vector has width {len(vector)}{f' at layer {layer}' * (layer is not None)}, "
                f"and the model has {depth} layers of width {width}. Use one made for this model."
            )
