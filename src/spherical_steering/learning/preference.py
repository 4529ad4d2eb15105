"""Direct preference optimisation, as the rivals use it on TruthfulQA."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from spherical_steering.learning.rehearsal import Minibatch

DPO_BETA = 0.5


def dpo_loss(minibatch: Minibatch, steered: Tensor) -> Tensor:
    """Over each prompt's pairs. The reference is the plain model, scored with the edit off."""
    counts = [len(each.answers) for each in minibatch.examples]
    change = (steered - minibatch.plain)[:, 0] * ~minibatch.endings
    sums = torch.zeros(sum(counts)).index_add(0, minibatch.answers, change)
    leads = [
        own[: each.positives, None] - own[None, each.positives :]
        for each, own in zip(minibatch.examples, sums.split(counts), strict=True)
    ]
    return -torch.stack([logsigmoid(DPO_BETA * lead).mean() for lead in leads]).mean()
