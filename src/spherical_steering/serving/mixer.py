"""Steers a packed batch in which each request has its own dose. Both engines run this."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from spherical_steering.geometry.site import Site
from spherical_steering.models.positions import within
from spherical_steering.serving.catalogue import Catalogue, Dose


class Mixer:
    """`prepare` runs before each pass of the model, and `edit` inside it.

    With `static_tokens`, every pass does the same work on one lasting buffer of that many tokens,
    as a compiled or a captured graph needs. Without, idle sites and plain tokens are skipped.
    """

    def __init__(
        self, catalogue: Catalogue, devices: Mapping[Site, torch.device], static_tokens: int = 0
    ) -> None:
        every = catalogue.composition.operators
        self.operators = {site: every[site].to(device) for site, device in devices.items()}
        self.channel_sites = [
            set(each.operators)
            for name, each in catalogue.steerings.items()
            for _ in catalogue.channels_of(name)
        ]
        self.is_static, self.active = static_tokens > 0, set(devices if static_tokens else ())
        device = next(iter(devices.values()), None)
        self.strengths = torch.zeros(static_tokens, len(self.channel_sites), device=device)
        self.rows: Tensor | None = None
        self.angles: Tensor | None = None
        """Where it is set before a pass, each token's turn is added to it, in radians."""

    def prepare(self, doses: Sequence[Dose], ends: Tensor, positions: Tensor) -> None:
        """The requests lie one after another, each up to its entry in `ends`."""
        if self.is_static:
            self.strengths.zero_()
        else:
            self.active = {s for dose in doses for e in dose for s in self.channel_sites[e[0]]}
        if not any(doses):
            return
        tokens = torch.arange(len(positions), device=ends.device)
        owners = torch.searchsorted(ends, tokens, right=True)
        strengths = token_strengths(doses, len(self.channel_sites), owners, positions)
        if self.is_static:
            self.strengths[: len(strengths)] = strengths
        else:
            self.rows = strengths.any(-1).nonzero()[:, 0] if len(tokens) > len(doses) else None
            self.strengths = strengths if self.rows is None else strengths[self.rows]

    def edit(self, site: Site, hidden: Tensor) -> Tensor:
        """`hidden` is [..., tokens, width]."""
        operator = self.operators[site]
        if self.is_static:
            return operator(hidden, self.strengths[: hidden.shape[-2]])
        if site not in self.active:
            return hidden
        strengths = self.strengths.to(hidden.device)
        rows = None if self.rows is None else self.rows.to(hidden.device)
        chosen = hidden if rows is None else hidden.index_select(-2, rows)
        if self.angles is not None:
            turned = operator.effect(chosen, strengths).angle.flatten().cpu()
            self.angles[slice(None) if rows is None else rows.cpu()] += turned
        edited = operator(chosen, strengths)
        return edited if rows is None else hidden.index_copy(-2, rows, edited)


def token_strengths(
    doses: Sequence[Dose], channels: int, owners: Tensor, positions: Tensor
) -> Tensor:
    """[tokens, channels], from each token's request and its zero-based position in it."""
    table = np.zeros((len(doses), 4, channels), np.float32)
    for row, dose in enumerate(doses):
        for channel, *entry in dose:
            table[row, :, channel] = entry
    strength, *span = torch.from_numpy(table).to(owners.device, non_blocking=True)[owners].unbind(1)
    return within(positions[:, None] + 1, *span) * strength
