"""The metadata of a steering file. Reading it needs no torch, which keeps `steer inspect` quick."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field, ValidationError
from safetensors import SafetensorError, safe_open

from spherical_steering.errors import SteeringError
from spherical_steering.geometry.site import Kind
from spherical_steering.models.positions import Positions
from spherical_steering.steering.record import Record
from spherical_steering.steering.report import Report

FORMAT_VERSION = 1
SIDES = ("positive", "negative")
"""The classes that examples with two sides make. The first is the default target."""
METADATA_KEY = "spherical_steering"


class ModelIdentity(Record):
    name: str
    revision: str | None
    architecture: str
    layers: int = Field(gt=0)
    width: int = Field(gt=0)
    vocabulary: int
    blocks: str | None
    """The list of blocks, where the user had to name it."""
    adapters: list[str]
    weights: dict[str, list[float]]
    """A few values of some weights. Unlike a checksum, they survive a change of dtype."""

    @property
    def has_tokens(self) -> bool:
        """False for a model that is known only as a torch module."""
        return self.vocabulary > 0


class TemplateIdentity(Record):
    name: Literal["chat", "raw"]
    tokens: str
    """A digest of a sample of the vocabulary, and of the special tokens put round a prompt."""
    chat: str | None
    """A digest of the chat template's source."""


class Place(Record):
    """A `Site`."""

    kind: Kind = "block"
    layer: int = Field(ge=0)
    module: str = ""


class GateSettings(Record):
    kappa: float = Field(gt=0)
    beta: float = Field(lt=1)
    centre: float
    own_direction: bool


class Edit(Record):
    """Edit number `i` has a tensor `i.NAME` for each of its own, and `i.gate` for its gate's."""

    operator: str = "rotation"
    site: Place
    alpha: float = Field(gt=0)
    gate: GateSettings | None
    settings: dict[str, bool | int | float] = Field(default_factory=dict)


class Origin(Record):
    """What a steering was fitted on and for."""

    method: str
    positions: Positions
    own_positions: bool = False
    """They belong to the method, and no call overrides them."""
    template: TemplateIdentity | None
    classes: list[str] = Field(default_factory=list)
    """What a call may name as its target, in the order of the operators' channels."""
    images: bool = False
    model: ModelIdentity
    examples: int
    prompts: str
    """Digests of the prompts that shaped it, so that `evaluate` knows them again."""


class Header(Record):
    format_version: Literal[1] = 1
    library_version: str
    origin: Origin
    edits: list[Edit] = Field(min_length=1)
    report: Report | None


def read_file(path: Path) -> tuple[Header, dict[str, np.ndarray]]:
    """The header and tensors of a file, all checked."""
    with _opened(path) as file:
        header = _parse(path, (file.metadata() or {}).get(METADATA_KEY))
        names, edits = file.keys(), {str(index) for index in range(len(header.edits))}
        for name in names:
            if file.get_slice(name).get_dtype() != "F32" or name.partition(".")[0] not in edits:
                raise damaged(path, f"the tensor {name} is not float32, or belongs to no edit")
        tensors = {name: file.get_tensor(name) for name in names}
    for name, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise damaged(path, f"the tensor {name} has values that are not finite")
    sites = [edit.site for edit in header.edits]
    layers = [site.layer for site in sites]
    if len(set(sites)) < len(sites) or max(layers) >= header.origin.model.layers:
        raise damaged(path, f"its layers {layers} repeat or lie outside its model")
    if any(bool(site.module) != (site.kind in ("module", "channels")) for site in sites):
        raise damaged(path, "a site and its module do not agree")
    return header, tensors


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(os.fspath(path), framework="numpy") as file:
            yield file
    except SafetensorError as error:
        raise damaged(path, f"it is truncated, or not a safetensors file ({error})") from error
    except OSError as error:
        raise SteeringError(f"Cannot read {path}: {error}. Check the path.") from error


def _parse(path: Path, text: str | None) -> Header:
    if text is None:
        raise SteeringError(f"{path} is not a steering file. Give one that `steer fit` wrote.")
    try:
        return Header.model_validate_json(text)
    except ValidationError as error:
        problems = error.errors()
    for problem in problems:
        if problem["loc"] == ("format_version",):
            raise SteeringError(
                f"{path} has format version {json.dumps(problem['input'])}, and this release "
                f"reads version {FORMAT_VERSION}. Upgrade spherical-steering."
            )
    field = ".".join(map(str, problems[0]["loc"])) or "metadata"
    if problems[0]["type"] in ("extra_forbidden", "literal_error"):
        raise SteeringError(
            f"{path} has a setting that this release does not know ({field}). "
            "Upgrade spherical-steering."
        )
    raise damaged(path, f"{field}: {problems[0]['msg']}")


def damaged(path: Path, how: str) -> SteeringError:
    return SteeringError(f"{path} is damaged: {how}. Copy it again, or fit it again.")
