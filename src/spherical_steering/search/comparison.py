"""What `compare` finds."""

import json
from dataclasses import dataclass

from pydantic import Field, JsonValue

from spherical_steering.steering.record import Record
from spherical_steering.steering.report import Basis, Ranking
from spherical_steering.steering.steering import Steering


class Gain(Record):
    """On the held-out prompts, against the plain model."""

    summed: Ranking
    normalised: Ranking
    behind: Ranking
    """The winner against this one, by summed score."""


class Cost(Record):
    kl: float
    perplexity_ratio: float
    fit_seconds: float
    """Without the work that the methods share, and without a verdict."""
    file_bytes: int
    decoding: float
    """The extra share of time for a step at batch one."""


class Row(Record):
    method: str
    gain: Gain | None = None
    cost: Cost | None = None
    layers: list[int] = Field(default_factory=list)
    settings: dict[str, JsonValue] = Field(default_factory=dict)
    selection_error: float | None = None
    """What the winner is chosen by. The held-out prompts have no part in it."""
    error: str | None = None
    """Why the method could not be fitted."""


class Table(Record):
    model: str
    basis: Basis
    prompts: int
    budget: float
    shared_seconds: float
    prompting: Row | None
    rows: list[Row]
    winner: str


@dataclass(frozen=True)
class Comparison:
    table: Table
    steerings: dict[str, Steering]
    """Only the winner's has a report."""

    @property
    def winner(self) -> Steering:
        return self.steerings[self.table.winner]

    def to_json(self) -> str:
        """The table, and the winner's report."""
        report = self.winner.report and self.winner.report.model_dump()
        return json.dumps(self.table.model_dump() | {"report": report}, indent=2)
