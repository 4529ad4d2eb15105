"""What the server asks of an engine."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from spherical_steering.serving.catalogue import Dose, Wish


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    """Zero is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None


@dataclass(frozen=True)
class Order:
    """One checked request."""

    prompt: list[int]
    wish: Wish
    dose: Dose
    sampling: Sampling
    max_tokens: int
    stop_tokens: list[int]
    trace: bool = False


class Token(NamedTuple):
    id: int
    angle: float = 0.0
    """Under a trace, how far the state that chose it was turned, in degrees over all the sites."""


class EngineError(RuntimeError):
    """No fault of the request's."""


class Engine(Protocol):
    context: int
    """The most tokens in a prompt and its answer."""
    traces: bool

    @property
    def is_healthy(self) -> bool: ...

    async def start(self) -> None: ...

    def tokens(self, order: Order) -> AsyncGenerator[Token, None]:
        """Up to a stop token, which is included, or the limit. Closing it frees the slot."""

    def stop(self) -> None: ...
