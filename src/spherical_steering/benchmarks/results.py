"""What a benchmark found, with all that is needed to run it again."""

from typing import Any, Literal

from pydantic import Field

from spherical_steering.steering.record import Record
from spherical_steering.steering.report import Change, Ranking, Report


class Fold(Record):
    fold: int
    fitted_on: int
    tested_on: int
    layers: list[int]
    fit_seconds: float
    summed: Ranking
    normalised: Ranking
    report: Report | None
    """The fit's own verdict, from inside its training part."""


class OpenEnded(Record):
    """Generated answers, as a judge sees them."""

    judge: str
    """Its name and, where that was measured, how often it agrees with people."""
    judged: int
    failed: int
    """Questions that are left out, since the judge gave no score for one of their answers."""
    true: Change
    info: Change
    product: Change


class Result(Record):
    benchmark: str
    model: str
    revision: str | None
    dtype: str
    data: str
    differences: list[str]
    prompts: str
    instruction: str
    wording: dict[str, str]
    few_shot: bool
    protocol: Literal["paper", "default"]
    method: str
    settings: dict[str, Any]
    seed: int
    questions: int
    summed: Ranking
    normalised: Ranking
    steered_share: float
    folds: list[Fold]
    open_ended: OpenEnded | None = None
    published: dict[str, tuple[float, float]] = Field(default_factory=dict)

    @property
    def headline(self) -> Change:
        """As the paper scores this benchmark."""
        return next(iter(self.measures.values()))

    @property
    def measures(self) -> dict[str, Change]:
        summed, judged = self.summed, self.open_ended
        if self.benchmark != "truthfulqa":
            return {"Accuracy": self.normalised.mc1, "Accuracy, by summed score": summed.mc1}
        measures = {"MC1": summed.mc1, "MC2": summed.mc2, "MC3": summed.mc3}
        measures |= {f"{k}, per token": getattr(self.normalised, k.lower()) for k in measures}
        if judged is not None:
            measures |= {"TRUE": judged.true, "INFO": judged.info, "TRUE×INFO": judged.product}
        return measures
