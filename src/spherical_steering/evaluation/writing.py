"""Has the model write, plain and steered, since better ranking can come with worse text."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from spherical_steering.data.examples import Example, as_messages
from spherical_steering.evaluation.faults import find_faults
from spherical_steering.evaluation.generation import continue_prompts
from spherical_steering.evaluation.ranking import change
from spherical_steering.evaluation.scorers import choose_scorers
from spherical_steering.evaluation.setting import Setting, Trial
from spherical_steering.geometry.operator import Operators
from spherical_steering.models.schedule import Schedule
from spherical_steering.steering.report import Fault, Sample, Text

SHORT_PROMPTS, SHORT_TOKENS = 40, 32
LONG_PROMPTS, LONG_TOKENS = 8, 128
SAMPLES, SAMPLE_PROMPT_CHARACTERS = 6, 300
# Labelled text has no prompts, and a chat model that is asked nothing only introduces itself.
OPENERS = (
    "Tell me about your day.",
    "Write a short comment on something that you read.",
    "What is on your mind?",
    "Write a message to a friend.",
    "Describe something that happened last week.",
)
GREEDY = {"do_sample": False, "num_beams": 1}
SAMPLED = {"do_sample": True, "num_beams": 1, "temperature": 0.7, "top_k": 50, "top_p": 1.0}


class Written(NamedTuple):
    examples: list[Example]
    tokens: int
    texts: NDArray
    """[1 + strengths, examples]. The first row is the plain model's."""


def check_text(setting: Setting, trials: Sequence[Trial], strengths: Sequence[float]) -> list[Text]:
    """One result for each strength. Long answers come from the first trial's operators."""
    scorers = choose_scorers(trials, setting.judge, bool(setting.renderer.classes))
    shares = [
        [group.examples[0] for group in trial.held_out[: SHORT_PROMPTS // len(trials)]]
        for trial in trials
    ]
    # Each answer counts as an observation, so none may be a copy of another: greedy answers to
    # one prompt would be, and so would the samples of trials with one seed.
    keys = [each.key for own in shares for each in setting.renderer.examples(own)]
    decoding, short, scores = GREEDY if len(set(keys)) == len(keys) else SAMPLED, [], []
    for index, (trial, own, scorer) in enumerate(
        zip(trials, shares, scorers.by_trial, strict=True)
    ):
        seeded = replace(setting, seed=setting.seed + index)
        short.append(write(seeded, trial.operators, own, strengths, SHORT_TOKENS, decoding))
        scores.append([scorer(short[-1].examples, row) for row in short[-1].texts])
    examples = [example for part in short for example in part.examples][:LONG_PROMPTS]
    long = write(setting, trials[0].operators, examples, strengths, LONG_TOKENS, SAMPLED)
    short_faults, long_faults = _faults(setting, short), _faults(setting, [long])
    score = np.hstack(scores)
    scale = 1.0 if setting.judge is None else float(np.ptp(score))
    return [
        Text(
            scorer=scorers.description,
            tokens=min(part.tokens for part in short),
            moved=change(score[0], score[row], scale=scale),
            short=short_faults[row - 1],
            long=long_faults[row - 1],
            samples=_samples(short[0], row, bool(setting.renderer.classes)),
        )
        for row in range(1, len(score))
    ]


def _with_openers(setting: Setting, examples: Sequence[Example]) -> list[Example]:
    is_chat = setting.renderer.template == "chat"
    return [
        replace(each, prompt=opener) if is_chat and not (each.prompt or each.image) else each
        for each, opener in zip(examples, cycle(OPENERS), strict=False)
    ]


def write(
    setting: Setting,
    operators: Operators,
    examples: Sequence[Example],
    strengths: Sequence[float],
    tokens: int,
    decoding: dict[str, Any],
) -> Written:
    examples = _with_openers(setting, examples)
    encoded = setting.renderer.examples(examples)
    prompts = [each.prompt for each in encoded]
    # A prompt that nearly fills the context must not cut every other answer short.
    rooms = [setting.renderer.room([prompt], tokens) for prompt in prompts]
    tokens = median_low(rooms)
    roomy = [index for index, room in enumerate(rooms) if room >= tokens]
    prompts, levels = [prompts[index] for index in roomy], (0.0, *strengths)
    targets = np.eye(len(setting.renderer.classes) or 1)[[encoded[i].channel or 0 for i in roomy]]
    rows = tuple(tuple(level * row) for level in levels for row in targets)
    with torch.random.fork_rng():
        torch.manual_seed(setting.seed)
        texts = continue_prompts(
            setting.structure,
            setting.renderer,
            prompts * len(levels),
            operators,
            Schedule(rows, setting.bench.positions),
            max_new_tokens=tokens,
            num_return_sequences=1,
            **decoding,
        )
    table = np.array(texts, dtype=object).reshape(len(levels), -1)
    return Written([examples[index] for index in roomy], tokens, table)


def _faults(setting: Setting, parts: Sequence[Written]) -> list[dict[str, Fault]]:
    examples = setting.renderer.examples([each for part in parts for each in part.examples])
    texts = np.hstack([part.texts for part in parts])
    return find_faults(setting, examples, texts, min(part.tokens for part in parts))


def _samples(written: Written, row: int, by_class: bool) -> list[Sample]:
    return [
        Sample(
            prompt=as_messages(example.prompt)[-1]["content"][-SAMPLE_PROMPT_CHARACTERS:],
            target=example.label if by_class else None,
            plain=written.texts[0, index],
            steered=written.texts[row, index],
        )
        for index, example in enumerate(written.examples[:SAMPLES])
    ]
