"""A prompt with the answers that are wanted and those that are not."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from spherical_steering.errors import SteeringError

Message = Mapping[str, str]
Prompt = str | Sequence[Message]


@dataclass(frozen=True)
class Example:
    """One prompt and its answers. Unpaired text has an empty prompt and only one side.

    The first positive is the best answer: it is the one that MC1 ranks.
    """

    prompt: Prompt = ""
    positives: Sequence[str] = ()
    negatives: Sequence[str] = ()
    label: str | None = None
    """The class that labelled text came with."""
    source: str | None = field(default=None, compare=False)
    """Where the example was read, such as "pairs.csv, row 4". Error messages quote it."""
    image: Any = None
    """For a vision-language model: a path or a PIL image, shown with the prompt."""

    def __post_init__(self) -> None:
        where = self.source or "Example"
        check_prompt(self.prompt, where)
        check_image(self.image, where)
        for side in ("positives", "negatives"):
            object.__setattr__(self, side, _checked_answers(getattr(self, side), side, where))
        if not self.answers:
            raise SteeringError(f"{where} has no answers. Give it positives, negatives or both.")

    @property
    def answers(self) -> list[str]:
        """The positives, then the negatives."""
        return [*self.positives, *self.negatives]

    @property
    def class_name(self) -> str:
        """The label as a class is known, whatever its letter case."""
        return str(self.label).casefold()


def as_messages(prompt: Prompt) -> Sequence[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def check_prompt(prompt: object, where: str) -> None:
    """Refuse anything but text or a list of chat messages."""
    if isinstance(prompt, str):
        return
    if not (isinstance(prompt, Sequence) and prompt and all(map(_is_message, prompt))):
        raise SteeringError(
            f"{where}: the prompt must be text or a list of messages, each with a text "
            f"'role' and 'content'; got {prompt!r:.80}."
        )


def check_image(image: object, where: str) -> None:
    if not (image is None or isinstance(image, str | os.PathLike) or hasattr(image, "getbands")):
        raise SteeringError(f"{where}: the image is {image!r:.60}. Give a path or a PIL image.")


def check_examples(examples: Iterable[Example]) -> list[Example]:
    """The examples as a list, refusing an empty one and anything that is not an Example."""
    if isinstance(examples, str | Mapping) or not isinstance(examples, Iterable):
        raise SteeringError(
            f"Expected a list of Example, got {examples!r:.80}. Read a file with load_examples."
        )
    listed = list(examples)
    if not listed:
        raise SteeringError("There are no examples. Give at least one.")
    for index, example in enumerate(listed):
        if not isinstance(example, Example):
            raise SteeringError(
                f"Example {index} is {example!r:.80}. Build it with "
                "Example(prompt=..., positives=[...], negatives=[...])."
            )
    return listed


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and all(
        isinstance(message.get(key), str) for key in ("role", "content")
    )


def _checked_answers(answers: object, side: str, where: str) -> list[str]:
    if isinstance(answers, str) or not isinstance(answers, Sequence):
        raise SteeringError(f"{where}: {side} must be a list of texts; got {answers!r:.80}.")
    for answer in answers:
        if not isinstance(answer, str):
            raise SteeringError(f"{where}: the answer {answer!r:.80} is not text. Quote it.")
        if not answer.strip():
            raise SteeringError(f"{where} has an empty answer in its {side}. Fill or remove it.")
    return list(answers)
