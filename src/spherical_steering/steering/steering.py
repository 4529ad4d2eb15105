"""The immutable result of a fit, and its file."""

import hashlib
import os
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from typing import Any

import safetensors.torch
import torch

from spherical_steering.files import as_path, write_atomically
from spherical_steering.geometry.operator import Operators
from spherical_steering.geometry.site import layers_of
from spherical_steering.models.positions import Positions
from spherical_steering.models.structure import find_structure
from spherical_steering.steering.edits import restored, stored
from spherical_steering.steering.header import METADATA_KEY, SIDES, Header, Origin, read_file
from spherical_steering.steering.identity import check_shape, identify_any, identify_model
from spherical_steering.steering.report import Report
from spherical_steering.steering.storage import locate


@dataclass(frozen=True, eq=False, repr=False)
class Steering:
    """An operator for each steered site, what they were fitted on, and how they were judged."""

    operators: Operators
    origin: Origin
    report: Report | None = None

    @property
    def layers(self) -> list[int]:
        return layers_of(self.operators)

    @property
    def method(self) -> str:
        return self.origin.method

    @property
    def positions(self) -> Positions:
        return self.origin.positions

    @property
    def template(self) -> str | None:
        return self.origin.template.name if self.origin.template else None

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.origin.classes)

    @property
    def needs_target(self) -> bool:
        return self.classes not in ((), SIDES)

    @property
    def is_reversible(self) -> bool:
        """Whether a negative strength steers toward the negatives."""
        return all(each.reversible for each in self.operators.values())

    @cached_property
    def digest(self) -> str:
        """Equal for steerings that do the same thing."""
        edits, tensors = stored(self.operators)
        return hashlib.sha256(repr(edits).encode() + safetensors.torch.save(tensors)).hexdigest()

    def transfer(self, model: Any) -> "Steering":
        """The same operators for other weights of the same shape, such as a fine-tune.

        The report is dropped, since it was about the other model. Evaluate the result afresh.
        """
        fitted = self.origin.model
        if fitted.has_tokens:
            identity = identify_model(find_structure(model, fitted.blocks), fitted.blocks)
        else:
            identity = identify_any(model, fitted.width)
        check_shape(fitted, identity)
        return replace(self, origin=self.origin.model_copy(update={"model": identity}), report=None)

    def header(self) -> Header:
        """All that the file holds besides the tensors."""
        return Header(
            library_version=version("spherical-steering"),
            origin=self.origin,
            edits=stored(self.operators)[0],
            report=self.report,
        )

    def save(self, path: str | os.PathLike) -> None:
        """Writes one safetensors file. If that fails, a file already at `path` is untouched."""
        write_atomically(as_path(path), self.to_bytes())

    def push_to_hub(
        self, repository: str, *, private: bool = True, token: str | None = None
    ) -> str:
        """Uploads the file with a card made from its verdict, and returns the repository's URL.

        It is private by default, since a verdict quotes some of the examples' prompts.
        """
        from spherical_steering.integrations.hub import push

        return push(self, repository, private, token)

    def to_bytes(self) -> bytes:
        metadata = {METADATA_KEY: self.header().model_dump_json()}
        return safetensors.torch.save(stored(self.operators)[1], metadata)

    def __repr__(self) -> str:
        verdict = self.report and self.report.verdict
        return (
            f"Steering(method={self.method!r}, model={self.origin.model.name!r}, "
            f"layers={self.layers}, verdict={verdict!r})"
        )


def load(source: str | os.PathLike, *, revision: str | None = None) -> Steering:
    """Reads a steering from a path, a Hub repository or `hf://owner/repository/file`."""
    path = locate(source, revision)
    header, arrays = read_file(path)
    tensors = {name: torch.tensor(array) for name, array in arrays.items()}
    return Steering(restored(path, header, tensors), header.origin, header.report)
