"""Which tokens of a user's call are steered, and how strongly."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spherical_steering.errors import SteeringError, check_count, check_number, listed
from spherical_steering.models.positions import (
    BY_KIND,
    ENDLESS,
    Span,
    Where,
    channels,
    span,
    within,
)


@dataclass(frozen=True)
class Schedule:
    """Each tuple holds one entry for every row, or one for all of them."""

    strengths: tuple
    """An entry is a number, or a tuple with one for each channel."""
    positions: Where
    prompt_lengths: tuple[int, ...] | None = None

    @property
    def is_newest(self) -> bool:
        return "newest" in channels(self.positions)

    @property
    def needs_prompts(self) -> bool:
        return not {"all", *BY_KIND}.issuperset(channels(self.positions))

    @property
    def is_plain(self) -> bool:
        return not np.any(self.strengths)

    @property
    def first_in_history(self) -> float:
        """No column before this one enters a cache steered."""
        if self.is_newest or self.is_plain:
            return math.inf
        return min(0 if each.head else each.first - 1 for row in self.spans() for each in row)

    def spans(self) -> list[list[Span]]:
        """For each row, or for all of them, the span of each channel."""
        lengths = self.prompt_lengths or (1,)
        return [[span(each, length) for each in channels(self.positions)] for length in lengths]

    def for_rows(self, rows: int) -> "Schedule":
        lengths = self.prompt_lengths and per_row(self.prompt_lengths, rows, "prompt lengths")
        return Schedule(per_row(self.strengths, rows, "strengths"), self.positions, lengths)


def checked_lengths(prompt_lengths: Any) -> tuple[int, ...] | None:
    if prompt_lengths is None:
        return None
    return tuple(check_count("A prompt length", length) for length in listed(prompt_lengths))


def checked_strengths(strength: Any) -> tuple[float, ...]:
    return tuple(check_number("The strength", value) for value in listed(strength))


def per_row(values: tuple, rows: int, name: str) -> tuple:
    _check_rows(len(values), rows, name)
    return values * (rows // len(values))


class _Tensors:
    """A schedule in tensors of one entry to a row, so that one compiled graph serves them all."""

    def __init__(self, schedule: Schedule, device: torch.device) -> None:
        self.is_newest, self.device = schedule.is_newest, device
        strengths = torch.tensor(schedule.strengths, dtype=torch.float32, device=device)
        self.row_strengths = strengths.view(len(strengths), 1, -1)
        self.bounds = torch.tensor(schedule.spans(), device=device)[:, None].unbind(-1)
        # Past every prompt there is nothing to work out, which matters when a step is short.
        lasting = [each.last == ENDLESS for each in schedule.spans()[0]]
        self.decoding = self.row_strengths * strengths.new_tensor(lasting) if any(lasting) else None


class Generating(_Tensors):
    """The schedule of one `generate` call, by column of the padded batch."""

    def __init__(self, schedule: Schedule, mask: Tensor, device: torch.device) -> None:
        held = tuple(mask.sum(-1).tolist())
        schedule = schedule.for_rows(len(mask))
        lengths = schedule.prompt_lengths or held
        if any(length > real for length, real in zip(lengths, held, strict=True)):
            raise SteeringError(
                f"The prompt lengths {list(lengths)} exceed the tokens given, {list(held)}. "
                "Leave them out: generate knows where the prompts end."
            )
        self.schedule = replace(schedule, prompt_lengths=lengths)
        super().__init__(self.schedule, device)
        self.prompt_columns = mask.shape[1]
        ranks = mask.to(device).cumsum(-1)[..., None]
        self.padding = (ranks < 1).sum(1, keepdim=True)

        def columns_to(rank: Tensor) -> Tensor:
            """How many columns, from the row's first token on, have no higher rank."""
            columns = (ranks <= rank).sum(1, keepdim=True) - self.padding
            return torch.where(rank > ranks[:, -1:], ENDLESS, columns)

        head, first, last = self.bounds
        self.bounds = columns_to(head), columns_to(first - 1) + 1, columns_to(last)

    def strengths(self, rows: int, past: int | Tensor, tokens: int) -> Tensor | None:
        """[rows, tokens, channels] for the tokens that follow `past` cached ones, if any is."""
        strengths = self.decoding
        if not _is_decoding(past, tokens, self.prompt_columns):
            columns = torch.arange(1, tokens + 1, device=self.device)[:, None]
            steered = within(columns + past - self.padding, *self.bounds)
            if self.is_newest:
                steered = steered & (columns == tokens)
            strengths = steered * self.row_strengths
        if strengths is None or rows == len(strengths):
            return strengths
        # Beams and extra samples repeat each row consecutively.
        return strengths.repeat_interleave(rows // len(strengths), dim=0)


class Forwarding(_Tensors):
    """The schedule of forward passes outside `generate`."""

    def __init__(self, schedule: Schedule, device: torch.device) -> None:
        super().__init__(schedule, device)
        self.needs_prompts = schedule.needs_prompts
        unknown = math.inf if self.needs_prompts else 0
        self.prompt_columns = max(schedule.prompt_lengths or [unknown])

    def strengths(
        self, rows: int, past: int | Tensor, tokens: int, mask: Any, position_ids: Tensor | None
    ) -> Tensor | None:
        """[rows, tokens, channels] for the tokens that follow `past` cached ones, if any is."""
        _check_rows(len(self.row_strengths), rows, "strengths")
        _check_rows(len(self.bounds[0]), rows, "prompt lengths")
        if mask is None and _is_decoding(past, tokens, self.prompt_columns):
            return self.decoding
        if self.prompt_columns == math.inf:
            raise SteeringError(
                "A forward pass does not say where its prompt ends. Pass prompt_lengths= to "
                "steer (each row's prompt tokens, without padding), or positions='all'."
            )
        # A token's rank counts the real tokens up to and including itself. Padding has none.
        rank = torch.arange(1, tokens + 1, device=self.device).expand(rows, -1) + past
        if isinstance(mask, Tensor) and mask.ndim == 2:
            rank = (mask.cumsum(-1) * mask.bool())[:, -tokens:].to(self.device)
        elif mask is not None and position_ids is not None and position_ids.ndim == 2:
            rank = position_ids.to(self.device).expand(rows, -1) + 1
        elif mask is not None and self.needs_prompts:
            raise SteeringError("A 4D attention mask hides the padding. Pass position_ids too.")
        steered = within(rank[..., None], *self.bounds)
        if self.is_newest:
            steered = steered & (rank == rank.amax(-1, keepdim=True))[..., None]
        return steered * self.row_strengths


def _is_decoding(past: int | Tensor, tokens: int, prompt_columns: float) -> bool:
    return tokens == 1 and isinstance(past, int) and past >= prompt_columns


def _check_rows(count: int, rows: int, name: str) -> None:
    if count not in (1, rows):
        raise SteeringError(f"There are {count} {name} for {rows} rows. Give one, or one a row.")
