"""What steering would gain and cost at every layer, to first order, from one backward pass."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from spherical_steering.geometry.concentration import vmf_kappa
from spherical_steering.geometry.operator import Gate
from spherical_steering.geometry.rotation import Rotation
from spherical_steering.geometry.site import Site
from spherical_steering.geometry.sphere import dot, length, unit
from spherical_steering.learning.activations import Reading
from spherical_steering.learning.course import Loss
from spherical_steering.learning.objective import terms
from spherical_steering.learning.rehearsal import Minibatch, Rehearsal
from spherical_steering.progress import progress

Prototypes = Mapping[Reading, Mapping[int, Tensor]]
ONE = torch.tensor(1.0)


@dataclass(frozen=True)
class Slopes:
    """For each steered token, its cosine to a prototype, and how a loss moves as it turns there.

    Every gate is a function of the cosine, so these two give the effect of any of them.
    """

    cosines: Tensor
    slopes: Tensor

    def gated(self, gate: Gate | None) -> Tensor:
        return self.slopes if gate is None else self.slopes * gate.opening(self.cosines, ONE)


@dataclass(frozen=True)
class Survey:
    """One set of examples, seen at every layer."""

    slopes: dict[tuple[Reading, int], Slopes]
    joint_pull: dict[int, float]
    """The summed squared gradient for a step that a minibatch's tokens take together."""
    token_pull: dict[int, float]
    """The same for a step of each token alone."""
    mean_length: dict[int, float]
    """Of the tokens' unit vectors."""


class Profile:
    """Gain grows with the step and damage with its square, so gain over root damage ranks."""

    def __init__(self, examples: Rehearsal, neutral: Rehearsal, prototypes: Prototypes) -> None:
        self.width = examples.bench.runner.structure.width
        with progress("Profiling layers", len(examples) + len(neutral)) as advance:
            self.examples = _survey(examples, prototypes, _ranking_loss, advance)
            self.neutral = _survey(neutral, prototypes, _likelihood_loss, advance)

    def cosines(self, reading: Reading, layer: int) -> Tensor:
        return self.examples.slopes[reading, layer].cosines

    def promise(self, reading: Reading, layer: int, gate: Gate | None) -> float:
        """Of a rotation toward the prototype. Squared slopes sum to the Fisher information."""
        gain = -self.examples.slopes[reading, layer].gated(gate).sum()
        neutral = self.neutral.slopes[reading, layer]
        # A gate that stayed shut on this small sample would not stay shut on all text.
        damage = neutral.gated(gate).square().sum() + 0.01 * neutral.slopes.square().sum()
        return (gain / (damage + 1e-12).sqrt()).item()

    def leverage(self, layer: int) -> float:
        """How hard a step in the best direction moves the ranking, for the damage that it does.

        Minibatches pull separately: what they agree on is too faint to see in a small sample.
        """
        return self.examples.joint_pull[layer] / (self.neutral.token_pull[layer] + 1e-12)

    def concentration(self, layer: int) -> float:
        return vmf_kappa(self.examples.mean_length[layer], self.width)


def promises(
    examples: Rehearsal,
    neutral: Rehearsal,
    sites: list[Site],
    slopes: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Gain over root damage for many edits, each made at all the sites at once.

    From a site's states and a loss's gradient there, `slopes` gives [tokens, edits].
    """

    def summed(rehearsal: Rehearsal, loss: Loss) -> Tensor:
        found = (_gradients(rehearsal, minibatch, sites, loss) for minibatch in rehearsal)
        return torch.cat([torch.stack([slopes(*pair) for pair in each]).sum(0) for each in found])

    damage = summed(neutral, _likelihood_loss).square().sum(0)
    return -summed(examples, _ranking_loss).sum(0) / (damage + 0.01 * damage.mean() + 1e-12).sqrt()


@torch.enable_grad()
def _gradients(
    rehearsal: Rehearsal, minibatch: Minibatch, sites: list[Site], loss: Loss
) -> list[tuple[Tensor, Tensor]]:
    log_probs, watched = minibatch.watch(rehearsal.bench.runner, sites)
    gradients = watched.gradients(loss(minibatch, log_probs))
    return [(watched.states(site), gradients[site]) for site in sites]


def _ranking_loss(minibatch: Minibatch, log_probs: Tensor) -> Tensor:
    return terms(minibatch, log_probs).log_loss.sum()


def _likelihood_loss(_: Minibatch, log_probs: Tensor) -> Tensor:
    return -log_probs[:, 0].sum()


def _survey(
    rehearsal: Rehearsal,
    prototypes: Prototypes,
    loss: Loss,
    advance: Callable[[float], object],
) -> Survey:
    layers = list(next(iter(prototypes.values())))
    columns = defaultdict(list)
    joint_pull, token_pull = dict.fromkeys(layers, 0.0), dict.fromkeys(layers, 0.0)
    total, tokens = dict.fromkeys(layers, ONE * 0), 0
    for minibatch in rehearsal:
        pulls = _gradients(rehearsal, minibatch, list(map(Site, layers)), loss)
        for layer, (states, gradient) in zip(layers, pulls, strict=True):
            points = unit(states)
            # The gradient for a turn of one radian, which can only be along the sphere.
            pull = (gradient - dot(gradient, points) * points) * length(states)
            joint_pull[layer] += pull.sum(0).square().sum().item()
            token_pull[layer] += pull.square().sum().item()
            total[layer] = total[layer] + points.sum(0)
            for reading, targets in prototypes.items():
                turn = Rotation(targets[layer]).turn(states, ONE)
                columns[reading, layer].append(torch.cat([turn.cosine, dot(pull, turn.tangent)], 1))
        tokens += len(states)
        advance(1)
    return Survey(
        {key: Slopes(*torch.cat(parts).T) for key, parts in columns.items()},
        joint_pull,
        token_pull,
        {layer: vector.norm().item() / tokens for layer, vector in total.items()},
    )
