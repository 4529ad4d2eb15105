"""The constant additions, made at every position, whose effect is nearest to a steering's."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn

from spherical_steering import processes
from spherical_steering.data.rendering import Encoded
from spherical_steering.geometry.composed import Composed, Member
from spherical_steering.geometry.linear import Addition
from spherical_steering.geometry.operator import Operators
from spherical_steering.geometry.site import Site, last_untouched
from spherical_steering.learning.checkpoint import Checkpoint
from spherical_steering.learning.rehearsal import Bench, Memory, Minibatch, Rehearsal
from spherical_steering.learning.training import Lesson, shuffled_order, train
from spherical_steering.models.positions import Positions
from spherical_steering.models.runner import Runner

STEPS, SAMPLED_MINIBATCHES = 48, 4
# Of the size of the steering's own move, for each step.
RATE = 0.04


class Imitation(Lesson):
    """The original has the first channel of the strengths, and the additions the second."""

    def __init__(
        self,
        runner: Runner,
        original: Operators,
        positions: Positions,
        layers: Sequence[int],
        memory: Memory,
    ) -> None:
        super().__init__(steps=STEPS, warm_up_steps=4, checks=1)
        # Both must run over the same tokens, and 'newest' lays them out in a way of its own.
        where: Positions = "response" if positions == "newest" else positions
        self.bench, self.sites = Bench(runner, (where, "all"), memory), list(map(Site, layers))
        self.starts, self.original = [last_untouched([*original, *self.sites])], original
        self.vectors = nn.ParameterList(torch.zeros(runner.structure.width) for _ in layers)

    def fit(self, examples: Sequence[Encoded], seed: int) -> dict[int, Tensor]:
        """Least squares on the hidden states to start with, and then the KL of the outputs."""
        self.rehearsal = Rehearsal(self.bench, examples, self.starts)
        self.wanted: dict[int, Tensor] = {}
        self.order = shuffled_order(len(self.rehearsal), self.steps, seed)
        groups = [
            {"params": [vector], "lr": RATE * size / math.sqrt(len(vector))}
            for vector, size in zip(self.vectors, self._start(), strict=True)
        ]
        train(self.vectors, groups, self, Checkpoint())
        return {s.layer: v.detach() for s, v in zip(self.sites, self.vectors, strict=True)}

    def learn(self, step: int, memory: dict[str, float]) -> None:
        index = self.order[step]
        minibatch = self.rehearsal[index]
        if index not in self.wanted:
            self.wanted[index] = self._taught(minibatch)
        minibatch.divergence(self._learnt(minibatch), self.wanted[index]).mean().backward()

    @torch.no_grad()
    def distances(self, examples: Sequence[Encoded]) -> tuple[float, float]:
        """The KL from the original of the plain model and of the additions, for each token."""
        rows = []
        for each in Rehearsal(self.bench, examples, self.starts):
            wanted, tried = self._taught(each), (each.plain, self._learnt(each))
            rows.append(torch.stack([each.divergence(own, wanted) for own in tried], dim=1))
        plain, additions = torch.cat(rows).mean(0).tolist()
        return plain, additions

    @torch.no_grad()
    def _start(self) -> list[float]:
        """Sets each vector to its site's mean move, and returns how large such moves are."""
        plain, steered = self._streams({}), self._streams(self.original)
        below, sizes = torch.zeros(()), []
        for vector, before, after in zip(self.vectors, plain, steered, strict=True):
            # The stream carries what lower layers added, which their own vectors stand for.
            moves, below = after - before - below, after - before
            vector.copy_(moves.mean(0))
            sizes.append(moves.norm(dim=-1).mean().item())
        return sizes

    def _streams(self, operators: Operators) -> list[Tensor]:
        """What leaves each of the sites, at the tokens that the original steers."""
        edits, seen = self._edits(operators, 0), defaultdict(list)

        def keep(site: Site, hidden: Tensor, strengths: Tensor) -> Tensor:
            edited = edits[site](hidden, strengths) if site in edits else hidden
            seen[site].append(edited[strengths[..., 0] != 0].float().cpu())
            return edited

        for each in islice(self.rehearsal, SAMPLED_MINIBATCHES):
            each.run(self.bench.runner, {**edits, **{s: partial(keep, s) for s in self.sites}})
        return [processes.joined(seen[site]) for site in self.sites]

    @torch.no_grad()
    def _taught(self, minibatch: Minibatch) -> Tensor:
        return minibatch.run(self.bench.runner, self._edits(self.original, 0))

    def _learnt(self, minibatch: Minibatch) -> Tensor:
        pairs = zip(self.sites, self.vectors, strict=True)
        additions = {site: Addition(vector) for site, vector in pairs}
        return minibatch.run(self.bench.runner, self._edits(additions, 1))

    def _edits(self, operators: Operators, channel: int) -> Operators:
        part = slice(channel, channel + 1)
        edits = {site: Composed((Member(part, each),)) for site, each in operators.items()}
        return self.bench.runner.structure.placed(edits)
