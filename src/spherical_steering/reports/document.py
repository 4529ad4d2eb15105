"""What a page holds, apart from how it is drawn. The terminal shows the same tables."""

from pydantic import Field

from spherical_steering.steering.record import Record
from spherical_steering.steering.report import Change, Report


class Point(Record):
    x: float
    y: float
    low: float | None = None
    high: float | None = None
    label: str = ""

    @classmethod
    def gain(cls, x: float, change: Change, label: str = "") -> "Point":
        return cls(
            x=x, y=100 * change.gain, low=100 * change.low, high=100 * change.high, label=label
        )


class Chart(Record):
    name: str
    """The stem of its file."""
    x_label: str = ""
    y_label: str
    series: dict[str, list[Point]]
    style: str = "lines"
    """Or "points", "steps", or "rows" for one labelled point to a row."""
    mark: tuple[float, str] | None = None
    """A vertical line and its name."""


class Table(Record):
    headings: list[str]
    rows: list[list[str]]


class Shaded(Record):
    """An answer in pieces, each with how far it was turned, in degrees."""

    prompt: str
    plain: str
    pieces: list[tuple[str, float]]


class Section(Record):
    title: str
    text: str = ""
    chart: Chart | None = None
    table: Table | None = None
    samples: list[Shaded] = Field(default_factory=list)


class Document(Record):
    title: str
    facts: dict[str, str] = Field(default_factory=dict)
    report: Report | None = None
    """Its verdict comes first."""
    sections: list[Section]

    def _repr_html_(self) -> str:
        from spherical_steering.reports.page import embedded

        return embedded(self)
