"""How far a steering moves the model on text that it should leave alone."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spherical_steering import processes
from spherical_steering.data.rendering import Encoded, answer_tokens
from spherical_steering.geometry.operator import Operators
from spherical_steering.geometry.site import last_untouched
from spherical_steering.learning.rehearsal import Bench, Memory
from spherical_steering.models.likelihood import slices, target_log_probs
from spherical_steering.models.paths import scoring_paths
from spherical_steering.models.positions import Where
from spherical_steering.models.runner import Fork, Pass, Runner
from spherical_steering.progress import progress

# Damage is measured on other text than it was tuned on, so it may run somewhat over.
OVER_BUDGET, FAR_OVER_BUDGET = 1.3, 2.0


@dataclass(frozen=True)
class Harm:
    kl: float
    perplexity_ratio: float


class Gauge:
    """Measures damage from the raw logits over the whole vocabulary.

    The plain model's logits are kept for later measures, while there is `memory` for them all.
    """

    def __init__(self, bench: Bench, passages: Sequence[Encoded], starts: Collection[int]) -> None:
        self.bench, self.passages, self.starts = bench, passages, starts
        self._order = bench.runner.order(passages)
        self._kept: list[tuple[Pass, Fork]] = []
        self._bytes = 0

    @torch.no_grad()
    def measure(self, operators: Operators, strengths: Sequence[float] = (1.0,)) -> list[Harm]:
        runner, tokens = self.bench.runner, answer_tokens(self.passages)
        edits = runner.structure.placed(operators)
        totals = torch.zeros(len(strengths), 2, dtype=torch.float64)
        with progress("Measuring damage", tokens) as advance:
            for plain, fork in self._kept or self._plain_passes():
                likelihood = target_log_probs(plain).sum()
                for total, strength in zip(totals, strengths, strict=True):
                    steered = runner.rerun(fork.at_strength(strength), edits)
                    total[0] += _divergence(plain, steered).sum()
                    total[1] += likelihood - target_log_probs(steered).sum()
                advance(len(plain.batch.reads))
        processes.add_up([totals])
        means = (totals / tokens).tolist()
        return [Harm(max(kl, 0.0), math.exp(min(loss, 700))) for kl, loss in means]

    def __del__(self) -> None:
        self.bench.memory.free_bytes += self._bytes

    def _plain_passes(self) -> Iterator[tuple[Pass, Fork]]:
        runner, memory, size = self.bench.runner, self.bench.memory, 0
        passes: list[tuple[Pass, Fork]] = []
        paths = scoring_paths(self.passages, self._order, self.bench.positions)
        for plain, fork in runner.fork(runner.pack(paths), self.starts):
            assert plain.logits is not None
            plain.hidden, plain.kept = {}, {}
            size += plain.logits.nbytes + fork.nbytes
            passes = [*passes, (plain, fork)] if size <= memory.free_bytes else []
            yield plain, fork
        if passes:
            self._kept, self._bytes = passes, size
            memory.free_bytes -= size


def measure_damage(
    runner: Runner,
    passages: Sequence[Encoded],
    operators: Operators,
    positions: Where,
    strengths: Sequence[float] = (1.0,),
) -> list[Harm]:
    """Once, for each strength."""
    gauge = Gauge(Bench(runner, positions, Memory(0)), passages, [last_untouched(operators)])
    return gauge.measure(operators, strengths)


def _divergence(plain: Pass, steered: Pass) -> Tensor:
    assert plain.logits is not None
    assert steered.logits is not None
    rows = []
    for before, after in zip(slices(plain.logits), slices(steered.logits), strict=True):
        before, after = before.float().log_softmax(-1), after.float().log_softmax(-1)
        # A token that the model rules out in both gives 0 * nan.
        rows.append((before.exp() * (before - after)).nansum(-1))
    return torch.cat(rows).cpu()[plain.rows]
