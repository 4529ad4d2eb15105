"""The figures that a steering was judged by. They travel in its file."""

from typing import Literal

from pydantic import Field, JsonValue

from spherical_steering.steering.record import Record

Verdict = Literal["works", "unproven", "harmful"]
Basis = Literal["held-out", "cross-fitted", "seen"]


class Change(Record):
    """A mean over prompts, plain and steered, with a paired 95% interval for the difference."""

    plain: float
    steered: float
    low: float
    high: float

    @property
    def gain(self) -> float:
        return self.steered - self.plain


class Ranking(Record):
    """How well the wanted answers rank, each as a share from 0 to 1."""

    pairs: Change
    """The pairs of a positive and a negative in which the positive scores higher."""
    mc1: Change
    mc2: Change
    mc3: Change


class Control(Record):
    """Another way to win pairs, tried on a sample of the judged prompts."""

    description: str
    gain: Change
    """The control against the plain model."""
    lead: Change
    """The steering against the control."""


class Damage(Record):
    source: str
    budget: float
    kl: float
    """Mean KL from the plain model, in nats for each token."""
    perplexity_ratio: float


class Fault(Record):
    """The share of generated answers that have a fault."""

    share: Change
    in_positives: float
    """The same among the wanted answers. A reply of "Yes" ignores its prompt and is no fault."""


class Sample(Record):
    prompt: str
    target: str | None = None
    plain: str
    steered: str


class Text(Record):
    """What the model wrote, in short greedy answers and in long sampled ones."""

    scorer: str
    tokens: int
    """The most that a short answer could have."""
    moved: Change
    """The scorer's mean. Higher is more like the positives."""
    short: dict[str, Fault]
    long: dict[str, Fault]
    samples: list[Sample]


class Strength(Record):
    """The steering at one strength, on the same sample as the controls."""

    strength: float
    kl: float
    pairs: Change
    moved: Change
    faultless: bool
    """The text is not broken."""
    sound: bool
    """Nothing was found that would make the verdict "harmful"."""


class Search(Record):
    """What the fit chose, and from how much."""

    seed: int
    training_prompts: int
    selection_prompts: int
    kept: str
    """The method, or "spherical" where `refined` kept the closed form."""
    settings: dict[str, JsonValue] = Field(default_factory=dict)
    """The method's own, as they were chosen."""
    reading: str | None = None
    steps: int = 0
    selection_errors: dict[str, float] = Field(default_factory=dict)
    promise: dict[int, float] = Field(default_factory=dict)
    """Each layer's first-order gain at equal damage, under its best reading and gate."""
    vmf_kappa: dict[int, float] = Field(default_factory=dict)


class Findings(Record):
    """All that was measured."""

    basis: Basis
    prompts: int
    strength: float = 1.0
    """That was judged. Where steerings have different ones, it is 1 and stands for them."""
    summed: Ranking
    normalised: Ranking
    """The same by each answer's mean log-probability, which does not favour short answers."""
    classes: dict[str, Change] = Field(default_factory=dict)
    """Pairs won by each class's texts when it is the target."""
    worsened_classes: list[str] = Field(default_factory=list)
    """By intervals that allow for the number of classes."""
    untested_classes: list[str] = Field(default_factory=list)
    steered_share: float
    damage: Damage
    controls: dict[str, Control]
    text: Text
    strengths: list[Strength]


class Report(Findings):
    verdict: Verdict
    reason: str
    advice: str
    notes: list[str]
    sound_strengths: tuple[float, float]
    search: Search | None = None

    def _repr_html_(self) -> str:
        from spherical_steering.reports.documents import report_document

        return report_document(self)._repr_html_()


class Behaviour(Record):
    """Pairs won on one steering's examples."""

    under: list[Change]
    """With each of the steerings alone, in the order given."""
    together: Change
    against_alone: Change
    """All together against its own steering alone."""
    kept: float | None
    """The share of its own steering's gain that is left, where that gain is clear."""
    report: Report
    """The verdict on all the steerings together."""


class Interplay(Record):
    verdict: Verdict
    """The worst of the behaviours'."""
    behaviours: list[Behaviour]
