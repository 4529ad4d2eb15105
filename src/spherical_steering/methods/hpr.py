"""`hpr`: Householder Pseudo-Rotation (Pham and Nguyen), trained on cached activations."""

import math
from collections.abc import Callable
from itertools import pairwise, product

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from spherical_steering.errors import SteeringError
from spherical_steering.geometry.householder import PseudoRotation, predicted_angle
from spherical_steering.geometry.site import Site
from spherical_steering.geometry.sphere import dot, unit
from spherical_steering.learning.activations import States
from spherical_steering.learning.candidates import Candidate
from spherical_steering.learning.checkpoint import Checkpoint
from spherical_steering.learning.study import QUICK_STEPS, Study
from spherical_steering.learning.training import Lesson, shuffled_order, train
from spherical_steering.methods.method import Method

LAYERS = (5, 3, 1)
RATE, EPOCHS, FEWEST_STEPS, WARM_UP_SHARE = 5e-4, 5, 300, 0.05
# About the tokens of the source's 16 pairs of answers.
BATCH_PAIRS = 128
MOST_PAIRS, VALIDATION_EVERY = 16_000, 5
IDENTICAL_SHARE = 0.75


class HPR(Method):
    """`scale` is the share of the predicted angle that is turned.

    A probe and its angle network share no parameter, so only the kept layers' networks are trained.
    """

    name = "hpr"
    trained = True
    reads = ("tokens",)

    def fit(self, study: Study) -> Candidate:
        pairs = _token_pairs(study.token_states(study.layers[0]), study.seed)
        probes = {layer: _probe(study, _Pairs(study, layer, pairs)) for layer in study.layers}
        ranked = sorted(probes, key=lambda layer: probes[layer][0])
        counts = [len(ranked)] if study.given_layers else [min(n, len(ranked)) for n in LAYERS]
        operators = {
            layer: PseudoRotation(probes[layer][1], *_angles(study, _Pairs(study, layer, pairs)))
            for layer in ranked[: counts[0]]
        }
        return study.best(
            (
                Candidate({Site(n): operators[n] for n in layers}, {"layers": sorted(layers)})
                for layers in (ranked[:count] for count in dict.fromkeys(counts))
            ),
            tries=4,
        )


class _Pairs:
    """One layer's states, paired by position between a prompt's positives and negatives."""

    def __init__(self, study: Study, layer: int, pairs: Tensor) -> None:
        states = study.token_states(layer)
        # The source's rate suits coordinates of about one. The factor is folded into the weights.
        self.factor = 1 / states.values.square().mean(-1).median().sqrt().clamp_min(1e-9)
        self.values = states.values * self.factor
        equal = (self.values[pairs[:, 0]] == self.values[pairs[:, 1]]).float().mean(-1)
        pairs = pairs[equal < IDENTICAL_SHARE]
        if not len(pairs):
            raise SteeringError("The answers differ only in length, which leaves hpr no pairs.")
        held = states.example[pairs[:, 0]] % VALIDATION_EVERY == VALIDATION_EVERY - 1
        self.training = pairs if held.all() else pairs[~held]
        self.validation = pairs[held] if held.any() else pairs


class _OnPairs(Lesson):
    """`losses` takes [pairs, 2, width], the positive first, and gives a value for each pair."""

    def __init__(self, study: Study, pairs: _Pairs, losses: Callable[[Tensor], Tensor]) -> None:
        self.batches = pairs.training.split(BATCH_PAIRS)
        steps = QUICK_STEPS if study.quick else max(EPOCHS * len(self.batches), FEWEST_STEPS)
        super().__init__(steps=steps, warm_up_steps=math.ceil(WARM_UP_SHARE * steps), checks=EPOCHS)
        self.pairs, self.losses = pairs, losses
        self.order = shuffled_order(len(self.batches), steps, study.seed)

    def learn(self, step: int, memory: dict[str, float]) -> None:
        self.losses(self.pairs.values[self.batches[self.order[step]]]).mean().backward()

    def errors(self) -> Tensor:
        return self.losses(self.pairs.values[self.pairs.validation])[:, None]


def _token_pairs(states: States, seed: int) -> Tensor:
    """[pairs, 2] rows of a positive and a negative at one position, up to the shorter answer."""
    _, lengths = states.answer.unique_consecutive(return_counts=True)
    sides: dict[int, tuple[list, list]] = {}
    for rows in torch.arange(len(states.answer)).split(lengths.tolist()):
        own = sides.setdefault(int(states.example[rows[0]]), ([], []))
        own[not states.wanted[rows[0]]].append(rows)
    pairs = torch.cat(
        [
            torch.stack([wanted[: len(unwanted)], unwanted[: len(wanted)]], dim=1)
            for own in sides.values()
            for wanted, unwanted in product(*own)
        ]
    )
    return pairs[torch.randperm(len(pairs), generator=_generator(seed))[:MOST_PAIRS]]


def _probe(study: Study, pairs: _Pairs) -> tuple[float, Tensor]:
    """The validation error of a logistic probe without a bias, and its direction."""
    weights = nn.ParameterList([torch.zeros(study.structure.width)])
    labels = torch.tensor([1.0, 0.0])

    def losses(states: Tensor) -> Tensor:
        logits = states @ weights[0]
        return cross_entropy(logits, labels.expand_as(logits), reduction="none").mean(-1)

    _train(study, weights, pairs, losses)
    says = pairs.values[pairs.validation] @ weights[0].detach() > 0
    return (says != labels).float().mean().item(), unit(weights[0].detach())


def _angles(study: Study, pairs: _Pairs) -> list[Tensor]:
    """The network that predicts a negative's angle to its positive, and zero for a positive."""
    width, generator = study.structure.width, _generator(study.seed)
    layers = nn.ParameterList(
        (2 * torch.rand(outputs, inputs + 1, generator=generator) - 1) / math.sqrt(inputs)
        for inputs, outputs in pairwise([*(max(width // 2**n, 1) for n in range(4)), 1])
    )

    def losses(states: Tensor) -> Tensor:
        between = dot(*unit(states).unbind(1)).clamp(-1, 1).acos()
        targets = torch.cat([torch.zeros_like(between), between], dim=1)
        return (predicted_angle(states, list(layers))[..., 0] - targets).square().mean(-1)

    _train(study, layers, pairs, losses)
    first, *rest = (layer.detach() for layer in layers)
    return [torch.cat([first[:, :-1] * pairs.factor, first[:, -1:]], dim=1), *rest]


def _train(study: Study, parameters: nn.Module, pairs: _Pairs, losses: Callable) -> None:
    groups = [{"params": parameters.parameters(), "lr": RATE}]
    train(parameters, groups, _OnPairs(study, pairs, losses), Checkpoint())


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)
