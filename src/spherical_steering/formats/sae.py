"""A sparse autoencoder, reduced to what steering needs: its features and their directions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Literal

import torch
from torch import Tensor

from spherical_steering.errors import SteeringError
from spherical_steering.geometry.site import Site

Normalisation = Literal["none", "constant_norm_rescale", "layer_norm"]


@dataclass(frozen=True, eq=False)
class SAE:
    """One formula covers every architecture.

    With p = (normalised hidden − offset) @ encoder, a feature is relu(gain * p + bias) where
    p > floor, and zero elsewhere. Then only the `keep` largest in each of `groups` equal runs
    of features stay.
    """

    site: Site | None
    encoder: Tensor = field(repr=False)  # [width, features]
    decoder: Tensor = field(repr=False)  # [features, width]
    bias: Tensor = field(repr=False)
    offset: Tensor | None = field(default=None, repr=False)
    gain: Tensor | None = field(default=None, repr=False)
    floor: Tensor | None = field(default=None, repr=False)
    keep: int | None = None
    groups: int = 1
    normalisation: Normalisation = "none"
    # If so, and the model uses LayerNorm, subtract each vector's own mean before `encode`.
    # TransformerLens never centres an RMSNorm model, whatever it was asked to do.
    centred: bool = False
    # It saw a module's own output, and not what a norm after that module makes of it.
    before_norms: bool = False

    @property
    def width(self) -> int:
        return self.decoder.shape[1]

    @property
    def features(self) -> int:
        return self.decoder.shape[0]

    def encode(self, hidden: Tensor) -> Tensor:
        """Maps [..., width] to [..., features], in float32 on the device of `hidden`."""
        if hidden.shape[-1:] != (self.width,):
            raise SteeringError(
                f"This SAE reads vectors of width {self.width}, and got the shape "
                f"{list(hidden.shape)}. Use an SAE that was trained on this model and site."
            )
        hidden = self._normalised(hidden.float())
        if self.offset is not None:
            hidden = hidden - self.offset.to(hidden)
        projected = hidden @ self.encoder.to(hidden)
        scaled = projected if self.gain is None else projected * self.gain.to(hidden)
        values = (scaled + self.bias.to(hidden)).relu()
        if self.floor is not None:
            values = values * (projected > self.floor.to(hidden))
        if self.keep is None:
            return values
        runs = values.unflatten(-1, (self.groups, -1))
        top = runs.topk(self.keep, sorted=False)
        return torch.zeros_like(runs).scatter(-1, top.indices, top.values).flatten(-2)

    def direction(self, features: Sequence[int], weights: Tensor | None = None) -> Tensor:
        """The unit vector along the weighted sum of the features' unit decoder rows."""
        if len(features) == 0:
            raise SteeringError("No SAE feature was given. Name at least one.")
        for feature in features:
            whole = isinstance(feature, Integral) and not isinstance(feature, bool)
            if not whole or not 0 <= feature < self.features:
                raise SteeringError(
                    f"This SAE has no feature {feature!r}. "
                    f"Give whole numbers from 0 to {self.features - 1}."
                )
        # In float64, no float32 weight can overflow or vanish when squared.
        rows = self.decoder[[int(feature) for feature in features]].double()
        weights = rows.new_ones(len(rows)) if weights is None else weights.to(rows)
        if weights.shape != (len(rows),) or not weights.isfinite().all():
            raise SteeringError(f"Give one finite weight for each of the {len(rows)} features.")
        lengths = rows.norm(dim=-1, keepdim=True)
        if not lengths.all():
            raise SteeringError(
                f"Feature {features[int(lengths.argmin())]} has no direction: its decoder row is "
                "zero. Choose another."
            )
        total = weights @ (rows / lengths)
        if total.norm() <= 1e-6 * weights.abs().sum():
            raise SteeringError("These features cancel out. Choose other features or weights.")
        return (total / total.norm()).float()

    def _normalised(self, hidden: Tensor) -> Tensor:
        if self.normalisation == "constant_norm_rescale":
            return torch.nn.functional.normalize(hidden, dim=-1) * self.width**0.5
        if self.normalisation == "layer_norm":
            # Not torch's layer_norm: SAELens adds epsilon to the unbiased deviation itself.
            return (hidden - hidden.mean(-1, keepdim=True)) / (hidden.std(-1, keepdim=True) + 1e-5)
        return hidden
