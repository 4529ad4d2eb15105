"""All that a method may look at, each part computed on first use and shared between methods."""

import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from spherical_steering.data.neutral import Neutral
from spherical_steering.data.rendering import Encoded, sample_within
from spherical_steering.errors import SteeringError
from spherical_steering.geometry.operator import Operators
from spherical_steering.geometry.site import Site, last_untouched
from spherical_steering.geometry.sphere import unit
from spherical_steering.learning.activations import (
    READINGS,
    Activations,
    Reading,
    States,
    read_activations,
)
from spherical_steering.learning.budget import at_damage
from spherical_steering.learning.candidates import Candidate, race
from spherical_steering.learning.checkpoint import Checkpoint
from spherical_steering.learning.course import Course
from spherical_steering.learning.damage import Gauge
from spherical_steering.learning.objective import (
    LIKELIHOOD_WEIGHT,
    Terms,
    errors,
    overall_error,
    ranking_error,
    terms,
)
from spherical_steering.learning.profile import Profile
from spherical_steering.learning.rehearsal import Bench, Rehearsal
from spherical_steering.models.positions import Positions, channels
from spherical_steering.models.structure import Structure

T = TypeVar("T")
Limits = tuple[int, int]
"""The most examples, and the most answer tokens, that a stage looks at."""

TRAINING, SELECTION = (1000, 40_000), (64, 3000)
KEPT_ANSWERS = 2048
# The states of single tokens, in numbers over all the layers: a gigabyte in bfloat16.
KEPT_TOKENS, KEPT_VALUES = 16_000, 2**29
PROFILE_PASSAGES, RACE_PASSAGES, CALIBRATION_PASSAGES = 6, 6, 24
# Damage differs by a tenth or so from one sample of text to the next.
MARGIN = 0.9
FEWEST_STEPS, MOST_STEPS, QUICK_STEPS = 48, 300, 10
# Answers of a token or two teach little in a pass, and cost little, so they get more passes.
SHORT_ANSWER_TOKENS, SHORT_ANSWER_EPOCHS = 4, 10
# Recipes are told apart by runs of this share of the steps.
TRIAL_SHARE, MOST_TRIAL_STEPS = 0.2, 36


class Effort(NamedTuple):
    activations: Limits = TRAINING
    profile: Limits = (128, 5000)
    race: Limits = (128, 8000)


class Shared(dict):
    """Results that several methods use, and the time that went into them."""

    seconds = 0.0

    def timed(self, compute: Callable[[], T]) -> T:
        before, start = self.seconds, time.perf_counter()
        result = compute()
        self.seconds = before + time.perf_counter() - start
        return result


@dataclass(frozen=True)
class Study:
    """The examples are already shuffled, so the start of any list is a fair sample of it."""

    bench: Bench
    neutral: Neutral
    budget: float
    seed: int
    training: list[Encoded]
    selection: list[Encoded]
    """Nothing is fitted to these. With few examples there are none."""
    given_layers: tuple[int, ...] | None = None
    reads: frozenset[str] = frozenset()
    """Kinds of site to read in the first pass, and "tokens" to keep every token's states."""
    effort: Effort = field(default_factory=Effort)
    quick: bool = False
    """For controls: nothing is raced, and training is cut short."""
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    shared: Shared = field(default_factory=Shared)

    @property
    def structure(self) -> Structure:
        return self.bench.runner.structure

    @property
    def depth(self) -> int:
        return len(self.structure.blocks)

    @property
    def layers(self) -> Sequence[int]:
        """Those that the user gave, or all."""
        return self.given_layers or range(self.depth)

    @property
    def upper_layers(self) -> Sequence[int]:
        """The same without the lowest sixth, where answers differ in little but tokens."""
        return self.given_layers or range(self.depth // 6, self.depth)

    def at(self, positions: Positions) -> "Study":
        return replace(self, bench=replace(self.bench, positions=positions))

    def gap(self, site: Site, reading: Reading = "last") -> Tensor:
        """The mean of the positives less that of the negatives."""
        return self.activations(site.kind).gap(site, reading)

    def states(self, site: Site) -> States:
        """At the last token of each of the first answers."""
        return self.activations(site.kind).states(site)

    def token_states(self, layer: int) -> States:
        """A block's output at every token of the first answers."""
        return self.activations("tokens").states(Site(layer), every_token=True)

    def activations(self, need: str) -> Activations:
        passes: list[tuple[set[str], Activations]] = self._once("activations", list)
        if (found := next((each for read, each in passes if need in read), None)) is not None:
            return found
        read = {need, "block", *self.reads}.difference(*(each for each, _ in passes))
        kinds: Any = sorted({"block" if kind == "tokens" else kind for kind in read})
        sites = [Site(layer, kind) for layer in self.layers for kind in kinds]
        tokens = min(KEPT_TOKENS, KEPT_VALUES // (len(self.layers) * self.structure.width))
        examples = sample(self.training, self.effort.activations)
        kept = KEPT_ANSWERS, tokens * ("tokens" in read)
        found = self.shared.timed(
            lambda: read_activations(self.bench.runner, examples, sites, *kept)
        )
        passes.append((read, found))
        return found

    def profile(self) -> Profile:
        """What a turn toward the gap at each upper layer would gain and cost, to first order."""

        def survey() -> Profile:
            layers = self.upper_layers
            targets = {r: {n: unit(self.gap(Site(n), r)) for n in layers} for r in READINGS}
            return Profile(*self.profiled(layers[0]), targets)

        return self._once(("profile", self.bench.positions), survey)

    def profiled(self, start: int) -> tuple[Rehearsal, Rehearsal]:
        """The examples and the neutral text that first-order estimates are made on."""
        examples = sample(self.training, self.effort.profile)
        passages = self.neutral.training[:PROFILE_PASSAGES]
        return Rehearsal(self.bench, examples, [start]), Rehearsal(self.bench, passages, [start])

    def promise(self, site: Site, reading: Reading) -> float:
        """The profile's gain over root damage, without a gate."""
        return 0.0 if self.quick else self.profile().promise(reading, site.layer, None)

    def best(self, candidates: Iterable[Candidate], tries: int = 3) -> Candidate:
        """The one that ranks the answers best for the damage that the budget allows."""
        listed = list(candidates)
        if not listed:
            raise SteeringError("The method put forward no candidates. Give it at least one.")
        if self.quick:
            return listed[0]
        # With every token steered from the lowest layers on, there is nothing to resume from.
        low = all(last_untouched(each.operators) < 1 for each in listed)
        starts = (-1,) if low and self.bench.positions != "response" else range(-1, self.depth)
        pool = sample(self.selection + self.training, self.effort.race)
        passages = self.neutral.calibration[:RACE_PASSAGES]
        rehearsals = self._once(
            ("race", self.bench.positions, starts),
            lambda: [Rehearsal(self.bench, each, starts) for each in (pool, passages)],
        )
        return race(listed, rehearsals[0], rehearsals[1], self.budget, tries)

    def best_trained(
        self,
        recipes: Sequence[dict[str, Any]],
        course_for: Callable[[dict[str, Any]], Course],
        run: Callable[[dict[str, Any], Course, Checkpoint], tuple[Operators, int]],
    ) -> Candidate:
        """Short runs choose among the recipes, and the best has the whole course."""

        def trial(index: int) -> float:
            whole = course_for(recipes[index])
            steps = min(round(TRIAL_SHARE * whole.steps), MOST_TRIAL_STEPS)
            short = replace(whole, selection=None, steps=steps)
            operators, _ = run(recipes[index], short, Checkpoint())
            return self.error(self.within_budget(operators, grow=False), ranking_error)

        best = 0
        if len(recipes) > 1 and not self.quick:
            indices = range(len(recipes))
            best = min(indices, key=lambda i: self.checkpoint.once(f"trial {i}", lambda: trial(i)))
        operators, steps = run(recipes[best], course_for(recipes[best]), self.checkpoint)
        return Candidate(operators, recipes[best], "cap", {"steps": steps})

    def course(
        self, sites: Collection[Site], epochs: int, examples: Sequence[Encoded] | None = None
    ) -> Course:
        """For edits at `sites` or above, on the training examples or on others made from them."""
        start, examples = [last_untouched(sites)], examples or self.training
        training = Rehearsal(self.bench, examples, start)
        if fmean(len(a) for each in examples for a in each.answers) <= SHORT_ANSWER_TOKENS:
            epochs = max(epochs, SHORT_ANSWER_EPOCHS)
        steps = min(max(epochs * len(training), FEWEST_STEPS), MOST_STEPS)
        return Course(
            training,
            self._deciding() if self.selection else None,
            Rehearsal(self.bench, self.neutral.training, start, one_each=True),
            self.budget,
            self.seed,
            QUICK_STEPS if self.quick else steps,
        )

    def error(self, operators: Operators, kind: Callable[[Terms], Tensor] = overall_error) -> float:
        """On the selection examples. Where there are none, the training ones have to decide."""
        return errors(self._deciding(), operators, kind).mean().item()

    def guarded_error(self, operators: Operators) -> float:
        """The ranking's error, and a price where the positives became less likely. Unlike `error`
        it gives nothing for making every answer likelier, so that it can compare unlike methods."""
        both = errors(self._deciding(), operators, lambda own: torch.stack(own, dim=1))
        steered = Terms(*both.mean(0))
        plain = torch.cat([terms(each, each.plain).surprise for each in self._deciding()]).mean()
        return (
            ranking_error(steered) + LIKELIHOOD_WEIGHT * (steered.surprise - plain).relu()
        ).item()

    def within_budget(self, operators: Operators, grow: bool) -> Operators:
        """Scaled by their exact damage on text that training never saw."""
        count = max(CALIBRATION_PASSAGES, len(channels(self.bench.positions)))
        gauge = self.gauge("calibration", self.neutral.calibration[:count])
        wanted = MARGIN * self.budget
        return at_damage(operators, lambda each: gauge.measure(each)[0].kl, wanted, grow=grow)

    def gauge(self, name: str, passages: Sequence[Encoded]) -> Gauge:
        starts = range(-1, self.depth)
        return self._once((name, self.bench.positions), lambda: Gauge(self.bench, passages, starts))

    def _deciding(self) -> Rehearsal:
        examples = self.selection or sample(self.training, SELECTION)
        return self._once(
            ("deciding", self.bench.positions),
            lambda: Rehearsal(self.bench, examples, range(-1, self.depth)),
        )

    def _once(self, name: Any, compute: Callable[[], T]) -> T:
        key = name, self.given_layers, self.effort
        if key not in self.shared:
            self.shared[key] = self.shared.timed(compute)
        return self.shared[key]


def sample(examples: Sequence[Encoded], limits: Limits) -> list[Encoded]:
    return sample_within(examples[: limits[0]], limits[1])
