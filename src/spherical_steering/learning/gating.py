"""The paper's gate, calibrated so that its settings mean the same at every site."""

import warnings
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from spherical_steering.errors import SteeringWarning
from spherical_steering.geometry.operator import Gate, calibrated
from spherical_steering.geometry.rotation import Rotation
from spherical_steering.geometry.site import Site, last_untouched
from spherical_steering.geometry.sphere import dot, unit
from spherical_steering.learning.activations import READINGS
from spherical_steering.learning.budget import scaled
from spherical_steering.learning.candidates import Candidate
from spherical_steering.learning.rehearsal import Rehearsal
from spherical_steering.learning.study import Study

# In a calibrated gate these open for all tokens, for about half, and for about three in ten.
BETAS = (-1.0, 0.0, 0.5)
CALIBRATION_MINIBATCHES = 8


class GivenGate(NamedTuple):
    """What the user fixed."""

    kappa: float | None
    beta: float | None
    centre: float | None

    def choices(self, cosines: Tensor, direction: Tensor | None = None) -> list[Gate]:
        kappa, centre = calibrated(cosines)
        kappa = kappa if self.kappa is None else self.kappa
        centre = centre if self.centre is None else self.centre
        betas = BETAS if self.beta is None else [self.beta]
        return [Gate(kappa, beta, centre, direction) for beta in betas]


@torch.no_grad()
def gated(study: Study, chosen: Candidate, given: GivenGate) -> Candidate:
    """The same operators, each behind a gate that reads its target, or else the classes' gap."""
    sites = list(chosen.operators)
    directions = {s: op.target for s, op in chosen.operators.items() if isinstance(op, Rotation)}
    directions = directions or _gaps(study, sites)
    rehearsal = Rehearsal(study.bench, study.training, [last_untouched(sites)])
    cosines: dict = {site: [] for site in directions}
    for minibatch in islice(rehearsal, CALIBRATION_MINIBATCHES):
        _, watched = minibatch.watch(study.bench.runner, sites)
        for site, direction in directions.items():
            cosines[site].append(dot(unit(watched.states(site)), direction))
    gates = [given.choices(torch.cat(cosines[site]), way) for site, way in directions.items()]
    candidates = []
    for row in zip(*gates, strict=True):
        own = dict(zip(directions, row, strict=True))
        operators = {s: replace(each, gate=own.get(s)) for s, each in chosen.operators.items()}
        # A gate is half open on average, so an edit whose size was chosen needs twice that.
        candidates.append(replace(chosen, operators=scaled(operators, 2)))
    return study.best(candidates)


def _gaps(study: Study, sites: list[Site]) -> dict[Site, Tensor]:
    reader = replace(study, reads=frozenset(site.kind for site in sites))
    # An edit at layers that the user did not name, as ablation's are, needs the gap there too.
    if not {site.layer for site in sites}.issubset(study.layers):
        reader = replace(reader, given_layers=None)
    gaps = {
        site: reader.activations(site.kind).gaps[site][READINGS.index("mean")] for site in sites
    }
    # Balanced letters have no gap at the embedding. Such a site stays ungated.
    return {site: unit(gap).float() for site, gap in gaps.items() if gap.norm() > 1e-9}


OPEN_THE_GATE = "Lower beta, or leave beta and kappa out so that the gate is calibrated."


def warn_of_shut_gate(where: str) -> None:
    warnings.warn(
        f"The gate never opened on {where}, so the steering changed nothing there. {OPEN_THE_GATE}",
        SteeringWarning,
        stacklevel=3,
    )
