"""Measures all that a verdict rests on, pooled over one trial or several."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from spherical_steering.data.rendering import Encoded, answer_tokens, sample_within
from spherical_steering.data.splits import keyed_members
from spherical_steering.evaluation.controls import control_operators, length_scores, prompted
from spherical_steering.evaluation.faults import is_proven
from spherical_steering.evaluation.ranking import PAIRS, change, metrics, ranking
from spherical_steering.evaluation.scoring import (
    Rival,
    score_answers,
    score_side_by_side,
)
from spherical_steering.evaluation.setting import Setting, Trial
from spherical_steering.evaluation.writing import check_text
from spherical_steering.geometry.operator import Operators
from spherical_steering.learning.damage import FAR_OVER_BUDGET, OVER_BUDGET, Harm, measure_damage
from spherical_steering.steering.report import (
    Basis,
    Change,
    Control,
    Damage,
    Findings,
    Strength,
)

# Full strength, and more of it or, where that is over the budget, less.
STRONGER, WEAKER = 1.5, 0.5
# Controls and other strengths are tried on a sample of the prompts.
SAMPLE_PROMPTS, SAMPLE_TOKENS, FEWEST_IN_SAMPLE = 128, 4000, 40
DESCRIPTIONS = {
    "random": "a random direction at equal damage",
    "shuffled": "a fit to shuffled labels at equal damage",
}


class _Tally:
    """Each example's metrics under each way of scoring it, gathered over the trials."""

    def __init__(self) -> None:
        self.tables: dict[str | float, list[NDArray]] = defaultdict(list)
        self.groups: list[str] = []
        self.labels: list[str | None] = []
        self.sampled: list[bool] = []
        self.descriptions = dict(DESCRIPTIONS)
        self.steered_tokens = self.tokens = 0

    def table(self, name: str | float) -> NDArray:
        return np.concatenate(self.tables[name])

    def sample_pairs(self, name: str | float) -> NDArray:
        pairs = self.table(name)[PAIRS]
        return pairs[self.sampled] if name in ("plain", 1.0) else pairs


def gather_findings(
    setting: Setting, trials: Sequence[Trial], basis: Basis, applied: float = 1.0
) -> Findings:
    """Damage and long answers are those of the first trial's operators, which the file holds.

    `applied` is a strength that the operators already have in them.
    """
    harms = _harms(setting, trials[0].operators)
    strengths, tally = sorted(harms), _Tally()
    for trial in trials:
        _score_trial(setting, trial, strengths, len(trials), tally)
    texts = dict(zip(strengths, check_text(setting, trials, strengths), strict=True))
    plain, steered = tally.table("plain"), tally.table(1.0)
    groups = np.array(tally.groups)

    def compared(before: str | float, after: str | float) -> Change:
        return change(tally.sample_pairs(before), tally.sample_pairs(after), groups[tally.sampled])

    def by_class(among: int) -> dict[str, Change]:
        return {
            name: change(plain[PAIRS][own], steered[PAIRS][own], groups[own], among=among)
            for name in setting.renderer.classes
            if (own := np.array(tally.labels) == name).any()
        }

    together = by_class(len(setting.renderer.classes))
    worsened = [name for name, own in together.items() if own.high < 0]

    def at(share: float) -> Strength:
        pairs, text, kl = compared("plain", share), texts[share], harms[share].kl
        faultless = not any(is_proven(*each) for each in [*text.short.items(), *text.long.items()])
        backwards = min(pairs.high, text.moved.high) < 0 or (share >= 1 and worsened)
        return Strength(
            strength=applied * share,
            kl=kl,
            pairs=pairs,
            moved=text.moved,
            faultless=faultless,
            sound=faultless and not backwards and kl <= FAR_OVER_BUDGET * setting.budget,
        )

    return Findings(
        basis=basis,
        prompts=len(set(tally.groups)),
        strength=applied,
        summed=ranking(plain[:, 0], steered[:, 0], groups),
        normalised=ranking(plain[:, 1], steered[:, 1], groups),
        classes=by_class(1),
        worsened_classes=worsened,
        untested_classes=[name for name in setting.renderer.classes if name not in tally.labels],
        steered_share=tally.steered_tokens / tally.tokens,
        damage=Damage(source=setting.neutral.source, budget=setting.budget, **vars(harms[1.0])),
        controls={
            name: Control(description=text, gain=compared("plain", name), lead=compared(name, 1.0))
            for name, text in tally.descriptions.items()
            if sum(map(len, tally.tables[name])) == sum(tally.sampled)
        },
        text=texts[1.0],
        strengths=list(map(at, strengths)),
    )


def _harms(setting: Setting, operators: Operators) -> dict[float, Harm]:
    bench = setting.bench
    at = partial(measure_damage, bench.runner, setting.neutral.judging, operators, bench.positions)
    full, stronger = at([1.0, STRONGER])
    if full.kl > OVER_BUDGET * setting.budget:
        return {WEAKER: at([WEAKER])[0], 1.0: full}
    return {1.0: full, STRONGER: stronger}


def _score_trial(
    setting: Setting, trial: Trial, strengths: Sequence[float], shares: int, tally: _Tally
) -> None:
    runner, positions = setting.bench.runner, setting.bench.positions
    keys, examples = zip(*keyed_members(trial.held_out), strict=True)
    encoded = setting.renderer.examples(examples)
    affordable = sample_within(encoded[: SAMPLE_PROMPTS // shares], SAMPLE_TOKENS // shares)
    sample = encoded[: max(len(affordable), math.ceil(FEWEST_IN_SAMPLE / shares))]
    tally.groups += keys
    tally.labels += [each.label for each in examples]
    tally.sampled += [index < len(sample) for index in range(len(encoded))]
    tally.tokens += answer_tokens(encoded)

    controls, middle = control_operators(setting, trial), len(sample) // 2
    parts: list[tuple[list[Encoded], dict[str | float, Rival]]] = []
    for side, half in enumerate((sample[:middle], sample[middle:])):
        rivals: dict[str | float, Rival] = {s: (trial.operators, s) for s in (1.0, *strengths)}
        rivals.update((name, (pair[side], 1.0)) for name, pair in controls.items())
        parts.append((half, rivals))
    parts.append((encoded[len(sample) :], {1.0: (trial.operators, 1.0)}))
    for part, tried in parts:
        if part:
            scored = score_side_by_side(runner, part, list(tried.values()), positions)
            tally.steered_tokens += scored.steered_tokens[0]
            for name, sums in zip(["plain", *tried], [scored.plain, *scored.steered], strict=True):
                tally.tables[name].append(metrics(part, sums))

    others = setting.renderer.examples(trial.others[:SAMPLE_PROMPTS])
    tally.descriptions["length"], lengths = length_scores(sample, others)
    tally.tables["length"].append(metrics(sample, lengths))
    if (prompting := prompted(setting, examples[: len(sample)], trial.others)) is not None:
        tally.descriptions["prompting"], shown = prompting
        tally.tables["prompting"].append(metrics(shown, score_answers(runner, shown)))
