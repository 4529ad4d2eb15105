"""`subspace`: `refined` with several gated axes at each layer, their number chosen by trial."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from spherical_steering.errors import SteeringError
from spherical_steering.geometry.operator import Operators
from spherical_steering.geometry.rotation import Rotation
from spherical_steering.geometry.site import Site, layers_of
from spherical_steering.geometry.subspace import SubspaceRotation
from spherical_steering.learning.candidates import Candidate
from spherical_steering.learning.checkpoint import Checkpoint
from spherical_steering.learning.course import Course
from spherical_steering.learning.refining import refine
from spherical_steering.learning.study import Study
from spherical_steering.methods.method import Count
from spherical_steering.methods.refined import EFFORT, EPOCHS, Refined

RANKS = (1, 2, 4)


class Subspace(Refined):
    name = "subspace"
    without = (*Refined.without, "gate")

    rank: Count | None = None

    def train(self, study: Study, starts: Mapping[Site, Tensor]) -> Candidate:
        if (self.rank or 0) > study.structure.width:
            raise SteeringError(f"rank is {self.rank}, more than the model's width. Lower it.")
        ranks = [self.rank] if self.rank else RANKS
        reader = replace(study, effort=EFFORT, given_layers=tuple(layers_of(starts)))
        axes = {site: _axes(reader, site, start, max(ranks)) for site, start in starts.items()}
        course = study.course(starts, EPOCHS)

        def run(recipe: dict[str, Any], own: Course, saved: Checkpoint) -> tuple[Operators, int]:
            first = {site: rows[: recipe["rank"]] for site, rows in axes.items()}
            return refine(first, own, saved, _stacked)

        return study.best_trained([{"rank": rank} for rank in ranks], lambda _: course, run)


def _axes(study: Study, site: Site, start: Tensor, count: int) -> Tensor:
    """The start, and then the directions in which the prompts' own gaps differ most from it."""
    gaps = study.states(site).gaps
    others = torch.linalg.svd(
        gaps - (gaps @ start)[:, None] * start, full_matrices=len(gaps) < count
    )
    return torch.cat([start[None], others.Vh[: count - 1]])


def _stacked(rotations: Sequence[Rotation]) -> SubspaceRotation:
    rows = []
    for each in rotations:
        assert each.gate is not None
        assert each.gate.direction is not None
        slope = 2 * each.gate.kappa
        rows.append(
            [each.target, each.alpha, -slope * each.gate.direction, slope * each.gate.centre]
        )
    columns = (list(map(torch.as_tensor, column)) for column in zip(*rows, strict=True))
    return SubspaceRotation(*map(torch.stack, columns))
