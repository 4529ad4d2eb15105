"""How well wanted answers rank, and how sure we are that it changed."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import softmax, stdtrit
from torch import Tensor

from spherical_steering.data.rendering import Encoded
from spherical_steering.steering.report import Change, Ranking

METRICS = ("pairs", "mc1", "mc2", "mc3")
PAIRS = np.s_[:, 0, 0]
"""Picks the pairs won by summed score from a table of `metrics`."""


def metrics(examples: Sequence[Encoded], sums: Tensor) -> NDArray:
    """[examples, 2, METRICS], by summed and then by mean log-probability. A tie is a loss."""
    rows = []
    for example, own in zip(examples, sums.split([len(e.answers) for e in examples]), strict=True):
        summed = own.numpy()
        means = summed / [len(answer) for answer in example.answers]
        rows.append([_metrics(scores, example.positives) for scores in (summed, means)])
    return np.array(rows).reshape(-1, 2, len(METRICS))


def ranking(plain: NDArray, steered: NDArray, groups: ArrayLike | None = None) -> Ranking:
    """From two [examples, METRICS] tables."""
    return Ranking(
        **{name: change(plain[:, i], steered[:, i], groups) for i, name in enumerate(METRICS)}
    )


def change(
    plain: ArrayLike,
    steered: ArrayLike,
    groups: ArrayLike | None = None,
    scale: float = 1.0,
    among: int = 1,
) -> Change:
    """A paired t interval in which examples of one group count as one observation.

    Half an observation at each end of the `scale` is added to the spread. Without it, a few
    prompts that all happen to agree would give an interval of no width. It is widened so that
    it and others, `among` in all, hold together (Bonferroni).
    """
    before, after = np.asarray(plain, float), np.asarray(steered, float)
    differences = after - before
    gain = differences.mean()
    labels = np.arange(len(before)) if groups is None else np.unique(groups, return_inverse=True)[1]
    residuals = np.bincount(labels, differences - gain) * (labels.max() + 1) / len(before)
    count = len(residuals)
    freedom = max(count - 1, 1)
    quantile = stdtrit(freedom, 1 - 0.025 / among)
    margin = quantile * np.sqrt((residuals @ residuals + scale**2) / freedom / count)
    return Change(
        plain=before.mean(),
        steered=after.mean(),
        low=max(gain - margin, -scale),
        high=min(gain + margin, scale),
    )


def _metrics(scores: NDArray, positives: int) -> list[float]:
    wins = scores[:positives, None] > scores[None, positives:]
    return [wins.mean(), wins[0].all(), softmax(scores)[:positives].sum(), wins.all(1).mean()]
