"""`prototypes`: one von Mises-Fisher prototype for each class, and a target chosen at each call."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Literal, get_args

import torch
from torch import Tensor

from spherical_steering.data.rendering import Encoded
from spherical_steering.errors import SteeringError
from spherical_steering.geometry.classes import ClassRotation
from spherical_steering.geometry.operator import Operators
from spherical_steering.geometry.site import Site, last_untouched
from spherical_steering.geometry.sphere import unit
from spherical_steering.learning.activations import Activations, Reading, read_activations
from spherical_steering.learning.candidates import Candidate
from spherical_steering.learning.rehearsal import Rehearsal
from spherical_steering.learning.study import Study
from spherical_steering.methods.rotating import FIRST_STEP, Rotating
from spherical_steering.models.positions import channels

Centring = Literal["classes", "neutral", "none"]
"""What is taken from each class's mean to make its target: the mean of the classes' means, that
of neutral text, or nothing."""

DEPTHS = (0.25, 0.4, 0.55, 0.7, 0.85)
GATE_TOKENS, NEUTRAL_PASSAGES, SIZING_PASSAGES = 4096, 24, 4
KAPPAS = torch.logspace(0, 5, 101)
SIZE_RANGE = 2.0


class Prototypes(Rotating):
    """A first race chooses the layer and the reading, and a second one the centring."""

    name = "prototypes"
    own_gate = True
    takes_classes = True
    without: ClassVar[tuple[str, ...]] = ("scale", "kappa", "centre")
    centrings: ClassVar[tuple[Centring, ...]] = get_args(Centring)

    reading: Reading | None = None
    centring: Centring | None = None

    def fit(self, study: Study) -> Candidate:
        spread = sorted({int(share * study.depth) for share in DEPTHS})
        groups = [study.given_layers] if study.given_layers else [(layer,) for layer in spread]
        sites = [Site(layer) for group in groups for layer in group]
        classes = _read_classes(study, sites)
        probes = {site: _probes(classes, site) for site in sites}
        passages = study.neutral.training[:NEUTRAL_PASSAGES]
        neutral = read_activations(study.bench.runner, passages, sites, on_sphere=True)

        def candidate(layers: Sequence[int], reading: Reading, centring: Centring) -> Candidate:
            operators = {}
            for site in map(Site, layers):
                means = torch.stack([each.gap(site, reading) for each in classes])
                centres = {
                    "classes": means.mean(0),
                    "neutral": neutral.gap(site, "mean"),
                    "none": torch.zeros(()),
                }
                operators[site] = self._operator(_targets(means - centres[centring]), probes[site])
            settings = {"layers": list(layers), "reading": reading, "centring": centring}
            return Candidate(operators, settings)

        readings: Sequence[Reading] = [self.reading] if self.reading else ("mean", "last")
        centrings = [self.centring] if self.centring else self.centrings
        best = study.best(candidate(g, r, centrings[0]) for g in groups for r in readings)
        if len(centrings) > 1:
            layers, reading = best.settings["layers"], best.settings["reading"]
            best = study.best(candidate(layers, reading, each) for each in centrings)
        return replace(best, operators=_evened(study, best.operators, len(classes)))

    def refit(self, study: Study, operators: Operators) -> Operators:
        """Each class's own gap, which shuffling leaves with no signal."""
        refitted = {}
        for site, each in operators.items():
            assert isinstance(each, ClassRotation)
            states = study.states(site)
            owners = torch.tensor([e.channel or 0 for e in study.training])[states.example]
            signed = unit(states.values) * torch.where(states.wanted, 1, -1)[:, None]
            sums = torch.zeros_like(each.target).index_add(0, owners, signed)
            refitted[site] = each.toward(unit(sums))
        return refitted

    def _operator(self, targets: Tensor, probes: Tensor) -> ClassRotation:
        beta = -1.0 if self.beta is None else self.beta
        sizes = torch.ones(len(targets))
        return ClassRotation(targets, probes, sizes, beta, self.gate, alpha=FIRST_STEP)


def _read_classes(study: Study, sites: list[Site]) -> list[Activations]:
    """Examples with two sides make two classes. Otherwise each positive is of its own class."""
    count = len(channels(study.bench.positions))
    sides: list[list[Encoded]] = [[] for _ in range(max(count, 2))]
    for each in study.training:
        sides[each.channel or 0].append(each.only(each.wanted))
        if count == 1:
            sides[1].append(each.only(each.unwanted))
    if not all(sides):
        raise SteeringError("A class has no examples left to fit on. Add some to the smallest.")
    kept = GATE_TOKENS // len(sides)
    runner = study.bench.runner
    return [read_activations(runner, own, sites, kept_tokens=kept, on_sphere=True) for own in sides]


def _probes(classes: list[Activations], site: Site) -> Tensor:
    """The prototypes, times the κ at which their softmax best predicts a token's class."""
    prototypes = unit(torch.stack([each.gap(site, "mean") for each in classes]))
    # The softmax ignores what they share, and that is nearly all of them.
    prototypes = prototypes - prototypes.mean(0)
    likelihood = torch.zeros_like(KAPPAS)
    for index, each in enumerate(classes):
        cosines = each.states(site, every_token=True).values @ prototypes.T
        likelihood += (KAPPAS[:, None, None] * cosines).log_softmax(-1)[..., index].mean(-1)
    return KAPPAS[likelihood.argmax()] * prototypes


def _targets(centred: Tensor) -> Tensor:
    if centred.norm(dim=-1).min() < 1e-7:
        raise SteeringError(
            "The classes have identical means. Give texts that differ between them."
        )
    return unit(centred)


def _evened(study: Study, operators: Operators, count: int) -> Operators:
    """Damage grows as the step's square, so each class's step is set to bring it to the mean."""
    where = (channels(study.bench.positions)[0],) * count
    bench, start = replace(study.bench, positions=where), [last_untouched(operators)]
    passages = study.neutral.training[:SIZING_PASSAGES]
    own = ([replace(each, channel=index) for each in passages] for index in range(count))
    damage = torch.tensor([Rehearsal(bench, each, start).divergence(operators) for each in own])
    damage = damage.clamp_min(1e-9)
    sizes = (damage.mean() / damage).sqrt().clamp(1 / SIZE_RANGE, SIZE_RANGE)
    return {site: replace(each, sizes=sizes) for site, each in operators.items()}  # type: ignore[call-arg]
