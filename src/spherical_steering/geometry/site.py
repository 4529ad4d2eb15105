"""A place in a model where hidden states can be read or edited."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

Kind = Literal[
    "block",
    "input",
    "attention_norm",
    "heads",
    "attention",
    "middle",
    "mlp_norm",
    "mlp",
    "module",
    "channels",
]

DESCRIPTIONS: dict[Kind, str] = {
    "block": "a block's output",
    "input": "a block's input",
    "attention_norm": "the output of the norm before attention",
    "heads": "the outputs of the attention heads",
    "attention": "what attention adds to the residual stream",
    "middle": "the input of the norm before the MLP",
    "mlp_norm": "the output of the norm before the MLP",
    "mlp": "what the MLP adds to the residual stream",
}


class Site(NamedTuple):
    layer: int
    kind: Kind = "block"
    module: str = ""
    """For the kinds "module" and "channels", whose vectors lie along the last and the second axis
    of a named module's output. Their layer is zero."""

    def __str__(self) -> str:
        return self.module or f"{DESCRIPTIONS[self.kind]} at layer {self.layer}"


def last_untouched(sites: Iterable[Site]) -> int:
    """The highest block that can run before any of these sites is edited, or -1."""
    return min(site.layer - (site.kind != "block") for site in sites)


def layers_of(sites: Iterable[Site]) -> list[int]:
    return sorted({site.layer for site in sites})
