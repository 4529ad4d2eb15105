"""`refined`: the paper's gated rotation, with its target and its gate improved by gradient."""

from collections.abc import Mapping
from dataclasses import replace
from operator import itemgetter
from typing import ClassVar

from torch import Tensor

from spherical_steering.geometry.operator import Operator, Operators
from spherical_steering.geometry.rotation import Rotation
from spherical_steering.geometry.site import Site, layers_of
from spherical_steering.geometry.sphere import unit
from spherical_steering.learning.activations import Reading
from spherical_steering.learning.candidates import Candidate
from spherical_steering.learning.refining import refine
from spherical_steering.learning.study import Effort, Shared, Study
from spherical_steering.methods.method import Method
from spherical_steering.methods.spherical import Spherical

# The closed form is only a start and a fallback, so less is spent on it.
EFFORT, NOMINEES = Effort((256, 6000), (32, 1200), (32, 1200)), 3
LAYERS, EPOCHS = 3, 3


class Refined(Method):
    name = "refined"
    trained = True
    own_gate = True
    without: ClassVar[tuple[str, ...]] = ("scale", "beta", "kappa", "centre")

    gate: bool = True
    reading: Reading | None = None

    def fit(self, study: Study) -> Candidate:
        """The closed form is kept where training does no better."""
        closed, starts, kappas = study.checkpoint.once("closed form", lambda: self._start(study))
        trained = self.train(study, starts)
        settings = closed.settings | {"layers": layers_of(starts)} | trained.settings
        refined = Candidate(study.within_budget(trained.operators, grow=False), settings, "done")
        choices = {"spherical": closed, self.name: refined}
        scores = {name: study.error(each.operators) for name, each in choices.items()}
        kept = min(scores, key=lambda name: scores[name])
        details = closed.details | trained.details | {"kept": kept, "selection_errors": scores}
        details["vmf_kappa"] = {n: kappas[n] for n in layers_of(choices[kept].operators)}
        return replace(choices[kept], details=details)

    def train(self, study: Study, starts: Mapping[Site, Tensor]) -> Candidate:
        axes, course = (
            {site: start[None] for site, start in starts.items()},
            study.course(starts, EPOCHS),
        )
        operators, steps = refine(axes, course, study.checkpoint, itemgetter(0), self.gate)
        return Candidate(operators, details={"steps": steps})

    def refit(self, study: Study, operators: Operators) -> Operators:
        like = self.model_copy(update={"gate": not any(map(_is_ungated, operators.values()))})
        return like.train(study, {site: unit(study.gap(site)) for site in operators}).operators

    def _start(self, study: Study) -> tuple[Candidate, dict[Site, Tensor], dict[int, float]]:
        """The paper's method at its best, where training starts, and each layer's concentration."""
        light = replace(study, effort=EFFORT, reads=frozenset(), shared=Shared())
        closed = Spherical(gate=self.gate).model_copy(update={"reading": self.reading})
        best, profile = closed.fit(light, NOMINEES), light.profile()
        ranked = sorted(study.upper_layers, key=profile.leverage)[::-1]
        sites = map(Site, sorted(study.given_layers or _spread(ranked, study.depth)))
        starts = {site: unit(light.gap(site, best.settings["reading"])) for site in sites}
        return best, starts, {layer: profile.concentration(layer) for layer in ranked}


def _is_ungated(operator: Operator) -> bool:
    return isinstance(operator, Rotation) and operator.gate is None


def _spread(ranked: list[int], depth: int) -> list[int]:
    """The best layers that are not neighbours, since neighbours do much the same."""
    chosen: list[int] = []
    for layer in ranked:
        if all(abs(layer - other) >= max(1, depth // 10) for other in chosen):
            chosen.append(layer)
    return chosen[:LAYERS]
