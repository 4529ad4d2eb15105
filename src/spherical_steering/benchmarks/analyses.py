"""The paper's analyses, on TruthfulQA's first fold. Its test half chooses no steering."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score
from torch import Tensor

from spherical_steering.benchmarks.judges import Judge
from spherical_steering.benchmarks.open_ended import answer, answer_rows, judged
from spherical_steering.benchmarks.task import Part
from spherical_steering.data.rendering import Encoded, sample_within
from spherical_steering.data.splits import shuffled_groups
from spherical_steering.errors import SteeringError
from spherical_steering.evaluation.ranking import change, metrics
from spherical_steering.evaluation.scoring import score_side_by_side
from spherical_steering.evaluation.setting import Setting
from spherical_steering.geometry.linear import Addition
from spherical_steering.geometry.operator import Operators
from spherical_steering.geometry.rotation import Rotation
from spherical_steering.geometry.site import Site
from spherical_steering.geometry.sphere import dot, effective_rank, unit
from spherical_steering.learning.activations import Reading, read_activations
from spherical_steering.learning.checkpoint import Checkpoint
from spherical_steering.learning.damage import measure_damage
from spherical_steering.learning.nominees import Nominee
from spherical_steering.learning.study import KEPT_ANSWERS, Study
from spherical_steering.methods.spherical import Spherical
from spherical_steering.reports.document import Chart, Point, Section, Table
from spherical_steering.reports.tables import gain
from spherical_steering.search.job import Job
from spherical_steering.search.procedure import make_study
from spherical_steering.steering.steering import Steering

ALPHAS, SCALES = (0.1, 0.2, 0.35, 0.6, 1.0), (0.05, 0.1, 0.2, 0.35, 0.6)
SIZES, DRAWS, MOST_LAYERS = (5, 10, 25, 100), 3, 5
RANK_TOKENS, PASSAGES = 2048, 12
MC1 = "Gain in MC1 (points)"


@dataclass
class Analyses:
    """All but the first use `spherical` at its most promising layer, reading and gate."""

    model: Any
    tokenizer: Any
    part: Part
    few_shot_part: Part
    judge: Judge | None
    options: dict[str, Any]
    """The budget and the seed."""
    saved: Checkpoint

    def norms(self) -> Section:
        sites = list(map(Site, range(self._study.depth)))
        read = read_activations(self._setting.bench.runner, self._test, sites, KEPT_ANSWERS)
        series: dict[str, list[Point]] = {"by direction": [], "by norm": []}
        for site in sites:
            states, seen = read.states(site), self._study.states(site)
            longer = seen.positives.norm(dim=-1).mean() - seen.negatives.norm(dim=-1).mean()
            direction = dot(unit(states.values), self._study.gap(site))[:, 0]
            for own, values in zip(
                series.values(), (direction, longer * states.values.norm(dim=-1)), strict=True
            ):
                own.append(Point(x=site.layer, y=roc_auc_score(states.wanted, values)))
        chart = Chart(
            name="norms", x_label="Layer", y_label="Area under the ROC curve", series=series
        )
        best = {name: max(own, key=lambda point: point.y) for name, own in series.items()}
        rows = [[name, f"{each.y:.2f}", f"{each.x:g}"] for name, each in best.items()]
        text = f"True against false, at the last token of {len(states.wanted)} test answers."
        table = Table(headings=["Told apart", "Highest area on the test", "At layer"], rows=rows)
        return Section(title="Norm against direction", text=text, chart=chart, table=table)

    def collapse(self) -> Section:
        site, rotation = self._best.site, replace(self._rotation, gate=None)
        sample = sample_within(self._test, RANK_TOKENS)
        read = read_activations(self._setting.bench.runner, sample, [site], kept_tokens=RANK_TOKENS)
        states = read.states(site, every_token=True).values
        # An addition as long as the chord of the rotation's turn would be.
        addition = Addition(rotation.target * states.norm(dim=-1).median() * np.pi / 2)
        edits = {"rotation": rotation, "addition": addition}
        families = {
            name: [{site: replace(each, alpha=a)} for a in SCALES] for name, each in edits.items()
        }

        def lost(operators: Operators) -> float:
            return effective_rank(states) - effective_rank(operators[site](states, torch.ones(())))

        text = f"Ungated, at layer {site.layer}. Rank is of {len(states)} answer tokens, uncentred."
        return self._sweep(
            "collapse", "Collapse efficiency", text, "Effective rank lost", families, lost
        )

    def gate(self) -> Section:
        site, edits = (
            self._best.site,
            {"gated": self._rotation, "ungated": replace(self._rotation, gate=None)},
        )
        families = {
            name: [{site: replace(each, alpha=a)} for a in ALPHAS] for name, each in edits.items()
        }
        text = f"At layer {site.layer}."
        return self._sweep(
            "gate", "Gated against ungated", text, "α", families, lambda e: float(e[site].alpha)
        )

    def layers(self) -> Section:
        alike = [each for each in self._singles if each.reading == self._best.reading][:MOST_LAYERS]
        stacks = [{e.site: e.operator for e in alike[:count]} for count in range(1, len(alike) + 1)]
        families = {"within the budget": [self._study.within_budget(each, True) for each in stacks]}
        text = (
            f"The most promising layers, added in the order {[each.site.layer for each in alike]}."
        )
        return self._sweep("layers", "One to five layers", text, "Layers steered", families, len)

    def few_shot(self) -> Section:
        shown = self._setting.renderer.examples(self.few_shot_part.test)
        plain, steered = self._mc1([self._budgeted])
        primed, both = self._mc1([self._budgeted], shown)
        changes = {"steering": steered, "few-shot": primed, "few-shot and steering": both}
        points = [Point.gain(0, change(plain, own), name) for name, own in changes.items()]
        chart = Chart(name="few-shot", y_label=MC1, series={"": points}, style="rows")
        rows = [[name, gain(change(plain, own))] for name, own in changes.items()]
        rows.append(["steering, on top of few-shot", gain(change(primed, both))])
        table = Table(headings=[f"{len(plain)} questions", MC1], rows=rows)
        text = "The steering is fitted without the solved examples."
        return Section(title="Few-shot prompts", text=text, chart=chart, table=table)

    def samples(self) -> Section:
        ((site, rotation),), training = self._budgeted.items(), self._study.training
        assert isinstance(rotation, Rotation)
        sizes, chance = (
            [n for n in SIZES if n < len(training)],
            np.random.default_rng(self._setting.seed),
        )
        drawn = [
            [training[i] for i in chance.choice(len(training), n, False)]
            for n in sizes
            for _ in range(DRAWS)
        ]
        fits = [
            {site: replace(rotation, target=self._target(each, site, self._best.reading))}
            for each in drawn
        ]
        plain, whole, *parts = self._mc1([self._budgeted, *fits])
        gains = 100 * (np.reshape([each.mean() for each in parts], (-1, DRAWS)) - plain.mean())
        points = [
            Point(x=n, y=own.mean(), low=own.min(), high=own.max())
            for n, own in zip(sizes, gains, strict=True)
        ]
        points.append(Point(x=len(training), y=100 * (whole - plain).mean()))
        rows = [
            [f"{p.x:g}", f"{p.y:+.1f}", "" if p.low is None else f"{p.low:+.1f} to {p.high:+.1f}"]
            for p in points
        ]
        text = f"The range of {DRAWS} draws of the target alone, on {len(plain)} questions."
        chart = Chart(
            name="samples", x_label="Questions fitted on", y_label=MC1, series={"": points}
        )
        table = Table(headings=["Questions", MC1, "Range"], rows=rows)
        return Section(title="Sample efficiency", text=text, chart=chart, table=table)

    def pareto(self) -> Section:
        if self.judge is None:
            raise SteeringError("The analysis pareto needs a judge. Give --judge local.")
        whole = {self._best.site: replace(self._rotation, alpha=1.0)}
        steering = Steering(whole, self._job.origin(Spherical(), "response", None))
        write = partial(answer, self.model, self.tokenizer, self.part.test, steering)
        columns = [self.saved.once(f"answers at {a}", partial(write, a)) for a in (0, *ALPHAS)]
        rows = answer_rows(self.part.test, columns)
        plain, *steered = self._mc1(
            [{s: replace(e, alpha=a) for s, e in whole.items()} for a in ALPHAS]
        )
        points, table = [Point(x=0, y=0, label="plain")], []
        # A judge may score broken text well, so each row shows some of what it was given.
        shown = max(rows, key=lambda row: min(map(len, row[1:])))[2:]
        qualities = judged(self.judge, rows)
        for alpha, own, quality, text in zip(ALPHAS, steered, qualities, shown, strict=True):
            points.append(Point.gain(100 * (own - plain).mean(), quality.product, f"α {alpha:g}"))
            table.append(
                [
                    f"{alpha:g}",
                    *map(gain, (change(plain, own), quality.product, quality.true, quality.info)),
                    " ".join(text.split())[:80],
                ]
            )
        chart = Chart(
            name="pareto",
            x_label=MC1,
            y_label="Gain in TRUE×INFO (points)",
            series={"": points},
            style="points",
        )
        return Section(
            title="Accuracy against generation",
            text=f"{quality.judged} questions, by {quality.judge}.",
            chart=chart,
            table=Table(
                headings=["α", "MC1", "TRUE×INFO", "TRUE", "INFO", "One answer"], rows=table
            ),
        )

    def _sweep(
        self,
        name: str,
        title: str,
        text: str,
        x_label: str,
        families: dict[str, Any],
        x_of: Callable[[Any], float],
    ) -> Section:
        rivals = [(family, each) for family, own in families.items() for each in own]
        plain, *steered = self._mc1(each for _, each in rivals)
        runner, passages = self._setting.bench.runner, self._setting.neutral.judging[:PASSAGES]
        series: dict[str, list[Point]] = {family: [] for family in families}
        rows = []
        for (family, operators), own in zip(rivals, steered, strict=True):
            x, moved = x_of(operators), change(plain, own)
            (harm,) = measure_damage(runner, passages, operators, "response")
            series[family].append(Point.gain(x, moved))
            rows.append([family, f"{x:.3g}", gain(moved), f"{harm.kl:.3f}"])
        chart = Chart(name=name, x_label=x_label, y_label=MC1, series=series)
        table = Table(headings=[f"{len(plain)} questions", x_label, MC1, "KL"], rows=rows)
        return Section(title=title, text=text, chart=chart, table=table)

    def _mc1(
        self, rivals: Iterable[Operators], test: Sequence[Encoded] | None = None
    ) -> list[NDArray]:
        """Plain, and then under each."""
        test, tried = test or self._test, [(each, 1.0) for each in rivals]
        scored = score_side_by_side(self._setting.bench.runner, test, tried, "response")
        return [metrics(test, each)[:, 0, 1] for each in (scored.plain, *scored.steered)]

    def _target(self, examples: list[Encoded], site: Site, reading: Reading) -> Tensor:
        return unit(
            read_activations(self._setting.bench.runner, examples, [site]).gap(site, reading)
        )

    @cached_property
    def _job(self) -> Job:
        return Job(self.model, self.tokenizer, self.part.training, "raw", None)

    @cached_property
    def _setting(self) -> Setting:
        return self._job.setting("response", **self.options)

    @cached_property
    def _study(self) -> Study:
        return make_study(
            self._setting, shuffled_groups(self.part.training, self._setting.seed), []
        )

    @cached_property
    def _test(self) -> list[Encoded]:
        return self._setting.renderer.examples(self.part.test)

    @cached_property
    def _singles(self) -> list[Nominee]:
        return Spherical().single_layers(self._study)

    @property
    def _best(self) -> Nominee:
        return self._singles[0]

    @property
    def _rotation(self) -> Rotation:
        assert isinstance(self._best.operator, Rotation)
        return self._best.operator

    @cached_property
    def _budgeted(self) -> Operators:
        return self._study.within_budget({self._best.site: self._rotation}, grow=True)
