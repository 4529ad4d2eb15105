"""Measures what a steering does on some examples, for `steer report`."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spherical_steering import processes
from spherical_steering.data.examples import Example, Prompt, as_messages, check_examples
from spherical_steering.data.rendering import Encoded, sample_within
from spherical_steering.data.splits import keyed_members
from spherical_steering.evaluation.evaluating import budget_of, lone_report, lone_setting
from spherical_steering.evaluation.ranking import PAIRS, change, metrics
from spherical_steering.evaluation.scoring import score_side_by_side
from spherical_steering.evaluation.setting import Judge, Setting
from spherical_steering.evaluation.writing import GREEDY, write
from spherical_steering.geometry.site import Site
from spherical_steering.learning.damage import measure_damage
from spherical_steering.learning.study import Effort
from spherical_steering.models.paths import scoring_paths
from spherical_steering.reports import tables
from spherical_steering.reports.document import Chart, Document, Point, Section, Shaded
from spherical_steering.reports.documents import GAIN
from spherical_steering.steering.applying import check_lone
from spherical_steering.steering.report import Report
from spherical_steering.steering.steering import Steering

STRENGTHS = (0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0)
SAMPLE_PROMPTS, SAMPLE_TOKENS, PASSAGES = 128, 4000, 12
PROFILE = Effort((64, 2000), (32, 1200))
BINS, SAMPLES, NEW_TOKENS = 40, 6, 48


@torch.inference_mode(False)
@torch.no_grad()
def portray(
    model: Any,
    tokenizer: Any,
    examples: Iterable[Example],
    steering: Steering,
    *,
    template: str | None = None,
    budget: float | None = None,
    regression_prompts: Iterable[Prompt] | None = None,
    instruction: str | None = None,
    judge: Judge | None = None,
    seed: int = 0,
) -> Document:
    """The verdict that `evaluate` gives on these examples, and what lies behind it."""
    check_lone(steering)
    setting, groups = lone_setting(
        model,
        tokenizer,
        check_examples(examples),
        steering,
        template,
        budget=budget_of(steering) if budget is None else budget,
        regression_prompts=regression_prompts,
        instruction=instruction,
        judge=judge,
        seed=seed,
    )
    report = lone_report(setting, groups, steering)
    keys, chosen = zip(*keyed_members(groups)[:SAMPLE_PROMPTS], strict=True)
    encoded = sample_within(setting.renderer.examples(chosen), SAMPLE_TOKENS)
    origin = steering.origin
    facts = {
        "Model": origin.model.name or "unnamed",
        "Method": f"{origin.method}, layers {steering.layers}",
    }
    return Document(
        title=f"A {origin.method} steering for {origin.model.name.rpartition('/')[2] or 'a model'}",
        facts=facts | tables.report_facts(report),
        report=report,
        sections=[
            _sweep(setting, steering, encoded, keys[: len(encoded)]),
            _controls(report),
            *_profile(setting, steering, encoded),
            *_cosines(setting, steering, encoded),
            _samples(setting, steering, chosen[:SAMPLES]),
            Section(title="All the figures", table=tables.figures_table(report)),
        ],
    )


def _sweep(
    setting: Setting, steering: Steering, examples: list[Encoded], keys: Sequence[str]
) -> Section:
    runner, where, operators = setting.bench.runner, setting.bench.positions, steering.operators
    scored = score_side_by_side(runner, examples, [(operators, each) for each in STRENGTHS], where)
    harms = measure_damage(runner, setting.neutral.judging[:PASSAGES], operators, where, STRENGTHS)
    plain, *steered = (metrics(examples, each)[PAIRS] for each in (scored.plain, *scored.steered))
    points = [Point(x=0, y=0)] + [
        Point.gain(harm.kl, change(plain, own, keys), f"{strength:g}")
        for strength, harm, own in zip(STRENGTHS, harms, steered, strict=True)
    ]
    chart = Chart(
        name="strength",
        x_label="Damage (KL, nats a token)",
        y_label=GAIN,
        series={"the steering": points},
        mark=(setting.budget, "budget"),
    )
    text = f"Each point is a strength, on {len(examples)} examples. The band is a 95% interval."
    return Section(title="Gain against damage", text=text, chart=chart)


def _controls(report: Report) -> Section:
    own = next(each for each in report.strengths if each.strength == 1).pairs
    others = [Point.gain(0, each.gain, name) for name, each in report.controls.items()]
    series = {"steering": [Point.gain(0, own, "steering")], "controls": others}
    chart = Chart(name="controls", y_label=GAIN, series=series, style="rows")
    return Section(title="Other ways to win", chart=chart, table=tables.controls_table(report))


def _profile(setting: Setting, steering: Steering, examples: list[Encoded]) -> list[Section]:
    if setting.renderer.classes:  # There is no one gap between many classes.
        return []
    study = setting.study(examples, [], effort=PROFILE)
    profile, layers = study.profile(), study.upper_layers
    leverage = np.array([profile.leverage(layer) for layer in layers])
    points = [
        Point(x=n, y=y) for n, y in zip(layers, leverage / max(leverage.max(), 1e-12), strict=True)
    ]
    series = {"layers": points, "steered": [each for each in points if each.x in steering.layers]}
    series = {name: own for name, own in series.items() if own}
    chart = Chart(
        name="layers", x_label="Layer", y_label="Leverage (best = 1)", series=series, style="points"
    )
    text = "How hard a small step at each layer can move the ranking, for the damage that it does."
    return [Section(title="Where steering has a hold", text=text, chart=chart)]


def _cosines(setting: Setting, steering: Steering, examples: list[Encoded]) -> list[Section]:
    site, operator = min(steering.operators.items())
    sets = {
        "wanted": [each.only(each.wanted) for each in examples],
        "unwanted": [each.only(each.unwanted) for each in examples],
        "neutral text": setting.neutral.judging[:PASSAGES],
    }
    cosines = {name: _effects(setting, steering, own, [site], 0)[0] for name, own in sets.items()}
    if not (every := torch.cat(list(cosines.values()))).any():  # No gate and no target.
        return []
    edges, series = np.histogram_bin_edges(every.numpy(), BINS), {}
    for name, values in cosines.items():
        shares = 100 * np.histogram(values.numpy(), edges)[0] / len(values)
        series[name] = [
            Point(x=x, y=y) for x, y in zip((edges[1:] + edges[:-1]) / 2, shares, strict=True)
        ]
    mark = (float(operator.gate.centre), "centre") if operator.gate else None
    chart = Chart(
        name="gate", x_label="Cosine", y_label="Tokens (%)", series=series, style="steps", mark=mark
    )
    text = f"The cosine read at {site}." + " The gate opens toward the left." * bool(mark)
    return [Section(title="What the gate sees", text=text, chart=chart)]


def _samples(setting: Setting, steering: Steering, examples: Sequence[Example]) -> Section:
    written = write(setting, steering.operators, examples, [1.0], NEW_TOKENS, GREEDY)
    renderer, samples = setting.renderer, []
    encoded = renderer.examples(written.examples)
    for example, own, plain, text in zip(written.examples, encoded, *written.texts, strict=True):
        spans = renderer.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        pieces = []
        if tokens := spans["input_ids"][: written.tokens]:
            answer = [own.only([np.array(tokens, np.int32)])]
            angles = (
                _effects(setting, steering, answer, list(steering.operators), 2).sum(0).rad2deg()
            )
            starts = [
                0,
                *(start for start, _ in spans["offset_mapping"][1 : len(tokens)]),
                len(text),
            ]
            pieces = [
                (text[a:b], angle)
                for (a, b), angle in zip(pairwise(starts), angles.tolist(), strict=True)
            ]
        prompt = (
            f"[{example.label}] " * bool(renderer.classes)
            + as_messages(example.prompt)[-1]["content"]
        )
        samples.append(Shaded(prompt=prompt[-400:], plain=plain, pieces=pieces))
    text = (
        "Each token is shaded by how far the state that chose it was turned, summed over the sites."
    )
    return Section(title="What it writes", text=text, samples=samples)


def _effects(
    setting: Setting, steering: Steering, examples: Sequence[Encoded], sites: list[Site], field: int
) -> Tensor:
    """[sites, answer tokens] of one field of each site's `Effect`, under the steering."""
    runner = setting.bench.runner
    edits, parts = runner.structure.placed(steering.operators), []
    paths = scoring_paths(examples, runner.order(examples), setting.bench.positions)
    for done in runner.run(runner.pack(paths), edits, record=sites, logits=False):
        hidden, strengths = done.hidden, done.batch.strengths
        effects = [edits[s].effect(hidden[s], strengths.to(hidden[s].device))[field] for s in sites]
        parts.append(torch.stack([each.flatten().cpu()[done.batch.reads] for each in effects], 1))
    return processes.joined(parts).T
