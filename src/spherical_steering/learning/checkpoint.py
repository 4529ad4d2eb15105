"""Keeps the finished parts of a fit on disk, so that an interrupted one can go on."""

import io
import pickle
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from spherical_steering import processes
from spherical_steering.errors import SteeringError, SteeringWarning
from spherical_steering.files import check_writable, remove, write_atomically
from spherical_steering.geometry.operator import Gate
from spherical_steering.geometry.site import Site
from spherical_steering.learning.candidates import Candidate
from spherical_steering.plugins import load_plugins
from spherical_steering.steering.edits import known_operators

T = TypeVar("T")


@dataclass(frozen=True)
class Checkpoint:
    """Without a path nothing is written."""

    path: Path | None = None
    entries: dict[str, Any] = field(default_factory=dict)
    prefix: str = ""

    @classmethod
    def open(cls, path: Path, job: str) -> "Checkpoint":
        """`job` is a digest of all that decides the result. Another job's work is not used."""
        check_writable(path)
        entries = {}
        if path.exists():
            load_plugins()
            harmless: list[Any] = [Candidate, Gate, Site, *known_operators().values()]
            try:
                with torch.serialization.safe_globals(harmless):
                    entries = torch.load(path, weights_only=True)
            except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError):
                entries = {}
            if not isinstance(entries, dict) or "job" not in entries:
                raise SteeringError(f"{path} is not a checkpoint. Move it, or use another path.")
            if entries["job"] != job:
                warning = (
                    f"{path} is for another model, prompts or settings, so work starts afresh."
                )
                warnings.warn(warning, SteeringWarning, stacklevel=2)
        entries = processes.gathered(entries)[0]  # The processes need not share a disk.
        return cls(path, entries if entries.get("job") == job else {"job": job})

    def within(self, name: str) -> "Checkpoint":
        return Checkpoint(self.path, self.entries, f"{self.prefix}{name}/")

    def get(self, name: str) -> Any:
        return self.entries.get(self.prefix + name)

    def put(self, name: str, value: Any) -> None:
        self.entries[self.prefix + name] = value
        if self.path is not None:
            buffer = io.BytesIO()
            torch.save(self.entries, buffer)
            write_atomically(self.path, buffer.getvalue())

    def discard(self) -> None:
        remove(self.path)

    def once(self, name: str, compute: Callable[[], T]) -> T:
        if self.get(name) is None:
            self.put(name, compute())
        return self.get(name)
