"""Moves along the sphere. No function has a data-dependent branch."""

import math

import torch
from torch import Tensor

TINY = 1e-12
# Nearer than this to the antipode, the way to the target is mostly float32 rounding error.
ANTIPODE = math.pi - 3e-4


def length(vectors: Tensor) -> Tensor:
    """The norm along the last axis, which is kept, floored so that it can divide."""
    return torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).clamp_min(TINY)


def unit(vectors: Tensor) -> Tensor:
    """Vectors scaled to length one. Zero stays zero."""
    return vectors / length(vectors)


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Not a matrix product, which autocast or TF32 would compute in low precision."""
    return (a * b).sum(-1, keepdim=True)


def perpendicular(direction: Tensor) -> Tensor:
    """A fixed unit vector at right angles to each unit vector."""
    axes = torch.arange(direction.shape[-1], device=direction.device)
    axis = axes == direction.abs().argmin(-1, keepdim=True)
    return unit(axis.to(direction.dtype) - dot(axis, direction) * direction)


def bearing(point: Tensor, target: Tensor, cosine: Tensor, detour: Tensor) -> tuple[Tensor, Tensor]:
    """The unit tangent at `point` that leads to `target`, and the angle between the two.

    Every way from the antipode is equally short, so there `detour` is taken.
    """
    toward = torch.addcmul(target, cosine, point, value=-1)
    sine = length(toward)
    angle = torch.atan2(sine, cosine)
    return torch.where(angle > ANTIPODE, detour, toward / sine), angle


def travel(vectors: Tensor, norm: Tensor, heading: Tensor, angle: Tensor) -> Tensor:
    """Turn vectors of length `norm` by `angle` along a unit tangent. Exact at angle zero."""
    moved = torch.addcmul(vectors * angle.cos(), heading, angle.sin() * norm)
    return moved * (norm / length(moved))


def effective_rank(rows: Tensor) -> float:
    """The exponential of the singular values' entropy (Roy and Vetterli), without centring."""
    values = torch.linalg.svdvals(rows.float())
    return torch.special.entr(values / values.sum()).sum().exp().item()
