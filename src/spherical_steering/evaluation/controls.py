"""Other ways to win pairs, which a steering has to beat."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from spherical_steering.data.examples import Example, Prompt, as_messages
from spherical_steering.data.rendering import Encoded, Renderer, sample_within
from spherical_steering.errors import SteeringError
from spherical_steering.evaluation.ranking import PAIRS, metrics
from spherical_steering.evaluation.setting import Setting, Trial
from spherical_steering.geometry.operator import Operators
from spherical_steering.geometry.rotation import Rotation
from spherical_steering.geometry.site import last_untouched
from spherical_steering.learning.budget import at_damage
from spherical_steering.learning.directions import random_like
from spherical_steering.learning.rehearsal import Rehearsal

MATCHING_PASSAGES = 16
SHOTS = 4
SHOT_TOKENS = 512
SHUFFLED_EXAMPLES, SHUFFLED_TOKENS = 64, 1000


def control_operators(setting: Setting, trial: Trial) -> dict[str, list[Operators]]:
    """A random direction and a fit to shuffled labels, each at the steering's own damage.

    Each comes with its mirror image, and the two share the prompts. One alone can point the
    right way by luck; what both gain does not come from the labels.
    """
    # Controls choose nothing, so they are matched on the text whose damage is reported.
    passages = setting.neutral.judging[:MATCHING_PASSAGES]
    pairs = {
        "random": [random_like(trial.operators, setting.seed, sign) for sign in (1, -1)],
        "shuffled": _shuffled_fits(setting, trial),
    }
    # A fit to other labels may choose other heads, and so other layers.
    starts = {last_untouched(each) for each in (trial.operators, *pairs["shuffled"])}
    neutral = Rehearsal(setting.bench, passages, starts)
    damage = neutral.divergence(trial.operators)
    # A rotation's control starts near the right size, and others' may be far from it.
    tries = 2 if all(isinstance(each, Rotation) for each in trial.operators.values()) else 4
    return {
        name: [at_damage(operators, neutral.divergence, damage, tries) for operators in pair]
        for name, pair in pairs.items()
        if pair
    }


def length_scores(examples: Sequence[Encoded], others: Sequence[Encoded]) -> tuple[str, Tensor]:
    """Scores that prefer short answers, or long ones if that serves the other examples better."""

    def lengths(of: Sequence[Encoded]) -> Tensor:
        return torch.tensor([len(answer) for each in of for answer in each.answers]).double()

    longer, shorter = (metrics(others, sign * lengths(others))[PAIRS].sum() for sign in (1, -1))
    sign, name = (1, "longest") if longer > shorter else (-1, "shortest")
    return f"picking the {name} answer", sign * lengths(examples)


def try_instruction(setting: Setting, examples: Sequence[Example]) -> None:
    """An instruction that does not fit the context should fail before a search, not after."""
    if setting.instruction is not None:
        _told(setting, examples, setting.instruction)


def prompted(
    setting: Setting, examples: Sequence[Example], others: Sequence[Example]
) -> tuple[str, list[Encoded]] | None:
    """The examples behind the user's instruction, or behind as many solved ones as fit."""
    renderer = setting.renderer
    if (instruction := setting.instruction) is not None:
        return "prompting with your instruction", _told(setting, examples, instruction)
    if any(each.image is not None for each in (*examples, *others)):
        return None  # A prompt holds one image, so it has no room for solved examples.
    found: dict[int, Encoded] = {}
    for label in {each.label if renderer.classes else None for each in examples}:
        own = [each for each in others if label in (None, each.label)]
        shown = [n for n, each in enumerate(examples) if label in (None, each.label)]
        if (solved := _after_shots(renderer, [examples[n] for n in shown], own)) is None:
            return None
        count = solved[0]
        found |= dict(zip(shown, solved[1], strict=True))
    return f"prompting with {count} of the examples", [found[n] for n in range(len(examples))]


def _after_shots(
    renderer: Renderer, examples: Sequence[Example], others: Sequence[Example]
) -> tuple[int, list[Encoded]] | None:
    candidates = others[: 8 * SHOTS]
    sizes = [len(each.prompt) + len(each.answers[0]) for each in renderer.examples(candidates)]
    short = [each for each, size in zip(candidates, sizes, strict=True) if size <= SHOT_TOKENS]
    shots = (short or list(candidates))[: SHOTS if short else 1]
    while shots:
        try:
            shown = [
                replace(each, prompt=_after(shots, each.prompt, renderer.template == "chat"))
                for each in examples
            ]
            return len(shots), renderer.examples(shown)
        except SteeringError:  # Too long for the context.
            shots = shots[:-1]
    return None


def _shuffled_fits(setting: Setting, trial: Trial) -> list[Operators]:
    """The same recipe, cut short, with the sides of half the prompts swapped."""
    if trial.method is None or any(site.module for site in trial.operators):
        return []
    encoded = setting.renderer.examples(trial.others[:SHUFFLED_EXAMPLES])
    sample, fits = sample_within(encoded, SHUFFLED_TOKENS), []
    for odd in (0, 1):
        # The prompts are in random order already.
        shuffled = [
            _swapped(each) if index % 2 == odd else each for index, each in enumerate(sample)
        ]
        study = setting.study(
            shuffled,
            selection=[],
            given_layers=trial.method.layers,
            reads=frozenset(trial.method.reads),
            quick=True,
        )
        try:
            fits.append(trial.method.refit(study, trial.operators))
        except SteeringError:  # The shuffled classes are identical.
            return []
    return fits if all(fits) else []


def _swapped(example: Encoded) -> Encoded:
    wanted, unwanted = example.wanted, example.unwanted
    return replace(example, answers=unwanted + wanted, positives=len(unwanted))


def _told(setting: Setting, examples: Sequence[Example], instruction: str) -> list[Encoded]:
    told = [
        replace(
            each,
            prompt=_instructed(each.prompt, instruction.replace("{target}", str(each.label or ""))),
        )
        for each in examples
    ]
    try:
        return setting.renderer.examples(told)
    except SteeringError as error:
        raise SteeringError(f"With the instruction before it, {error}") from error


def _instructed(prompt: Prompt, instruction: str) -> Prompt:
    if isinstance(prompt, str):
        return f"{instruction}\n\n{prompt}"
    return [*prompt[:-1], {**prompt[-1], "content": f"{instruction}\n\n{prompt[-1]['content']}"}]


def _after(shots: Sequence[Example], prompt: Prompt, chat: bool) -> Prompt:
    if not chat:
        return "".join(f"{shot.prompt}{shot.positives[0]}\n\n" for shot in shots) + str(prompt)
    turns = [
        turn
        for shot in shots
        for turn in [*as_messages(shot.prompt), {"role": "assistant", "content": shot.positives[0]}]
        if turn["role"] != "system"
    ]
    own = as_messages(prompt)
    system = int(own[0]["role"] == "system")
    return [*own[:system], *turns, *own[system:]]
