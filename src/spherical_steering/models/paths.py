"""The token sequences that a job has to run, before they are packed into batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spherical_steering.data.images import Picture, picture_of
from spherical_steering.data.rendering import Encoded, Tokens
from spherical_steering.models.positions import Where, channels, of_kind, span, within


@dataclass(frozen=True, eq=False)
class Path:
    """Tokens whose tail is *live*: steered, read, or after one that is.

    What comes before the tail is the same under any steering, so it is computed once.
    """

    tokens: Tokens
    strengths: NDArray[np.float32]
    """[live tokens, channels]"""
    targets: Tokens
    """The last `len(targets)` positions are read. Scoring asks how likely these tokens are."""
    answer: int
    """Which answer the reads belong to, counting through all the examples."""
    picture: Picture | None

    @property
    def live_from(self) -> int:
        return len(self.tokens) - len(self.strengths)


def scoring_paths(
    examples: Sequence[Encoded],
    order: Sequence[int],
    positions: Where = "response",
    strengths: Sequence[Any] | None = None,
) -> Iterator[list[Path]]:
    """For each example in `order`, paths that read the log-probability of each answer token.

    `strengths` has a number for each example, or one for each of its channels.
    """
    firsts = first_answers(examples)
    for index in order:
        prompt, answers = examples[index].prompt, examples[index].answers
        spans = np.array([span(each, len(prompt)) for each in channels(positions)])
        steered = within(np.arange(1, len(prompt) + max(map(len, answers)))[:, None], *spans.T)
        picture, is_image = picture_of(prompt), np.zeros(len(steered), bool)
        is_image[: len(prompt)] = picture.is_image if picture else False
        steered &= np.stack(of_kind(is_image, positions), axis=1)
        if (channel := examples[index].channel) is not None and len(spans) > 1:
            steered &= np.arange(len(spans)) == channel
        live_from = min([*np.flatnonzero(steered.any(1))[:1], len(prompt) - 1])
        table = np.where(steered, strengths[index] if strengths else 1.0, 0).astype(np.float32)
        paths = []
        for number, answer in enumerate(answers, firsts[index]):
            tokens = np.concatenate([prompt, answer[:-1]])
            if "newest" in channels(positions):
                # Each token is predicted from a steered position on an unsteered history.
                paths += [
                    Path(tokens[: last + 1], table[-1:], answer[step : step + 1], number, picture)
                    for step, last in enumerate(range(len(prompt) - 1, len(tokens)))
                ]
            else:
                paths.append(Path(tokens, table[live_from : len(tokens)], answer, number, picture))
        yield paths


def reading_paths(examples: Sequence[Encoded], order: Sequence[int]) -> Iterator[list[Path]]:
    """For each example in `order`, unsteered paths that read every token of each answer."""
    firsts = first_answers(examples)
    for index in order:
        prompt = examples[index].prompt
        picture = picture_of(prompt)
        yield [
            Path(
                np.concatenate([prompt, answer]),
                np.zeros((len(answer), 1), "f4"),
                answer,
                number,
                picture,
            )
            for number, answer in enumerate(examples[index].answers, firsts[index])
        ]


def first_answers(examples: Sequence[Encoded]) -> list[int]:
    """The number of each example's first answer, and then the count of all answers."""
    return np.cumsum([0, *(len(example.answers) for example in examples)]).tolist()
