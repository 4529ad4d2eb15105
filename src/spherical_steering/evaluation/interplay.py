"""What steerings that are applied together do to each other's behaviour."""

from collections.abc import Sequence

from spherical_steering.data.splits import Group, keyed_members
from spherical_steering.evaluation.ranking import PAIRS, change, metrics
from spherical_steering.evaluation.scoring import score_side_by_side
from spherical_steering.evaluation.setting import Setting
from spherical_steering.steering.composition import Composition
from spherical_steering.steering.report import Behaviour, Report


def measure_behaviour(
    setting: Setting, composition: Composition, own: int, groups: Sequence[Group], report: Report
) -> Behaviour:
    """On the examples of steering number `own`."""
    keys, examples = zip(*keyed_members(groups), strict=True)
    encoded, count = setting.renderer.examples(examples), len(composition.steerings)
    rivals = [(composition.fixed(only), 1.0) for only in (*range(count), None)]
    scored = score_side_by_side(setting.bench.runner, encoded, rivals, setting.bench.positions)
    plain, *alone, together = (metrics(encoded, s)[PAIRS] for s in (scored.plain, *scored.steered))
    under, both = [change(plain, each, keys) for each in alone], change(plain, together, keys)
    return Behaviour(
        under=under,
        together=both,
        against_alone=change(alone[own], together, keys),
        kept=both.gain / under[own].gain if under[own].low > 0 else None,
        report=report,
    )
