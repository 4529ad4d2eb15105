"""`vector`: the paper's gated rotation toward a direction that the user brings."""

from typing import Annotated

import torch
from pydantic import BeforeValidator

from spherical_steering.errors import SteeringError
from spherical_steering.geometry.rotation import Rotation
from spherical_steering.geometry.site import Site
from spherical_steering.geometry.sphere import unit
from spherical_steering.learning.candidates import Candidate
from spherical_steering.learning.study import Study
from spherical_steering.methods.rotating import FIRST_STEP, Rotating
from spherical_steering.models.structure import Structure
from spherical_steering.steering.vectors import check_vectors, read_vectors

MOST_LAYERS_RACED = 12


def _listed(source: object) -> dict[int | None, list[float]]:
    return {layer: vector.tolist() for layer, vector in read_vectors(source).items()}


class Vector(Rotating):
    """The examples choose its layer, its gate and its step, and judge it."""

    name = "vector"
    source = "vector"

    vector: Annotated[dict[int | None, list[float]], BeforeValidator(_listed)] | None = None

    def check_model(self, structure: Structure) -> None:
        super().check_model(structure)
        vectors = self.vector or {}
        check_vectors(vectors, structure)
        if None not in vectors and (missing := set(self.layers or ()) - vectors.keys()):
            raise SteeringError(f"There is no vector for layer {min(missing)}. Use another layer.")

    def fit(self, study: Study) -> Candidate:
        vectors = self.vector or {}
        layers = [n for n in vectors if n is not None] or list(study.upper_layers)
        singles = [[layer] for layer in layers[:: -(-len(layers) // MOST_LAYERS_RACED)]]

        def rotation(layer: int) -> Rotation:
            vector = torch.tensor(vectors.get(layer) or vectors[None])
            return Rotation(unit(vector), alpha=FIRST_STEP)

        return study.best(
            Candidate({Site(layer): rotation(layer) for layer in group}, {"layers": group})
            for group in ([list(study.given_layers)] if study.given_layers else singles)
        )
