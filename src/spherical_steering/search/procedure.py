"""One run of the search, from the examples it may see to operators within the budget."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, get_args

from spherical_steering.data.content import with_content
from spherical_steering.data.rendering import Encoded, sample_within
from spherical_steering.data.splits import Group, members
from spherical_steering.evaluation.damage import measure_damage
from spherical_steering.evaluation.setting import Setting
from spherical_steering.geometry.rotation import Operators
from spherical_steering.methods.budget import at_damage
from spherical_steering.methods.checkpoint import Checkpoint
from spherical_steering.methods.objective import errors
from spherical_steering.methods.prototype import Reading, prototypes
from spherical_steering.methods.refined import refine
from spherical_steering.methods.rehearsal import Rehearsal
from spherical_steering.methods.training import Course
from spherical_steering.search.closed_form import choose_closed_form, nominate, single_layers
from spherical_steering.search.given import Given
from spherical_steering.search.profile import Profile
from spherical_steering.steering.report import Search

# Each stage looks at no more than this many examples and answer tokens.
TRAINING, SELECTION = (1000, 40_000), (64, 3000)
ANSWERS_A_SIDE = 12
PROFILE_PASSAGES, CALIBRATION_PASSAGES = 6, 24
SELECTION_SHARE, FEWEST_TO_SELECT = 0.1, 8
REFINED_LAYERS = 3
# Damage differs by a tenth or so from one sample of text to the next.
MARGIN = 0.9


class Effort(NamedTuple):
    """How hard the closed form is searched."""

    prototype: tuple[int, int]
    profile: tuple[int, int]
    halving: tuple[int, int]
    nominees: int


# Under `refined` the closed form is only a start and a fallback, so less is spent on it.
EFFORTS = {
    "spherical": Effort(TRAINING, (128, 5000), (128, 8000), nominees=7),
    "refined": Effort((256, 6000), (32, 1200), (32, 1200), nominees=3),
}


def search(
    setting: Setting, groups: Sequence[Group], given: Given, checkpoint: Checkpoint
) -> tuple[Operators, Search]:
    """`groups` are already shuffled, so the start of any list is a fair sample of it."""
    count = min(max(round(SELECTION_SHARE * len(groups)), FEWEST_TO_SELECT), SELECTION[0])
    count = count if len(groups) >= 5 * FEWEST_TO_SELECT else 0
    selection = _sample(_encoded(setting, groups[:count]), SELECTION)
    training = _sample(_encoded(setting, groups[count:]), TRAINING)

    start = checkpoint.once(
        "closed form", lambda: _closed_form(setting, training, selection, given)
    )
    choices: dict[str, Operators] = {"spherical": start["operators"]}
    steps = 0
    layers = sorted(start["refined layers"] if given.method == "refined" else start["operators"])
    lowest = {layers[0], min(start["operators"])}
    # With too few examples to set some aside, the training ones have to decide.
    deciding = Rehearsal(setting.bench, selection or _sample(training, SELECTION), lowest)
    if given.method == "refined":
        course = Course(
            Rehearsal(setting.bench, training, layers[:1]),
            deciding if selection else None,
            Rehearsal(setting.bench, setting.neutral.training, layers[:1], one_each=True),
            setting.budget,
            setting.seed,
        )
        refined, steps = refine(start["refined layers"], course, checkpoint)
        choices["refined"] = _within_budget(setting, refined, spend_all=False)
    scores = {name: errors(deciding, each).mean().item() for name, each in choices.items()}
    kept = min(scores, key=lambda name: scores[name])
    operators = choices[kept]
    if given.alpha is not None:
        operators = {layer: replace(each, alpha=given.alpha) for layer, each in operators.items()}
    elif kept == "spherical":
        operators = _within_budget(setting, operators, spend_all=True)
    return operators, Search(
        seed=setting.seed,
        training_prompts=min(len(training), len(groups) - count),
        selection_prompts=min(len(selection), count),
        kept=kept,  # type: ignore[arg-type]
        reading=start["reading"],
        steps=steps,
        selection_errors=scores,
        promise=start["promise"],
        vmf_kappa={layer: start["vmf kappa"][layer] for layer in operators},
    )


def _closed_form(
    setting: Setting, training: list[Encoded], selection: list[Encoded], given: Given
) -> dict:
    """The paper's method at its best, and where refinement should start. A checkpoint holds it."""
    bench, depth = setting.bench, len(setting.structure.blocks)
    effort = EFFORTS[given.method]
    layers = given.layers or range(depth // 6, depth)
    readings = [given.reading] if given.reading else get_args(Reading)
    targets = prototypes(bench.runner, _sample(training, effort.prototype), layers, readings)
    profile = Profile(
        Rehearsal(bench, _sample(training, effort.profile), layers[:1]),
        Rehearsal(bench, setting.neutral.training[:PROFILE_PASSAGES], layers[:1]),
        targets,
    )
    singles = single_layers(targets, profile, given)
    pool = _sample(selection + training, effort.halving)
    best = choose_closed_form(setting, nominate(singles, given, effort.nominees), pool)
    refined_layers = given.layers or _spread(sorted(layers, key=profile.leverage)[::-1], depth)
    return {
        "operators": best.operators,
        "reading": best.reading,
        "refined layers": {layer: targets[best.reading][layer] for layer in sorted(refined_layers)},
        "promise": dict(
            sorted({min(each.operators): each.promise for each in singles[::-1]}.items())
        ),
        "vmf kappa": {layer: profile.concentration(layer) for layer in layers},
    }


def _spread(ranked: list[int], depth: int) -> list[int]:
    """The best layers that are not neighbours, since neighbours do much the same."""
    chosen: list[int] = []
    for layer in ranked:
        if all(abs(layer - other) >= max(1, depth // 10) for other in chosen):
            chosen.append(layer)
    return chosen[:REFINED_LAYERS]


def _within_budget(setting: Setting, operators: Operators, spend_all: bool) -> Operators:
    """Scaled by their exact damage on text that training never saw."""
    passages, bench = setting.neutral.calibration[:CALIBRATION_PASSAGES], setting.bench

    def divergence(trying: Operators) -> float:
        return measure_damage(bench.runner, passages, trying, bench.positions)[0].kl

    if not spend_all and divergence(operators) <= MARGIN * setting.budget:
        return operators
    return at_damage(operators, divergence, MARGIN * setting.budget)


def _encoded(setting: Setting, groups: Sequence[Group]) -> list[Encoded]:
    capped = [
        replace(
            each,
            positives=each.positives[:ANSWERS_A_SIDE],
            negatives=each.negatives[:ANSWERS_A_SIDE],
        )
        for each in members(groups)[: TRAINING[0]]
    ]
    return with_content(setting.renderer.examples(capped))


def _sample(examples: list[Encoded], limits: tuple[int, int]) -> list[Encoded]:
    return sample_within(examples[: limits[0]], limits[1])
