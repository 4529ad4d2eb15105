"""`iti`: Inference-Time Intervention (Li et al.) shifts the heads whose probes classify best."""

from itertools import takewhile
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

from spherical_steering.data.images import picture_of
from spherical_steering.data.rendering import Encoded
from spherical_steering.geometry.linear import Addition
from spherical_steering.geometry.site import Site
from spherical_steering.geometry.sphere import dot, unit
from spherical_steering.learning.activations import States, read_activations
from spherical_steering.learning.candidates import Candidate
from spherical_steering.learning.study import Study
from spherical_steering.methods.heads import by_head, head_counts, head_sites, top_heads
from spherical_steering.methods.method import Count, Method

Direction = Literal["mean", "probe"]

HEADS = (48, 6, 12, 24, 96)
VALIDATION_EVERY = 5
NEWTON_STEPS = 12
SPREAD_EXAMPLES, SPREAD_PROMPT_TOKENS = 64, 64


class ITI(Method):
    """`scale` is the source's α: a count of standard deviations."""

    name = "iti"
    needs = reads = ("heads",)

    heads: Count | None = None
    direction: Direction | None = None

    def fit(self, study: Study) -> Candidate:
        sites, counts = head_sites(study), head_counts(study, self.heads, HEADS)
        probed = zip(*(_probe(study, study.states(site)) for site in sites), strict=True)
        accuracy, weights = map(torch.stack, probed)
        gaps = by_head(study, torch.stack([study.gap(site) for site in sites]))
        ways, states = {"mean": unit(gaps), "probe": unit(weights)}, _going_on(study, sites)
        candidates = []
        for direction in [self.direction] if self.direction else get_args(Direction):
            shifts = ways[direction] * dot(states, ways[direction]).std(0, correction=0)
            for count in counts:
                vectors = top_heads(sites, accuracy, count, shifts)
                operators = {site: Addition(vector) for site, vector in vectors.items()}
                candidates.append(Candidate(operators, {"heads": count, "direction": direction}))
        return study.best(candidates, tries=4)


def _probe(study: Study, states: States) -> tuple[Tensor, Tensor]:
    """Each head's accuracy on a fifth of the prompts, and its probe from the rest."""
    values = by_head(study, states.values).transpose(0, 1)
    held = states.example % VALIDATION_EVERY == VALIDATION_EVERY - 1
    weights = logistic_regression(values[:, ~held], states.wanted[~held])
    held = held if held.any() else ~held
    says = dot(values[:, held], weights[:, None, :-1])[..., 0] + weights[:, -1:] > 0
    return (says == states.wanted[held]).float().mean(-1), weights[:, :-1]


def logistic_regression(values: Tensor, labels: Tensor) -> Tensor:
    """scikit-learn's default model for every head at once: [heads, weights and then intercept]."""
    values = torch.nn.functional.pad(values.double(), (0, 1), value=1.0)
    weights = torch.zeros_like(values[:, 0])
    # The intercept is not penalised, beyond what keeps a one-class sample solvable.
    penalty = torch.nn.functional.pad(torch.ones_like(weights[0, 1:]), (0, 1), value=1e-6)
    for _ in range(NEWTON_STEPS):
        chances = (values @ weights[..., None]).sigmoid()
        gradient = (values.mT @ (chances - labels.double()[:, None]))[..., 0] + penalty * weights
        curvature = values.mT @ (values * (chances * (1 - chances))) + penalty.diag()
        step = torch.linalg.solve(curvature, gradient)
        weights = weights - step
        if step.abs().max() < 1e-4:
            break
    return weights.float()


def _going_on(study: Study, sites: list[Site]) -> Tensor:
    """[answers, sites, heads, head_dim] at the end of another training prompt after an answer."""
    examples = study.training[:SPREAD_EXAMPLES]
    # An instruction that all the prompts start with is not repeated.
    columns = zip(*(each.prompt.tolist() for each in examples), strict=False)
    shared = sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))
    context, longer = study.structure.context, []
    for each, other in zip(examples, [*examples[1:], examples[0]], strict=True):
        picture = picture_of(other.prompt)
        start = max(shared, np.flatnonzero(picture.is_image)[-1] + 2) if picture else shared
        tail = other.prompt[min(start, len(other.prompt) - 1) :][-SPREAD_PROMPT_TOKENS:]
        room = context and context - len(each.prompt)
        answers = [np.concatenate([each.answers[i], tail])[:room] for i in (0, each.positives)]
        longer.append(Encoded(each.prompt, answers, positives=1))
    read = read_activations(study.bench.runner, longer, sites, kept_answers=2 * len(longer))
    return by_head(study, torch.stack([read.states(site).values for site in sites], dim=1))
