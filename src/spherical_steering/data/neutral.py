"""Ordinary text, on which a steering should change as little as it can."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from spherical_steering.data.rendering import Encoded, Renderer
from spherical_steering.data.tables import read_rows

BUNDLED = Path(__file__).parent / "bundled"
PASSAGE_TOKENS = 80
REQUESTS = (
    "Write a short passage.",
    "Show me an excerpt from a document.",
    "Can you give me a sample of some text?",
    "Continue the page that I was reading.",
    "What does the next paragraph say?",
)


@dataclass(frozen=True)
class Neutral:
    """Three parts, so that the damage which is reported was neither trained on nor tuned to."""

    source: str
    training: Sequence[Encoded]
    calibration: Sequence[Encoded]
    judging: Sequence[Encoded]

    @classmethod
    def split(cls, source: str, passages: Sequence[Encoded]) -> "Neutral":
        part = min(len(passages) // 3, 40)
        return cls(source, passages[2 * part :], passages[part : 2 * part], passages[:part])

    def dealt(self, channels: int) -> "Neutral":
        """Each class in turn is the target, so that damage is the mean over the classes."""
        parts = (self.training, self.calibration, self.judging)
        own = (
            [
                replace(part[n % len(part)], channel=n % channels)
                for n in range(max(len(part), channels))
            ]
            for part in parts
        )
        return Neutral(self.source, *own)


def bundled_neutral(renderer: Renderer) -> Neutral:
    """The start of each bundled passage.

    Under a chat template every second one is an assistant's reply. Otherwise a gate could learn
    to open on the template alone, and every chat answer would pay while the text looked unharmed.
    """
    texts = [row.text("text") for row in read_rows(BUNDLED / "neutral.jsonl")]
    requests = renderer.prompts(REQUESTS, REQUESTS) if renderer.template == "chat" else []
    # The first token has a huge norm, and no response ever starts there.
    start = renderer.texts([""], special=True)[0][:1]
    limit = renderer.context or np.inf
    passages = []
    for index, tokens in enumerate(renderer.texts(texts)):
        prompt = requests[index % len(requests)] if requests and index % 2 else None
        if prompt is None or len(prompt) > limit / 2:
            prompt, tokens = np.split(np.concatenate([start, tokens]), [2])
        room = int(min(PASSAGE_TOKENS, limit - len(prompt)))
        passages.append(Encoded(prompt, [tokens[:room]], positives=1, ends=False))
    return Neutral.split("bundled neutral text", passages)
