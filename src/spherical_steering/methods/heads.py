"""What the methods that edit single attention heads share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spherical_steering.errors import SteeringError
from spherical_steering.geometry.site import Site
from spherical_steering.learning.study import Study


def head_sites(study: Study) -> list[Site]:
    return [Site(layer, "heads") for layer in study.layers]


def by_head(study: Study, values: Tensor) -> Tensor:
    """[..., heads * head_dim] as [..., heads, head_dim]. head_dim need not be width / heads."""
    return values.unflatten(-1, (study.structure.heads, -1))


def head_counts(study: Study, given: int | None, tried: Sequence[int]) -> list[int]:
    """The user's count, or those of `tried` that the model has heads for."""
    total = len(study.layers) * study.structure.heads
    if given is not None and given > total:
        raise SteeringError(f"heads is {given}, but these layers have {total}. Give fewer.")
    return [given] if given else list(dict.fromkeys(min(count, total) for count in tried))


def top_heads(
    sites: Sequence[Site], scores: Tensor, count: int, vectors: Tensor
) -> dict[Site, Tensor]:
    """[sites, heads, head_dim] vectors, zero but for the best heads by [sites, heads] scores.

    Sites with none of those heads are left out.
    """
    chosen = torch.zeros(scores.numel(), dtype=torch.bool)
    chosen[scores.flatten().argsort(descending=True, stable=True)[:count]] = True
    return {
        site: (own * mask[:, None]).flatten()
        for site, own, mask in zip(sites, vectors, chosen.view(scores.shape), strict=True)
        if mask.any()
    }
