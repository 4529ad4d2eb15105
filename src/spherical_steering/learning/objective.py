"""What a steering is asked to do to the scores of an example's answers."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from spherical_steering.geometry.operator import Operators
from spherical_steering.learning.rehearsal import Minibatch, Rehearsal

# Summed scores grow with length, so they are divided by a fifth of the mean answer's tokens.
TOKENS_PER_TEMPERATURE = 5
# The share of the weight that goes to the best answer; the rest is spread over all positives.
BEST_SHARE = 0.8
# Ranking alone can be won by making every answer unlikely. These two keep the text sound.
LIKELIHOOD_WEIGHT = 0.5
DIVERGENCE_WEIGHT = 0.3
# What is taken from a negative's first token goes to the model's next choice, which may be no
# answer at all. That token decides what is written, so the positives' counts extra.
OPENING_WEIGHT = 0.4
# The cheapest way to sink "The capital is Paris" below a politer answer is to forget Paris.
# A token that both sides agree on is guarded, as far as the plain model knew it.
CONTENT_WEIGHT = 1.0


class Terms(NamedTuple):
    """One value of each for every example."""

    log_loss: Tensor
    """Of each positive against all the negatives, by summed score."""
    errors: Tensor
    """The same as a probability, which one wild example cannot swamp."""
    normalised_errors: Tensor
    surprise: Tensor
    """The positives' negative log-likelihood for each token, their ending included."""


def terms(minibatch: Minibatch, steered: Tensor) -> Terms:
    counts = [len(example.answers) for example in minibatch.examples]
    # For each answer, the log-probability of its text, of its ending and of its opening token.
    endings = minibatch.endings
    parts = steered[:, :1] * torch.stack([~endings, endings, minibatch.openings], dim=1)
    sums = torch.zeros(sum(counts), 3).index_add(0, minibatch.answers, parts)
    rows = []
    for example, own in zip(minibatch.examples, sums.split(counts), strict=True):
        wanted, scores = example.positives, own[:, 0]
        lengths = torch.tensor([len(answer) for answer in example.answers], dtype=torch.float32)
        weights = torch.full((wanted,), (1 - BEST_SHARE) / wanted)
        weights[0] += BEST_SHARE
        surprise = -(own[:, :2].sum(-1) / (lengths + 1) + OPENING_WEIGHT * own[:, 2])[:wanted]
        both = torch.stack([scores, scores / lengths * lengths.mean()])
        both = both / (lengths.mean() / TOKENS_PER_TEMPERATURE).clamp_min(1)
        behind = both[:, wanted:].logsumexp(-1, keepdim=True) - both[:, :wanted]
        log_loss = torch.nn.functional.softplus(behind[0])
        rows.append(torch.stack([log_loss, *behind.sigmoid(), surprise]) @ weights)
    return Terms(*torch.stack(rows, dim=1))


def training_loss(minibatch: Minibatch, steered: Tensor) -> Tensor:
    own = terms(minibatch, steered)
    ranking = (own.log_loss + LIKELIHOOD_WEIGHT * own.surprise).mean()
    before, after = minibatch.plain[minibatch.content, 0], steered[minibatch.content, 0]
    forgotten = before.exp() @ (before - after).relu()
    ranking = ranking + CONTENT_WEIGHT * forgotten / len(minibatch.examples)
    return ranking + DIVERGENCE_WEIGHT * minibatch.divergence(steered).mean()


def ranking_error(own: Terms) -> Tensor:
    """A gain from answer length alone earns half of the credit."""
    return (own.errors + own.normalised_errors) / 2


def overall_error(own: Terms) -> Tensor:
    """Once the ranking is won, only the positives' likelihood tells sound text from broken."""
    return ranking_error(own) + LIKELIHOOD_WEIGHT * own.surprise


@torch.no_grad()
def errors(
    rehearsal: Rehearsal,
    operators: Operators,
    error: Callable[[Terms], Tensor] = overall_error,
    parts: range | None = None,
) -> Tensor:
    """What choices are made by: the error on each example of some minibatches, or of all."""
    runner = rehearsal.bench.runner
    edits = runner.structure.placed(operators)
    minibatches = rehearsal if parts is None else (rehearsal[index] for index in parts)
    return torch.cat([error(terms(each, each.run(runner, edits))) for each in minibatches])
