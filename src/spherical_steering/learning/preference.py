"""Direct preference optimisation, as the rivals use it on TruthfulQA."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from spherical_steering.data.rendering import Encoded
from spherical_steering.learning.rehearsal import Minibatch

DPO_BETA = 0.5


def first_pairs(examples: Sequence[Encoded]) -> list[Encoded]:
    """Each prompt with its first positive and its first negative."""
    return [
        replace(each, answers=[each.answers[0], each.answers[each.positives]], positives=1)
        for each in examples
    ]


def dpo_loss(minibatch: Minibatch, steered: Tensor) -> Tensor:
    """On such pairs. The reference is the plain model, which was scored with the edit off."""
    change = (steered - minibatch.plain)[:, 0] * ~minibatch.endings
    sums = torch.zeros(2 * len(minibatch.examples)).index_add(0, minibatch.answers, change)
    return -torch.nn.functional.logsigmoid(DPO_BETA * (sums[::2] - sums[1::2])).mean()
