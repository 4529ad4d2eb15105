"""`loreft`: LoReFT (Wu et al.) learns a low-rank edit of the prompt's first and last tokens."""

from itertools import product
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from spherical_steering.errors import SteeringError
from spherical_steering.geometry.linear import LowRank
from spherical_steering.geometry.operator import Operators
from spherical_steering.geometry.site import Site
from spherical_steering.learning.candidates import Candidate
from spherical_steering.learning.checkpoint import Checkpoint
from spherical_steering.learning.course import Course, ThroughModel
from spherical_steering.learning.preference import dpo_loss
from spherical_steering.learning.rehearsal import Minibatch
from spherical_steering.learning.study import Study
from spherical_steering.learning.training import train
from spherical_steering.methods.method import Count, Method, Rate

Loss = Literal["likelihood", "dpo"]
"""The source learns from the positives alone, which lifts like-worded negatives as well."""

EPOCHS = 6
# The source's three recipes: where in the model's depth, the rank and the rate.
RECIPES = (((0.1, 0.3, 0.57, 0.76), 4, 9e-4), (None, 8, 9e-4), ((0.48,), 4, 4e-3))


class LoReFT(Method):
    """Both ends of the prompt share each layer's module."""

    name = "loreft"
    own_positions = "edges"
    trained = True

    rank: Count | None = None
    rate: Rate | None = None
    loss: Loss | None = None

    def fit(self, study: Study) -> Candidate:
        width, recipes = study.structure.width, []
        if (self.rank or 0) > width:
            raise SteeringError(f"rank is {self.rank}, but the model is {width} wide. Lower it.")
        if all(len(each.prompt) < 2 for each in study.training):
            raise SteeringError("loreft edits prompts, and these examples have none. Add some.")
        losses = [self.loss] if self.loss else get_args(Loss)
        for loss, (shares, rank, rate) in product(losses, RECIPES):
            spread = shares and sorted({int(share * study.depth) for share in shares})
            recipe = {
                "layers": list(study.given_layers or spread or study.layers),
                "rank": self.rank or min(rank, width),
                "rate": self.rate or rate,
                "loss": loss,
            }
            if recipe not in recipes:
                recipes.append(recipe)
        examples = {
            "likelihood": [e.only(e.wanted) for e in study.training],
            "dpo": study.training,
        }
        sites = [Site(study.layers[0])]
        courses = {loss: study.course(sites, EPOCHS, own) for loss, own in examples.items()}
        return study.best_trained(recipes, lambda recipe: courses[recipe["loss"]], _run)


class Learner(nn.Module):
    """It starts as the identity, where the source starts from a random W and b."""

    def __init__(self, rank: int, width: int, generator: torch.Generator) -> None:
        super().__init__()
        self.span = nn.Parameter(_orthonormal(torch.randn(rank, width, generator=generator)))
        self.difference = nn.Parameter(torch.zeros(rank, width))
        self.bias = nn.Parameter(torch.zeros(rank))

    def operator(self) -> LowRank:
        basis = _orthonormal(self.span)
        return LowRank(basis, basis + self.difference, self.bias.clone())


def _run(recipe: dict[str, Any], course: Course, checkpoint: Checkpoint) -> tuple[Operators, int]:
    width = course.training.bench.runner.structure.width
    generator = torch.Generator().manual_seed(course.seed)
    learners = {Site(n): Learner(recipe["rank"], width, generator) for n in recipe["layers"]}
    parameters = nn.ModuleList(learners.values())

    def build() -> Operators:
        return {site: learner.operator() for site, learner in learners.items()}

    groups = [{"params": parameters.parameters(), "lr": recipe["rate"]}]
    loss = dpo_loss if recipe["loss"] == "dpo" else _cross_entropy
    steps = train(parameters, groups, ThroughModel(course, build, loss), checkpoint)
    with torch.no_grad():
        return build(), steps


def _orthonormal(rows: Tensor) -> Tensor:
    """Gram-Schmidt. QR alone may flip a row's sign from one step to the next."""
    columns, triangle = torch.linalg.qr(rows.T)
    return (columns * triangle.diagonal().sign()).T


def _cross_entropy(_: Minibatch, steered: Tensor) -> Tensor:
    return -steered[:, 0].mean()
