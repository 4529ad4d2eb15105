"""`sae`: the paper's gated rotation toward features of a sparse autoencoder."""

import os
from functools import cached_property
from typing import Annotated

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from spherical_steering.errors import SteeringError
from spherical_steering.formats.sae import SAE
from spherical_steering.formats.sae_files import load_sae
from spherical_steering.geometry.rotation import Rotation
from spherical_steering.geometry.site import Site
from spherical_steering.learning.activations import read_activations
from spherical_steering.learning.candidates import Candidate
from spherical_steering.learning.study import KEPT_TOKENS, Study, sample
from spherical_steering.methods.rotating import FIRST_STEP, Rotating
from spherical_steering.models.sites import norms_what_it_adds, width_at
from spherical_steering.models.structure import Structure

COUNTS = (16, 1, 4, 64)
TOKENS_AT_ONCE = 256


def _text(path: object) -> object:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


class Features(Rotating):
    """Without `features`, it races a few counts of those that best separate the examples."""

    name = "sae"
    source = "sae"

    sae: Annotated[str, BeforeValidator(_text)] | None = None
    features: Annotated[list[int], Field(min_length=1)] | None = None

    @cached_property
    def _loaded(self) -> tuple[SAE, Site]:
        sae = load_sae(self.sae or "")
        if sae.site is None and len(self.layers or ()) != 1:
            raise SteeringError(
                f"{self.sae} does not say where it reads. Give its block as the layer."
            )
        site = sae.site or Site((self.layers or ())[0])
        if self.layers not in (None, (site.layer,)):
            raise SteeringError(
                f"{self.sae} reads {site}, not {self.layers}. Leave the layers out."
            )
        return sae, site

    def __repr__(self) -> str:
        """Checkpoints know a method by this, and the file at one path can change."""
        if self.sae is None:
            return super().__repr__()
        sae = self._loaded[0]
        sums = [part.sum().item() for part in (sae.encoder, sae.decoder, sae.bias)]
        return f"{super().__repr__()} {sums}"

    def check_model(self, structure: Structure) -> None:
        super().check_model(structure)
        sae, site = self._loaded
        if site.layer >= len(structure.blocks):
            raise SteeringError(
                f"{self.sae} reads {site}, and the model has {len(structure.blocks)} layers. "
                "Use an SAE that was trained on this model."
            )
        if sae.before_norms and site.kind in ("attention", "mlp") and norms_what_it_adds(structure):
            raise SteeringError(
                f"{self.sae} reads a module before its norm, and this model is steered after it. "
                "Use an SAE for a block's output."
            )
        if sae.width != (width := width_at(structure, site)):
            raise SteeringError(
                f"{self.sae} has width {sae.width}, and {site} has width {width}. "
                "Use an SAE that was trained on this model."
            )

    def fit(self, study: Study) -> Candidate:
        sae, site = self._loaded
        if self.features is not None:
            choices = [(self.features, sae.direction(self.features))]
        else:
            gaps, separation = _separation(study, sae, site)
            ranked = separation.argsort(descending=True)[: int((separation > 0).sum())]
            if not len(ranked):
                raise SteeringError(f"No feature of {self.sae} tells the sides apart. Use another.")
            best = [ranked[:count] for count in dict.fromkeys(min(n, len(ranked)) for n in COUNTS)]
            choices = [(each.tolist(), sae.direction(each.tolist(), gaps[each])) for each in best]
        return study.best(
            Candidate(
                {site: Rotation(direction, alpha=FIRST_STEP)},
                {"layers": [site.layer], "features": features},
            )
            for features, direction in choices
        )


def _separation(study: Study, sae: SAE, site: Site) -> tuple[Tensor, Tensor]:
    """Each feature's mean on the positives less that on the negatives, and that over its spread."""
    examples = sample(study.training, (len(study.training), KEPT_TOKENS))
    read = read_activations(study.bench.runner, examples, [site], 0, KEPT_TOKENS, site.kind)
    states = read.states(site, every_token=True)
    # TransformerLens takes the mean out of the residual stream where the norms would ignore it.
    norms = study.structure.blocks[site.layer].modules()
    centred = sae.centred and any(type(each) is torch.nn.LayerNorm for each in norms)
    moments = torch.zeros(2, 2, sae.features)
    for own, side in zip(moments, (states.positives, states.negatives), strict=True):
        for part in side.split(TOKENS_AT_ONCE):
            active = sae.encode(part - part.mean(-1, keepdim=True) if centred else part)
            own += torch.stack([active.sum(0), active.square().sum(0)]) / len(side)
    means, squares = moments.unbind(1)
    gaps = means[0] - means[1]
    return gaps, gaps.abs() / ((squares - means.square()).sum(0).relu() + 1e-9).sqrt()
