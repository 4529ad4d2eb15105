"""What the plain model computes on the examples' answers, at many sites from one pass."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from spherical_steering import processes
from spherical_steering.data.rendering import Encoded
from spherical_steering.errors import SteeringError
from spherical_steering.geometry.site import Kind, Site
from spherical_steering.geometry.sphere import unit
from spherical_steering.models.paths import reading_paths
from spherical_steering.models.runner import Runner
from spherical_steering.models.sites import width_at
from spherical_steering.progress import progress

Reading = Literal["last", "mean", "choice"]
"""An answer's last token, its mean, or the token where it parts from the other side's answer."""
READINGS: tuple[Reading, ...] = get_args(Reading)


class States(NamedTuple):
    """Hidden states at one site, a row for each, in the order of the examples."""

    values: Tensor
    wanted: Tensor
    """Whether the row is a positive's."""
    example: Tensor
    answer: Tensor

    @property
    def positives(self) -> Tensor:
        return self.values[self.wanted]

    @property
    def negatives(self) -> Tensor:
        return self.values[~self.wanted]

    @property
    def gaps(self) -> Tensor:
        """For each example, the mean of its positives less that of its negatives."""
        sides = 2 * self.example + self.wanted
        signed = (
            self.values * (torch.where(self.wanted, 1.0, -1.0) / sides.bincount()[sides])[:, None]
        )
        sums = signed.new_zeros(int(self.example.max()) + 1, signed.shape[-1])
        return sums.index_add_(0, self.example, signed)


class _Sample:
    """Some tokens of the first examples, kept in the model's own dtype."""

    def __init__(self, answers: Tensor, chosen: Tensor, owners: Tensor, most: int) -> None:
        """`answers` and `chosen` have an entry for each token, and `owners` for each answer."""
        counts = torch.bincount(owners[answers[chosen]]).cumsum(0)
        examples = max(int((counts <= most).sum()), 1) if most else 0
        self.chosen = chosen & (owners[answers] < examples)
        self.rows, self.answers = self.chosen.cumsum(0) - 1, answers[self.chosen]
        self.values: dict[Site, Tensor] = {}

    def add(self, site: Site, tokens: Tensor, read: Tensor) -> None:
        if site not in self.values:
            self.values[site] = read.new_zeros(len(self.answers), read.shape[-1])
        chosen = self.chosen[tokens]
        self.values[site][self.rows[tokens[chosen]]] = read[chosen]

    def add_up(self) -> None:
        """Each process has filled its own rows. One with no share has to learn the shapes."""
        shapes = {site: (each.shape, each.dtype) for site, each in self.values.items()}
        for site, (shape, dtype) in max(processes.gathered(shapes), key=len).items():
            if site not in self.values:
                self.values[site] = torch.zeros(shape, dtype=dtype)
        processes.add_up(self.values[site] for site in sorted(self.values))


@dataclass(frozen=True)
class Activations:
    gaps: dict[Site, Tensor]
    """[readings, width]: the mean of the positives less that of the negatives."""
    last: _Sample
    every: _Sample
    wanted: Tensor
    owners: Tensor

    def gap(self, site: Site, reading: Reading) -> Tensor:
        gap = self.gaps[site][READINGS.index(reading)]
        if gap.norm() < 1e-9:
            raise SteeringError(
                f"At layer {site.layer} the positives and the negatives have identical means, so "
                "there is no direction between them. Use another layer, or other answers."
            )
        return gap.float()

    def states(self, site: Site, every_token: bool = False) -> States:
        """In float32, at each answer's last token or at every one."""
        sample = self.every if every_token else self.last
        answers = sample.answers
        return States(
            sample.values[site].float(), self.wanted[answers], self.owners[answers], answers
        )


@torch.no_grad()
def read_activations(
    runner: Runner,
    examples: Sequence[Encoded],
    sites: Collection[Site],
    kept_answers: int = 0,
    kept_tokens: int = 0,
    tokens_at: Kind = "block",
    on_sphere: bool = False,
) -> Activations:
    """Means are over all the examples. Single states are kept only up to the given counts, so
    memory does not grow with the examples. Those of every token are kept at one kind of site.

    `on_sphere` scales each state to length one. With only positives, the gap is their mean.
    """
    wanted = torch.tensor([i < e.positives for e in examples for i in range(len(e.answers))])
    owners = torch.repeat_interleave(torch.tensor([len(each.answers) for each in examples]))
    lengths = torch.tensor([len(answer) for each in examples for answer in each.answers])
    choices = torch.tensor([at for each in examples for at in _choices(each)])
    weights = torch.where(wanted, 1 / wanted.sum().double(), -1 / (~wanted).sum().double())
    firsts, answers = lengths.cumsum(0) - lengths, torch.repeat_interleave(lengths)
    offsets = torch.arange(len(answers)) - firsts[answers]
    spans = torch.arange(len(answers)).split(lengths.tolist())
    is_last = offsets == lengths[answers] - 1
    shares = torch.stack([is_last, 1 / lengths[answers].double(), offsets == choices[answers]])
    shares *= weights[answers]
    last = _Sample(answers, is_last, owners, kept_answers)
    every = _Sample(answers, torch.ones_like(is_last), owners, kept_tokens)
    gaps = {s: shares.new_zeros(len(READINGS), width_at(runner.structure, s)) for s in sites}
    batches = runner.pack(reading_paths(examples, runner.order(examples)))
    with progress("Reading examples", len(answers)) as advance:
        for done in runner.run(batches, record=gaps.keys(), logits=False):
            # A batch holds whole answers, each in one run of reads.
            own = done.batch.answers.unique_consecutive().tolist()
            tokens = torch.cat([spans[answer] for answer in own])
            for site, hidden in done.hidden.items():
                read = hidden.flatten(0, 1)[done.batch.reads].cpu()
                read = unit(read.float()) if on_sphere else read
                gaps[site] += shares[:, tokens] @ read.double()
                last.add(site, tokens, read)
                if site.kind == tokens_at:
                    every.add(site, tokens, read)
            advance(len(tokens))
    processes.add_up(gaps[site] for site in sorted(gaps))
    last.add_up()
    every.add_up()
    for site, gap in gaps.items():
        if not gap.isfinite().all():
            raise SteeringError(
                f"The hidden states of layer {site.layer} are not finite. Load the model in "
                "bfloat16 or float32, and check its weights."
            )
    return Activations(gaps, last, every, wanted, owners)


def _choices(example: Encoded) -> list[int]:
    """Where each answer first differs from the other side's first: the letter of "(A)"."""
    wanted, unwanted = example.wanted, example.unwanted
    choices = []
    for index, answer in enumerate(example.answers):
        other = [*(unwanted if index < len(wanted) else wanted), answer][0][: len(answer)]
        differ = np.flatnonzero(answer[: len(other)] != other)
        choices.append(int(differ[0]) if len(differ) else min(len(other), len(answer) - 1))
    return choices
