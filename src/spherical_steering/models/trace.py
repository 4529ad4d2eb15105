"""A per-token record of what a steering did."""

import torch
from torch import Tensor

from spherical_steering.geometry.operator import Effect
from spherical_steering.geometry.site import Site

Key = int | Site


class Trace:
    """For the latest sequence run, each steered site's [rows, tokens] of three measures.

    Column `i` is input token `i`, whose hidden state predicts token `i + 1`. After `generate`
    there is so one column fewer than in the returned sequences. A block's output is keyed by its
    layer, and any other site by its `Site`.
    """

    def __init__(self) -> None:
        self._pieces: dict[Key, list[tuple[int, Tensor]]] = {}

    @property
    def cosine(self) -> dict[Key, Tensor]:
        """The cosine that the gate reads, before the edit."""
        return self._measure(0)

    @property
    def step(self) -> dict[Key, Tensor]:
        """The share of the way to a rotation's target, or else the move over the norm."""
        return self._measure(1)

    @property
    def angle(self) -> dict[Key, Tensor]:
        """How far the hidden state turned, in radians."""
        return self._measure(2)

    def _repr_html_(self) -> str:
        from spherical_steering.reports.documents import trace_document

        return trace_document(self)._repr_html_()

    def record(self, site: Site, first_column: int, effect: Effect) -> None:
        key = site.layer if site.kind == "block" else site
        values = torch.cat(list(effect), dim=-1).detach()
        if first_column == 0:
            self._pieces[key] = []
        self._pieces.setdefault(key, []).append((first_column, values))

    def finish(self, ended: Tensor) -> None:
        """Fits the record to the returned tokens. `ended` is true from a row's last one on."""
        for key in self._pieces:
            values = self._joined(key)[:, : ended.shape[1]]
            values[..., 1:] *= ~ended.cpu()[:, : values.shape[1], None]
            self._pieces[key] = [(0, values)]

    def _measure(self, index: int) -> dict[Key, Tensor]:
        return {key: self._joined(key)[..., index] for key in self._pieces}

    def _joined(self, key: Key) -> Tensor:
        """Later pieces win: assisted decoding runs rejected columns again."""
        first, last = self._pieces[key][-1]
        joined = torch.zeros(len(last), first + last.shape[1], 3)
        for first, values in self._pieces[key]:
            window = joined[:, first : first + values.shape[1]]
            window.copy_(values[:, : window.shape[1]])
        return joined
