"""`lofit`: LoFiT (Yin et al.) finds the heads that matter, and learns an offset for each."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from spherical_steering.geometry.linear import Addition, Scaling
from spherical_steering.geometry.operator import Operators
from spherical_steering.geometry.site import Site
from spherical_steering.learning.candidates import Candidate
from spherical_steering.learning.checkpoint import Checkpoint
from spherical_steering.learning.course import Course, ThroughModel
from spherical_steering.learning.preference import dpo_loss
from spherical_steering.learning.rehearsal import Minibatch
from spherical_steering.learning.study import Study
from spherical_steering.learning.training import train
from spherical_steering.methods.heads import by_head, head_counts, head_sites, top_heads
from spherical_steering.methods.method import Count, Method, Rate
from spherical_steering.models.sites import width_at

EPOCHS, SPREAD = 5, 1e-3
SELECTION_RATE, SPARSITY = 5e-3, 5e-4
HEAD_SHARES, RATES = (0.1, 0.03), (2e-2, 1e-2)


class LoFiT(Method):
    """Both stages minimise DPO's loss. The second sees every answer, as `refined` does."""

    name = "lofit"
    own_positions = "all"
    trained = True
    needs = ("heads",)

    heads: Count | None = None
    rate: Rate | None = None

    def fit(self, study: Study) -> Candidate:
        sites, total = head_sites(study), len(study.layers) * study.structure.heads
        counts = head_counts(study, self.heads, [max(round(n * total), 1) for n in HEAD_SHARES])
        course = study.course(sites, EPOCHS)
        gains = study.checkpoint.once("gains", lambda: _gains(study, sites))
        gains = by_head(study, gains)

        def run(recipe: dict[str, Any], own: Course, saved: Checkpoint) -> tuple[Operators, int]:
            masks = top_heads(sites, gains.norm(dim=-1), recipe["heads"], torch.ones_like(gains))
            offsets = _small(study, list(masks))

            def build() -> Operators:
                rows = zip(masks.items(), offsets[0], strict=True)
                return {site: Addition(offset * mask) for (site, mask), offset in rows}

            groups = [{"params": offsets.parameters(), "lr": recipe["rate"]}]
            steps = train(offsets, groups, ThroughModel(own, build, dpo_loss), saved)
            with torch.no_grad():
                return build(), steps

        rates = [self.rate] if self.rate else RATES
        recipes = [{"heads": count, "rate": rate} for count in counts for rate in rates]
        return study.best_trained(recipes, lambda _: course, run)


def _gains(study: Study, sites: list[Site]) -> Tensor:
    """The first stage: a sparse gain for every coordinate of every head."""
    gains = _small(study, sites)
    # The source's one pair for each prompt is enough to tell which heads matter.
    pairs = [
        replace(each, answers=[each.answers[0], each.answers[each.positives]], positives=1)
        for each in study.training
    ]
    course = study.course(sites, EPOCHS, pairs)

    def build() -> Operators:
        return dict(zip(sites, map(Scaling, gains[0]), strict=True))

    def loss(minibatch: Minibatch, steered: Tensor) -> Tensor:
        return dpo_loss(minibatch, steered) + SPARSITY * gains[0].abs().sum()

    groups = [{"params": gains.parameters(), "lr": SELECTION_RATE}]
    lesson = ThroughModel(replace(course, selection=None), build, loss)
    train(gains, groups, lesson, study.checkpoint.within("gains"))
    return gains[0].detach()


def _small(study: Study, sites: list[Site]) -> nn.ParameterList:
    generator = torch.Generator().manual_seed(study.seed)
    width = width_at(study.structure, sites[0])
    return nn.ParameterList([SPREAD * torch.randn(len(sites), width, generator=generator)])
