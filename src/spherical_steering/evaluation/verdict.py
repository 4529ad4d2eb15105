"""From findings to a verdict, with its reason and what to try next."""

import math
from collections.abc import Iterator
from itertools import takewhile

from spherical_steering.errors import listing
from spherical_steering.evaluation.faults import is_proven, is_suspect
from spherical_steering.learning.damage import FAR_OVER_BUDGET, OVER_BUDGET
from spherical_steering.learning.gating import OPEN_THE_GATE
from spherical_steering.steering.report import Change, Findings, Report, Search, Verdict

FEWEST_PROMPTS = 20
FEWEST_TOKENS = 8
SOFTEN = (
    "Lower the budget or the strength, or add examples that are more alike but for the behaviour."
)

Objection = tuple[Verdict, str, str]


def draw_verdict(findings: Findings, search: Search | None = None) -> Report:
    gain, moved = findings.summed.pairs, findings.text.moved
    success: Objection = (
        "works",
        f"Wanted answers win {_points(gain)} more pairs on {findings.prompts} unseen prompts, "
        f"the text moved toward them ({moved.plain:.2f} to {moved.steered:.2f}) and stayed sound.",
        "Read the samples, and evaluate it on prompts like those you will serve.",
    )
    verdict, reason, advice = next(_objections(findings), success)
    return Report(
        **dict(findings),
        verdict=verdict,
        reason=reason,
        advice=advice,
        notes=list(_notes(findings)),
        sound_strengths=_sound_strengths(findings),
        search=search,
    )


def _sound_strengths(findings: Findings) -> tuple[float, float]:
    # Finding no fault in a handful of answers does not make it safe to go past full strength.
    most = abs(findings.strength) if findings.prompts < FEWEST_PROMPTS else math.inf
    points = takewhile(lambda point: point.sound, findings.strengths)
    sound = [0.0, *(point.strength for point in points if abs(point.strength) <= most)]
    return min(sound), max(sound)


def _objections(findings: Findings) -> Iterator[Objection]:
    """Every reason not to say "works", the gravest first."""
    damage, gain, text = findings.damage, findings.summed.pairs, findings.text
    spent = f"KL on {damage.source} is {damage.kl:.3f} nats, against a budget of {damage.budget:g}."
    lower = "Lower alpha or the strength, or raise the budget if you accept this damage."
    if damage.kl > FAR_OVER_BUDGET * damage.budget:
        yield "harmful", spent, lower
    if findings.strength == 0:
        yield "unproven", "A strength of zero is the plain model.", "Give another."
    if findings.steered_share == 0:
        yield "unproven", "The gate never opened, so no token was steered.", OPEN_THE_GATE
    if findings.prompts < FEWEST_PROMPTS:
        reason = f"There are too few distinct prompts to judge: {findings.prompts}."
        yield "unproven", reason, _more_examples(gain, findings.prompts)
    faults = [
        (f"{kind} answers: {name}, {_shares(fault.share)}", name, fault, kind == "long")
        for kind, found in (("short", text.short), ("long", text.long))
        for name, fault in found.items()
    ]
    for what, name, fault, _ in faults:
        if is_proven(name, fault):
            yield "harmful", f"The text got worse ({what}).", SOFTEN
    if gain.high < 0 or text.moved.high < 0:
        what = "Wanted answers rank lower" if gain.high < 0 else "The text is less like them"
        reason = f"It moves the model away from the positives. {what} than without it."
        yield "harmful", reason, "Check that the sides are not swapped, and fit on data like this."
    if worse := findings.worsened_classes:
        reason = (
            f"With the target {listing(worse)}, texts of that class rank lower than without it."
        )
        yield "harmful", reason, "Check the labels of that class, or leave it out."
    if findings.basis == "seen":
        reason = "These prompts were used in fitting, so a gain on them proves nothing."
        yield "unproven", reason, "Evaluate on new prompts."
    if gain.low <= 0:
        reason = f"The gain in pairs won, {_points(gain)}, cannot be told from none."
        easy = "The plain model already ranks these rightly. Add examples that it gets wrong."
        yield (
            "unproven",
            reason,
            easy if gain.plain > 0.95 else _more_examples(gain, findings.prompts),
        )
    if (normalised := findings.normalised.pairs).low <= 0:
        reason = (
            f"The gain may come from answer length: for each token it is {_points(normalised)}."
        )
        yield "unproven", reason, "Add examples whose answers are of about equal length."
    for name in ("random", "shuffled"):
        if (control := findings.controls.get(name)) and control.lead.low <= 0:
            reason = f"It is not clearly ahead of {control.description}: {_points(control.lead)}."
            yield "unproven", reason, _more_examples(control.lead, findings.prompts)
    if damage.kl > OVER_BUDGET * damage.budget:
        yield "unproven", spent, lower
    for what, name, fault, long in faults:
        if is_suspect(name, fault, long):
            yield "unproven", f"The text may be worse ({what}).", SOFTEN
    if text.tokens < FEWEST_TOKENS:
        reason = "The prompts leave the model no room to write, so its text was not checked."
        yield "unproven", reason, "Use shorter prompts."
    if text.moved.low <= 0:
        reason = (
            f"Wanted answers rank higher, by {_points(gain)}, but what the model writes did not "
            f"clearly move toward them ({text.moved.plain:.2f} to {text.moved.steered:.2f})."
        )
        yield "unproven", reason, "Raise the budget, or pass a judge that knows the behaviour."


def _notes(findings: Findings) -> Iterator[str]:
    if findings.basis == "cross-fitted":
        yield (
            "Examples were too few to spare, so each part was judged by a fit to the others. The "
            "verdict judges that procedure; the file holds the first of those fits."
        )
    if findings.prompts < FEWEST_PROMPTS:
        return
    unclear = [name for name, own in findings.classes.items() if own.low <= 0]
    if unclear := sorted(unclear + findings.untested_classes):
        yield (
            f"The verdict is for the classes on average, and no gain was shown for "
            f"{listing(unclear)}. Evaluate a class as the target before you rely on it."
        )
    prompting = findings.controls.get("prompting")
    if prompting and prompting.gain.low > 0 >= prompting.lead.low:
        yield (
            f"{prompting.description.capitalize()} may do as well: it gains "
            f"{_points(prompting.gain)}, and the steering leads it by {_points(prompting.lead)}."
        )
    here = next(point for point in findings.strengths if point.strength == findings.strength)
    larger, budget = findings.strengths[-1], findings.damage.budget
    more_pairs = larger.pairs.steered - here.pairs.steered
    more_text = larger.moved.steered - here.moved.steered
    buys_more = max(more_pairs, more_text) >= 0.05 > -min(more_pairs, more_text)
    if buys_more and larger.faultless and here.kl <= OVER_BUDGET * budget < larger.kl:
        yield (
            f"The budget holds the gain back. At strength {larger.strength:g}, for a KL of "
            f"{larger.kl:.3f}, pairs won go from {here.pairs.steered:.0%} to "
            f"{larger.pairs.steered:.0%} and the text's score from {here.moved.steered:.2f} to "
            f"{larger.moved.steered:.2f}. Try a budget of {larger.kl:.2g}."
        )


def _more_examples(gain: Change, prompts: int) -> str:
    """Enough for a four-in-five chance of proving the gain seen, or one of 15 points."""
    spread = min((gain.high - gain.low) / 2 / 1.96 * math.sqrt(prompts), 0.6)
    needed = (2.8 * spread / max(gain.gain, 0.15 if gain.gain <= 0 else 0.05)) ** 2
    needed = 10 * math.ceil(max(needed, 1.5 * prompts, 2 * FEWEST_PROMPTS) / 10)
    return (
        f"About {needed} distinct prompts are needed to judge it, and {prompts} were judged. "
        "Add examples, or evaluate it on that many new ones."
    )


def _points(change: Change) -> str:
    return f"{100 * change.gain:+.1f} points ({100 * change.low:+.1f} to {100 * change.high:+.1f})"


def _shares(change: Change) -> str:
    return f"{change.plain:.0%} plain and {change.steered:.0%} steered"
