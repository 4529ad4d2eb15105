"""Examples that are run many times under changing operators.

The plain model runs each once. After that only the steered tokens run, and only through the
blocks above the lowest edit.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from spherical_steering import processes
from spherical_steering.data.rendering import Encoded
from spherical_steering.geometry.operator import Operators
from spherical_steering.geometry.site import Site
from spherical_steering.models.likelihood import log_probs
from spherical_steering.models.paths import scoring_paths
from spherical_steering.models.positions import Where
from spherical_steering.models.runner import Edits, Fork, Runner

# The plain model's distribution is kept as its likeliest tokens and one bucket for the rest.
LIKELIEST = 32
# A minibatch is full at this many answer tokens, examples, or tokens in all.
MINIBATCH = (176, 8, 1024)
# Stands for the stop token until the plain model has shown which of its stop tokens it prefers.
ENDING = -1


@dataclass
class Memory:
    """What is left for cached activations."""

    free_bytes: int


@dataclass(frozen=True)
class Bench:
    """A model, and where it is steered."""

    runner: Runner
    positions: Where
    memory: Memory


@dataclass(frozen=True)
class Minibatch:
    examples: Sequence[Encoded]
    forks: list[Fork]
    """Of this process's share. What follows `tokens` has a row for every process's reads."""
    tokens: list[Tensor]
    """For each fork, [reads, 1 + LIKELIEST]: the answer's own token, then the likeliest ones."""
    plain: Tensor
    """The plain model's log-probabilities of those tokens."""
    answers: Tensor
    targets: Tensor

    @property
    def endings(self) -> Tensor:
        """Which reads are of the stop token after a positive, and so no part of its score."""
        return self.targets == ENDING

    @property
    def openings(self) -> Tensor:
        """Which reads are of the token that their answer opens with."""
        firsts = torch.tensor([answer[0] for each in self.examples for answer in each.answers])
        return self.targets == firsts[self.answers]

    @property
    def content(self) -> Tensor:
        """Which reads are of a token that both sides agree on."""
        agreed = [each.content for each in self.examples for _ in each.answers]
        pairs = zip(self.targets.tolist(), self.answers.tolist(), strict=True)
        return torch.tensor([target in agreed[answer] for target, answer in pairs])

    def run(self, runner: Runner, edits: Edits) -> Tensor:
        """What `plain` holds, under these edits."""
        pairs = zip(self.forks, self.tokens, strict=True)
        return processes.joined(
            [log_probs(runner.rerun(fork, edits), tokens) for fork, tokens in pairs]
        )

    def watch(self, runner: Runner, sites: Sequence[Site]) -> tuple[Tensor, "Watched"]:
        """A plain run that leaves the states at each site open to gradients."""
        watched = Watched({site: [] for site in sites}, [])

        def keep(site: Site, hidden: Tensor, strengths: Tensor) -> Tensor:
            if not hidden.requires_grad:
                hidden = hidden.detach().requires_grad_(torch.is_grad_enabled())
            watched.outputs[site].append(hidden)
            if site == sites[0]:
                watched.steered.append(strengths[..., 0] != 0)
            return hidden

        return self.run(runner, {site: partial(keep, site) for site in sites}), watched

    def divergence(self, steered: Tensor, wanted: Tensor | None = None) -> Tensor:
        """Each token's KL from the plain model, or from `wanted`. It is a little low, for ignoring
        the bucket's inside."""
        plain = _with_bucket((self.plain if wanted is None else wanted)[:, 1:])
        steered = _with_bucket(steered[:, 1:])
        return (plain.exp() * (plain - steered)).sum(-1)


@dataclass(frozen=True)
class Watched:
    outputs: dict[Site, list[Tensor]]
    steered: list[Tensor]

    def states(self, site: Site) -> Tensor:
        """[tokens, width] at the positions that a steering would edit."""
        return self._steered(self.outputs[site]).detach()

    def gradients(self, loss: Tensor) -> dict[Site, Tensor]:
        """The same for the gradient of a loss, at every site from one backward pass."""
        outputs = [hidden for each in self.outputs.values() for hidden in each]
        flat = iter(torch.autograd.grad(loss / processes.count(), outputs) if outputs else ())
        return {site: self._steered([next(flat) for _ in self.steered]) for site in self.outputs}

    def _steered(self, tensors: list[Tensor]) -> Tensor:
        pairs = zip(tensors, self.steered, strict=True)
        return processes.joined(
            [tensor[mask.to(tensor.device)].float().cpu() for tensor, mask in pairs]
        )


class Rehearsal:
    """Minibatches, each prepared on first use and kept while the bench has memory for it.

    Edits must all come after one of the blocks `layers`, of which -1 is before the first.
    """

    def __init__(
        self,
        bench: Bench,
        examples: Sequence[Encoded],
        layers: Collection[int],
        one_each: bool = False,
    ) -> None:
        self.bench, self.layers = bench, layers
        self._parts = [[example] for example in examples] if one_each else _minibatches(examples)
        self._kept: dict[int, Minibatch] = {}
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Iterator[Minibatch]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Minibatch:
        if index in self._kept:
            return self._kept[index]
        minibatch = self._prepare(self._parts[index])
        size = minibatch.plain.nbytes * 3 + sum(fork.nbytes for fork in minibatch.forks)
        if all(processes.gathered(size <= self.bench.memory.free_bytes)):
            self._kept[index] = minibatch
            self._bytes += size
            self.bench.memory.free_bytes -= size
        return minibatch

    @torch.no_grad()
    def divergence(self, operators: Operators, count: int | None = None) -> float:
        """The mean KL from the plain model for each token of the first `count` minibatches."""
        runner = self.bench.runner
        edits = runner.structure.placed(operators)
        parts = [each.divergence(each.run(runner, edits)) for each in islice(self, count)]
        return torch.cat(parts).mean().item()

    def __del__(self) -> None:
        self.bench.memory.free_bytes += self._bytes

    @torch.no_grad()
    def _prepare(self, examples: Sequence[Encoded]) -> Minibatch:
        runner = self.bench.runner
        stops = torch.tensor(runner.structure.stop_tokens({}))
        ended = [_ended(example) for example in examples] if len(stops) else examples
        paths = scoring_paths(ended, runner.order(ended), self.bench.positions)
        forks, tokens, plain = [], [], []
        for done, fork in runner.fork(runner.pack(paths, sum(MINIBATCH)), self.layers):
            assert done.logits is not None
            likeliest = done.logits.topk(min(LIKELIEST, done.logits.shape[-1])).indices.cpu()
            targets = done.batch.targets
            if len(stops):
                likeliest_stop = stops[done.logits[:, stops].argmax(-1).cpu()]
                targets = torch.where(targets == ENDING, likeliest_stop[done.rows], targets)
            forks.append(fork)
            tokens.append(torch.cat([targets[:, None], likeliest[done.rows]], dim=1))
            plain.append(log_probs(done, tokens[-1]))
        answers, wanted = [f.batch.answers for f in forks], [f.batch.targets for f in forks]
        return Minibatch(examples, forks, tokens, *map(processes.joined, (plain, answers, wanted)))


def _ended(example: Encoded) -> Encoded:
    """A steering that is never shown how wanted answers end goes on repeating them."""
    wanted, unwanted = example.wanted, example.unwanted
    if not example.ends:
        return example
    return replace(
        example, answers=[np.append(each, np.int32(ENDING)) for each in wanted] + unwanted
    )


def _minibatches(examples: Sequence[Encoded]) -> list[list[Encoded]]:
    parts: list[list[Encoded]] = []
    load = MINIBATCH
    for example in examples:
        if any(used >= limit for used, limit in zip(load, MINIBATCH, strict=True)):
            parts.append([])
            load = (0, 0, 0)
        parts[-1].append(example)
        answers = example.answer_tokens
        load = (load[0] + answers, load[1] + 1, load[2] + answers + len(example.prompt))
    return parts


def _with_bucket(log_probs: Tensor) -> Tensor:
    rest = (1 - log_probs.exp().sum(-1, keepdim=True)).clamp_min(1e-5)
    return torch.cat([log_probs, rest.log()], dim=-1)
