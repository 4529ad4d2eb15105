"""`ablation`: directional ablation (Arditi et al.) removes one direction from the whole model."""

from spherical_steering.geometry.linear import Projection
from spherical_steering.geometry.site import Site
from spherical_steering.geometry.sphere import unit
from spherical_steering.learning.activations import READINGS, Reading
from spherical_steering.learning.candidates import Candidate
from spherical_steering.learning.study import Study
from spherical_steering.methods.method import Method
from spherical_steering.models.sites import locate
from spherical_steering.models.structure import Structure

NOMINEES = 8
LOWER_SHARE = 0.8


class Ablation(Method):
    """`layers` are those that the direction may be read at, and `scale` is the share removed.

    It is removed from the embedding and from all that attention and the MLPs write. Nothing is
    then left at the later block inputs, where the source removes it again.
    """

    name = "ablation"
    own_positions = "all"

    reading: Reading | None = None

    def fit(self, study: Study) -> Candidate:
        lower = [n for n in study.upper_layers if n + 1 < LOWER_SHARE * study.depth]
        choices = [
            (site, reading)
            for site in map(Site, study.given_layers or lower or study.upper_layers)
            for reading in ([self.reading] if self.reading else READINGS)
        ]
        # As in the source, a direction has to move the behaviour when it is added.
        choices.sort(key=lambda choice: -study.at("response").promise(*choice))
        return study.best(
            Candidate(
                dict.fromkeys(_writes(study.depth), Projection(unit(study.gap(site, reading)))),
                {"layers": [site.layer], "reading": reading},
            )
            for site, reading in choices[:NOMINEES]
        )

    def check_model(self, structure: Structure) -> None:
        super().check_model(structure)
        for site in _writes(len(structure.blocks)):
            locate(structure, site)


def _writes(depth: int) -> list[Site]:
    return [
        Site(0, "input"),
        *(Site(n, kind) for n in range(depth) for kind in ("attention", "mlp")),
    ]
