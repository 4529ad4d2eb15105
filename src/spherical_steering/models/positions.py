"""Which of a sequence's tokens are steered."""

from typing import Any, Literal, NamedTuple

from spherical_steering.errors import check_choice

Positions = Literal["response", "all", "newest", "last", "edges", "text", "image"]
Where = Positions | tuple[Positions, ...]
"""Steerings that are applied together each have their own, and a channel of the strengths."""

BY_KIND = frozenset({"text", "image"})
EDGE_TOKENS = 7
ENDLESS = 2**30


class Span(NamedTuple):
    """The steered tokens, counting real tokens from one: up to `head`, and `first` to `last`."""

    head: int
    first: int
    last: int


def span(positions: Positions, prompt_length: int) -> Span:
    match positions:
        case "all" | "text" | "image":
            return Span(0, 1, ENDLESS)
        case "last":
            return Span(0, prompt_length, prompt_length)
        case "edges":
            edge = min(EDGE_TOKENS, prompt_length // 2)
            return Span(edge, prompt_length - edge + 1, prompt_length)
        case _:
            return Span(0, prompt_length, ENDLESS)


def within(rank: Any, head: Any, first: Any, last: Any) -> Any:
    """Whether tokens lie in a span. Arrays and tensors broadcast."""
    return (rank >= 1) & ((rank <= head) | ((rank >= first) & (rank <= last)))


def of_kind(is_image: Any, where: Where) -> list:
    """For each channel, whether tokens are of the kind that it steers."""
    kinds = {"image": is_image, "text": ~is_image}
    return [kinds.get(each, is_image | True) for each in channels(where)]


def channels(where: Where) -> tuple[Positions, ...]:
    return (where,) if isinstance(where, str) else where


def checked_positions(positions: Any) -> Positions:
    """The rest belong to the methods that have them."""
    return check_choice("positions", positions, ("response", "all", "newest", "text", "image"))
