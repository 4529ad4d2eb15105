"""`spherical`: the paper's gated rotation toward the gap between the classes' means."""

from collections.abc import Sequence

import torch

from spherical_steering.data.rendering import Encoded
from spherical_steering.geometry.operator import Gate, Operators
from spherical_steering.geometry.rotation import Rotation
from spherical_steering.geometry.site import Site
from spherical_steering.geometry.sphere import unit
from spherical_steering.learning.activations import Reading, read_activations
from spherical_steering.learning.candidates import Candidate
from spherical_steering.learning.gating import warn_of_shut_gate
from spherical_steering.learning.nominees import Nominee, nominate
from spherical_steering.learning.study import Study
from spherical_steering.methods.rotating import FIRST_STEP, Rotating
from spherical_steering.models.runner import Runner

GATE_SAMPLE = 256


class Spherical(Rotating):
    """The profile nominates layers, readings and gates, and a race decides."""

    name = "spherical"
    own_gate = True

    reading: Reading | None = None

    @property
    def is_settled(self) -> bool:
        needed = (self.layers, self.alpha, *((self.beta, self.kappa) if self.gate else ()))
        return None not in needed

    def as_given(self, runner: Runner, examples: Sequence[Encoded]) -> Operators:
        sites, gate = [Site(layer) for layer in self.layers or ()], None
        if self.kappa is not None and self.beta is not None:
            gate = Gate(self.kappa, self.beta, self.centre or 0.0)
        read = read_activations(runner, examples, sites, kept_tokens=GATE_SAMPLE)
        operators = {
            site: Rotation(
                unit(read.gap(site, self.reading or "last")), alpha=self.alpha or 1, gate=gate
            )
            for site in sites
        }
        states, full = {site: read.states(site, True).values for site in sites}, torch.ones(())
        if not any(each.turn(states[site], full).step.any() for site, each in operators.items()):
            warn_of_shut_gate("the answers that were read")
        return operators

    def fit(self, study: Study, alone: int = 7) -> Candidate:
        singles, profile = self.single_layers(study), study.profile()
        best = study.best(nominate(singles, study.given_layers, alone), tries=2)
        promise = {each.site.layer: each.promise for each in singles[::-1]}
        best.details.update(
            reading=best.settings["reading"],
            promise=dict(sorted(promise.items())),
            vmf_kappa={site.layer: profile.concentration(site.layer) for site in best.operators},
        )
        return best

    def single_layers(self, study: Study) -> list[Nominee]:
        """Every layer and reading under its most promising gate, the best first."""
        profile, singles = study.profile(), []
        for reading in [self.reading] if self.reading else ("last", "mean"):
            for site in map(Site, study.upper_layers):
                cosines = profile.cosines(reading, site.layer)
                gates = self.given_gate.choices(cosines) if self.gate else [None]
                promises = [profile.promise(reading, site.layer, gate) for gate in gates]
                gate = gates[promises.index(max(promises))]
                rotation = Rotation(unit(study.gap(site, reading)), alpha=FIRST_STEP, gate=gate)
                singles.append(Nominee(max(promises), reading, site, rotation))
        return sorted(singles, key=lambda each: -each.promise)
