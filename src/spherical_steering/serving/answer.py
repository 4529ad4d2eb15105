"""An answer's text as its tokens arrive, cut at the first stop string."""

import re
from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from spherical_steering.serving.engine import Order

BYTE = re.compile("<0x[0-9A-F]{2}>")


class Answer:
    def __init__(self, tokenizer: Any, order: Order, stops: Sequence[str]) -> None:
        self.tokenizer, self.order, self.stops = tokenizer, order, stops
        self.stream = DecodeStream(skip_special_tokens=True)
        self.tokens: list[int] = []
        self.finish_reason: str | None = None
        self._streamed, self._decoded, self._held = 0, 0, ""

    def add(self, token: int) -> str:
        """The text that is now certain: whole characters that no stop string could start with."""
        self.tokens.append(token)
        if token in self.order.stop_tokens:
            self.finish_reason = "stop"
            return self._rest(self.tokens[:-1])
        if len(self.tokens) == self.order.max_tokens:
            self.finish_reason = "length"
            return self._rest(self.tokens)
        # One bad byte spoils the whole run of byte tokens that it is in, so a run waits for its
        # end. Special tokens leave no text, and so end nothing.
        backend = self.tokenizer.backend_tokenizer
        if BYTE.fullmatch(backend.id_to_token(token) or "") or not backend.decode([token, token]):
            return ""
        waiting, self._streamed = self.tokens[self._streamed :], len(self.tokens)
        return self._release(self.stream.step(backend, waiting) or "")

    def _rest(self, tokens: list[int]) -> str:
        whole = self.tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=True)
        return self._release(whole[self._decoded :])

    def _release(self, piece: str) -> str:
        text, self._decoded = self._held + piece, self._decoded + len(piece)
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            self.finish_reason = "stop"
            return text[: min(found)]
        doubtful = (
            start
            for start in range(0 if self.finish_reason else len(text))
            if any(stop.startswith(text[start:]) for stop in self.stops)
        )
        certain = next(doubtful, len(text))
        self._held = text[certain:]
        return text[:certain]
