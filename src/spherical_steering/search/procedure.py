"""One run of the search, from the examples it may see to operators within the budget."""

from collections.abc import Sequence
from dataclasses import replace

from spherical_steering.data.content import with_content
from spherical_steering.data.rendering import Encoded
from spherical_steering.data.splits import Group, in_turns, members
from spherical_steering.errors import SteeringError
from spherical_steering.evaluation.setting import Setting
from spherical_steering.geometry.operator import Operators
from spherical_steering.learning.candidates import Candidate
from spherical_steering.learning.checkpoint import Checkpoint
from spherical_steering.learning.gating import gated
from spherical_steering.learning.study import SELECTION, TRAINING, Study, sample
from spherical_steering.methods.method import Method
from spherical_steering.steering.report import Search

ANSWERS_A_SIDE = 12
SELECTION_SHARE, FEWEST_TO_SELECT = 0.1, 8


def make_study(setting: Setting, groups: Sequence[Group], methods: Sequence[Method]) -> Study:
    """One that all these methods can share. `groups` are already shuffled."""
    count = _selected(groups)
    return setting.study(
        training=sample(_encoded(setting, groups[count:]), TRAINING),
        selection=sample(_encoded(setting, groups[:count]), SELECTION),
        reads=frozenset(kind for method in methods for kind in method.reads),
    )


def search(
    study: Study, groups: Sequence[Group], method: Method, checkpoint: Checkpoint
) -> tuple[Operators, Search]:
    """`groups` are those that the study was made from."""

    def run() -> tuple[Operators, str]:
        chosen = _choose(replace(study, given_layers=method.layers, checkpoint=checkpoint), method)
        count = _selected(groups)
        record = Search(
            seed=study.seed,
            training_prompts=min(len(study.training), len(groups) - count),
            selection_prompts=min(len(study.selection), count),
            settings=chosen.settings,
            **dict(chosen.details, kept=chosen.details.get("kept", method.name)),
        )
        return chosen.operators, record.model_dump_json()

    operators, record = checkpoint.once("search", run)
    return operators, Search.model_validate_json(record)


def _choose(study: Study, method: Method) -> Candidate:
    chosen = method.fit(study)
    if not isinstance(chosen, Candidate) or not chosen.operators:
        raise SteeringError(f"The fit of {method.name!r} must return a Candidate with operators.")
    if method.gate and not method.own_gate:
        chosen = gated(study, chosen, method.given_gate)
    operators = chosen.operators
    if (alpha := method.given_size) is not None:
        operators = {site: replace(each, alpha=alpha) for site, each in operators.items()}
    elif chosen.scaling != "done":
        operators = study.within_budget(operators, grow=chosen.scaling == "spend")
    return replace(chosen, operators=operators)


def _selected(groups: Sequence[Group]) -> int:
    count = min(max(round(SELECTION_SHARE * len(groups)), FEWEST_TO_SELECT), SELECTION[0])
    return count if len(groups) >= 5 * FEWEST_TO_SELECT else 0


def _encoded(setting: Setting, groups: Sequence[Group]) -> list[Encoded]:
    examples = members(groups)
    if setting.renderer.classes:  # So that the cap spares rare classes.
        examples = in_turns(examples, lambda each: each.label)
    capped = [
        replace(
            each,
            positives=each.positives[:ANSWERS_A_SIDE],
            negatives=each.negatives[:ANSWERS_A_SIDE],
        )
        for each in examples[: TRAINING[0]]
    ]
    return with_content(setting.renderer.examples(capped))
