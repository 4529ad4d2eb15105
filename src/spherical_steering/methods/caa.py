"""`caa`: Contrastive Activation Addition (Rimsky et al.) adds the gap between the classes."""

from collections.abc import Sequence

from spherical_steering.data.rendering import Encoded
from spherical_steering.geometry.linear import Addition
from spherical_steering.geometry.operator import Operators
from spherical_steering.geometry.site import Site
from spherical_steering.learning.activations import READINGS, Reading, read_activations
from spherical_steering.learning.candidates import Candidate
from spherical_steering.learning.nominees import Nominee, nominate
from spherical_steering.learning.study import Study
from spherical_steering.methods.method import Method
from spherical_steering.models.runner import Runner

NOMINEES = 7


class CAA(Method):
    """The vector keeps its length, so a `scale` of one is one gap."""

    name = "caa"

    reading: Reading | None = None

    @property
    def is_settled(self) -> bool:
        return None not in (self.layers, self.scale) and not self.gate

    def as_given(self, runner: Runner, examples: Sequence[Encoded]) -> Operators:
        sites = [Site(layer) for layer in self.layers or ()]
        read, reading = read_activations(runner, examples, sites), self.reading or "choice"
        return {site: Addition(read.gap(site, reading), alpha=self.scale or 1) for site in sites}

    def fit(self, study: Study) -> Candidate:
        # To first order, adding the gap is turning toward it, so the rotation's profile serves.
        singles = [
            Nominee(study.promise(site, reading), reading, site, Addition(study.gap(site, reading)))
            for reading in ([self.reading] if self.reading else READINGS)
            for site in map(Site, study.upper_layers)
        ]
        singles.sort(key=lambda each: -each.promise)
        return study.best(nominate(singles, study.given_layers, NOMINEES))
