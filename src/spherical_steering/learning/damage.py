"""How far a steering moves the model on text that it should leave alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spherical_steering.data.rendering import Encoded, answer_tokens
from spherical_steering.geometry.operator import Operators
from spherical_steering.geometry.site import last_untouched
from spherical_steering.models.likelihood import slices, target_log_probs
from spherical_steering.models.paths import scoring_paths
from spherical_steering.models.positions import Where
from spherical_steering.models.runner import Pass, Runner
from spherical_steering.progress import progress

# Damage is measured on other text than it was tuned on, so it may run somewhat over.
OVER_BUDGET, FAR_OVER_BUDGET = 1.3, 2.0


@dataclass(frozen=True)
class Harm:
    kl: float
    perplexity_ratio: float


@torch.no_grad()
def measure_damage(
    runner: Runner,
    passages: Sequence[Encoded],
    operators: Operators,
    positions: Where,
    strengths: Sequence[float] = (1.0,),
) -> list[Harm]:
    """For each strength, from the raw logits over the whole vocabulary."""
    edits, tokens = runner.structure.placed(operators), answer_tokens(passages)
    totals = torch.zeros(len(strengths), 2, dtype=torch.float64)
    batches = runner.pack(scoring_paths(passages, runner.order(passages), positions))
    with progress("Measuring damage", tokens) as advance:
        for plain, fork in runner.fork(batches, [last_untouched(edits)]):
            likelihood = target_log_probs(plain).sum()
            for total, strength in zip(totals, strengths, strict=True):
                steered = runner.rerun(fork.at_strength(strength), edits)
                total[0] += _divergence(plain, steered).sum()
                total[1] += likelihood - target_log_probs(steered).sum()
            advance(len(plain.batch.reads))
    means = (totals / tokens).tolist()
    return [Harm(max(kl, 0.0), math.exp(min(loss, 700))) for kl, loss in means]


def _divergence(plain: Pass, steered: Pass) -> Tensor:
    assert plain.logits is not None
    assert steered.logits is not None
    rows = []
    for before, after in zip(slices(plain.logits), slices(steered.logits), strict=True):
        before, after = before.float().log_softmax(-1), after.float().log_softmax(-1)
        # A token that the model rules out in both gives 0 * nan.
        rows.append((before.exp() * (before - after)).nansum(-1))
    return torch.cat(rows).cpu()[plain.rows]
