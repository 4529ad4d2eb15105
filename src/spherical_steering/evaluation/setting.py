"""What a fit and its verdict work with."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

from spherical_steering.data.examples import Example, Prompt
from spherical_steering.data.images import image_key
from spherical_steering.data.neutral import Neutral, bundled_neutral
from spherical_steering.data.rendering import Encoded, Renderer, Tokens
from spherical_steering.data.splits import Group
from spherical_steering.errors import SteeringError, check_count, check_number
from spherical_steering.evaluation.generation import continue_prompts, listed_prompts
from spherical_steering.geometry.operator import Operators
from spherical_steering.learning.budget import DEFAULT_BUDGET
from spherical_steering.learning.rehearsal import Bench, Memory
from spherical_steering.learning.study import Study
from spherical_steering.methods.method import Method
from spherical_steering.models.positions import Where, channels
from spherical_steering.models.runner import Runner
from spherical_steering.models.schedule import Schedule
from spherical_steering.models.structure import Structure

Judge = Callable[[Prompt, str], float]
CACHE_GB = 4.0
FEWEST_REGRESSION_PROMPTS, MOST_REGRESSION_PROMPTS = 24, 240
REGRESSION_TOKENS = 64
DESCRIBE, MOST_DESCRIPTIONS = "Describe the image.", 72


@dataclass(frozen=True)
class Setting:
    structure: Structure
    renderer: Renderer
    bench: Bench
    neutral: Neutral
    budget: float
    seed: int
    instruction: str | None
    judge: Judge | None

    @classmethod
    def checked(
        cls,
        structure: Structure,
        renderer: Renderer,
        positions: Where,
        budget: float = DEFAULT_BUDGET,
        regression_prompts: Iterable[Prompt] | None = None,
        instruction: str | None = None,
        judge: Judge | None = None,
        seed: int = 0,
        cache_gb: float = CACHE_GB,
        examples: Sequence[Example] = (),
    ) -> "Setting":
        budget, seed = check_number("budget", budget, above=0), check_count("seed", seed, 0)
        check_number("seed", seed, below=2**32)
        cache_bytes = int(check_number("cache_gb", cache_gb, above=0) * 1e9)
        if not isinstance(instruction, str | None) or not (judge is None or callable(judge)):
            raise SteeringError("Give instruction as text and judge as a function(prompt, text).")
        if "image" in channels(positions):
            neutral = _descriptions(structure, renderer, examples, regression_prompts)
        elif regression_prompts is None:
            neutral = bundled_neutral(renderer)
        else:
            neutral = _regression(structure, renderer, listed_prompts(regression_prompts), seed)
        if renderer.classes:
            neutral = neutral.dealt(len(renderer.classes))
        bench = Bench(Runner(structure), _for_classes(positions, renderer), Memory(cache_bytes))
        return cls(structure, renderer, bench, neutral, budget, seed, instruction, judge)

    def study(self, training: list[Encoded], selection: list[Encoded], **more: Any) -> Study:
        return Study(self.bench, self.neutral, self.budget, self.seed, training, selection, **more)

    def at(self, positions: Where) -> "Setting":
        return replace(
            self, bench=replace(self.bench, positions=_for_classes(positions, self.renderer))
        )


@dataclass(frozen=True)
class Trial:
    """Operators, prompts that had no part in choosing them, and others to make controls from."""

    operators: Operators
    method: Method | None
    """What fits the like of the operators to shuffled labels, where that is known."""
    held_out: Sequence[Group]
    others: Sequence[Example]


def _for_classes(positions: Where, renderer: Renderer) -> Where:
    return channels(positions)[:1] * len(renderer.classes) or positions


def _descriptions(
    structure: Structure, renderer: Renderer, examples: Sequence[Example], prompts: Any
) -> Neutral:
    """An edit of image tokens does nothing to text alone, so its damage is measured on images."""
    shown = {image_key(each.image): each.image for each in examples if each.image is not None}
    images = [shown[key] for key in sorted(shown)[:MOST_DESCRIPTIONS]]
    if len(images) < FEWEST_REGRESSION_PROMPTS:
        raise SteeringError(
            f"Steering image tokens needs {FEWEST_REGRESSION_PROMPTS} distinct images "
            f"to measure damage on, and there are {len(images)}. Add some, or use other positions."
        )
    asked = [DESCRIBE] if prompts is None else listed_prompts(prompts) or [DESCRIBE]
    asked = list(islice(cycle(asked), len(images)))
    encoded = renderer.prompts(asked, ["A regression prompt"] * len(images), images)
    return _answers(structure, renderer, encoded, "answers about your images")


def _regression(
    structure: Structure, renderer: Renderer, prompts: list[Prompt], seed: int
) -> Neutral:
    """The plain model's own answers to the user's prompts."""
    prompts = [prompt for _, prompt in sorted({repr(prompt): prompt for prompt in prompts}.items())]
    random.Random(seed).shuffle(prompts)
    if not FEWEST_REGRESSION_PROMPTS <= len(prompts) <= MOST_REGRESSION_PROMPTS:
        raise SteeringError(
            f"There are {len(prompts)} distinct regression prompts. Give between "
            f"{FEWEST_REGRESSION_PROMPTS} and {MOST_REGRESSION_PROMPTS}."
        )
    encoded = renderer.prompts(prompts, [f"Regression prompt {i}" for i in range(len(prompts))])
    return _answers(structure, renderer, encoded, "answers to your regression prompts")


def _answers(
    structure: Structure, renderer: Renderer, encoded: list[Tokens], source: str
) -> Neutral:
    plain = Schedule((0.0,) * len(encoded), "response")
    room = renderer.room(encoded, REGRESSION_TOKENS)
    options = {"max_new_tokens": room, "min_new_tokens": min(room, 8), "do_sample": False}
    answers = renderer.texts(continue_prompts(structure, renderer, encoded, {}, plain, **options))
    passages = [
        Encoded(
            prompt, [answer[:room] if len(answer) else renderer.start()], positives=1, ends=False
        )
        for prompt, answer in zip(encoded, answers, strict=True)
    ]
    return Neutral.split(source, passages)
