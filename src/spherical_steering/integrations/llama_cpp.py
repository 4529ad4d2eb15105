"""Control vectors for llama.cpp, which adds one to the output of each block at every position."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from spherical_steering.data.classes import against_the_rest, has_classes
from spherical_steering.data.examples import Example, Prompt, check_examples
from spherical_steering.data.splits import members, shuffled_groups
from spherical_steering.errors import SteeringError
from spherical_steering.evaluation.evaluating import budget_of, evaluate, with_budget_notes
from spherical_steering.evaluation.generation import listed_prompts
from spherical_steering.evaluation.setting import Setting
from spherical_steering.files import as_path, check_writable, write_atomically
from spherical_steering.formats.gguf import control_vector_bytes
from spherical_steering.geometry.linear import Addition
from spherical_steering.geometry.operator import Operators
from spherical_steering.geometry.site import Site
from spherical_steering.learning.damage import measure_damage
from spherical_steering.learning.imitation import Imitation
from spherical_steering.learning.study import SELECTION, TRAINING, sample
from spherical_steering.progress import announce
from spherical_steering.steering.applying import check_lone, checked_renderer, checked_structure
from spherical_steering.steering.composition import composed
from spherical_steering.steering.record import Record
from spherical_steering.steering.report import Report
from spherical_steering.steering.steering import Steering

SMALLEST_EFFECT = 1e-4


class Approximation(Record):
    """Figures for the vectors themselves, added as llama.cpp adds them."""

    source: str
    """The unseen text that the next two are from."""
    plain_distance: float
    """The KL from the original steering to the plain model, for each token."""
    distance: float
    """The same to the vectors."""
    kl: float
    """Their damage, as in a verdict."""
    perplexity_ratio: float

    @property
    def kept(self) -> float:
        """The share of the original's effect that the vectors have."""
        return 1 - self.distance / self.plain_distance


class Export(Record):
    exact: bool
    layers: list[int]
    approximation: Approximation | None = None
    report: Report | None = None
    """Of the vectors, where there were examples to judge them on."""

    @property
    def label(self) -> str:
        if (own := self.approximation) is None:
            return "Exact: llama.cpp applies this steering as it is."
        judged = (
            f"Their verdict is {self.report.verdict}." if self.report else "They have no verdict."
        )
        return (
            f"Approximate: the vectors have {own.kept:.0%} of the steering's effect on "
            f"{own.source} (a KL of {own.plain_distance:.2g}). Their damage is a KL of "
            f"{own.kl:.3f}, and perplexity {own.perplexity_ratio:.2f}×. {judged}"
        )


def is_exact(steering: Steering) -> bool:
    """llama.cpp has no vector for block 0."""
    return steering.positions == "all" and all(
        type(each) is Addition and each.gate is None and site.kind == "block" and site.layer > 0
        for site, each in steering.operators.items()
    )


@torch.inference_mode(False)
@torch.no_grad()
def export_gguf(
    steering: Steering,
    path: str | os.PathLike,
    model: Any = None,
    tokenizer: Any = None,
    examples: Iterable[Example] | None = None,
    *,
    target: str | None = None,
    budget: float | None = None,
    regression_prompts: Iterable[Prompt] | None = None,
    instruction: str | None = None,
    seed: int = 0,
) -> Export:
    """Writes the steering's vectors, or the nearest ones, which needs the model and its tokenizer.

    Those are fitted on half of `examples` and judged on the rest. Without any they are fitted on
    neutral text, and get no verdict. The last four options are those of `evaluate`.
    """
    check_lone(steering)
    check_writable(path := as_path(path))
    asked = composed(steering, 1.0, None, target)
    if steering.positions == "image" or any(site.module for site in steering.operators):
        raise SteeringError("llama.cpp steers only the blocks of a language model, on text.")
    if exact := is_exact(steering):
        vectors = {s.layer: e.parts["vector"] * e.alpha for s, e in steering.operators.items()}
    if model is None and (not exact or examples is not None):
        raise SteeringError("This export has to be fitted or judged. Give the model and tokenizer.")
    listed = None if examples is None else check_examples(examples)
    if listed and steering.needs_target and has_classes(listed):
        listed = against_the_rest(listed, str(asked.targets[0]))
    approximation, report = None, None
    prompts = None if regression_prompts is None else listed_prompts(regression_prompts)
    options: dict[str, Any] = {
        "budget": budget_of(steering) if budget is None else budget,
        "regression_prompts": prompts,
        "instruction": asked.addressed(instruction),
        "seed": seed,
    }
    if not exact:
        groups = shuffled_groups(listed, seed) if listed else []
        if len(groups) == 1:
            raise SteeringError("One prompt cannot be both fitted and judged on. Give more.")
        seen, listed = members(groups[::2]), members(groups[1::2])
        vectors, approximation = _nearest(
            model, tokenizer, steering, asked.fixed(), seen, listed, options
        )
    if listed:
        added = _as_steering(steering, vectors)
        report = with_budget_notes(evaluate(model, tokenizer, listed, added, **options), [steering])
    result = Export(exact=exact, layers=sorted(vectors), approximation=approximation, report=report)
    notes = {"label": result.label, "method": steering.method}
    write_atomically(path, control_vector_bytes(vectors, steering.origin.model.architecture, notes))
    return result


def _nearest(
    model: Any,
    tokenizer: Any,
    steering: Steering,
    original: Operators,
    seen: list[Example],
    unseen: list[Example],
    options: dict[str, Any],
) -> tuple[dict[int, Tensor], Approximation]:
    structure = checked_structure(model, steering)
    if len(structure.blocks) < 2:
        raise SteeringError("llama.cpp cannot steer a model's first block, and this has no other.")
    renderer = checked_renderer(structure, tokenizer, steering, None)
    setting = Setting.checked(structure, renderer, "all", **options)
    runner, neutral = setting.bench.runner, setting.neutral
    training, test = neutral.training, neutral.calibration
    if seen:
        training = sample(renderer.examples(seen[: TRAINING[0]]), TRAINING)
        test = sample(renderer.examples(unseen[: SELECTION[0]]), SELECTION)
    announce("Fitting the nearest vectors")
    layers = sorted({max(layer, 1) for layer in steering.layers})
    imitation = Imitation(runner, original, steering.positions, layers, setting.bench.memory)
    vectors = imitation.fit(training, setting.seed)
    plain, distance = imitation.distances(test)
    source = "unseen examples" if seen else neutral.source
    if plain < SMALLEST_EFFECT:
        raise SteeringError(
            f"The steering changes almost nothing on {source}, so there is nothing for a vector "
            "to copy. Give examples of the behaviour that it was fitted for."
        )
    added = _as_steering(steering, vectors).operators
    (harm,) = measure_damage(runner, neutral.judging, added, "all")
    return vectors, Approximation(
        source=source, plain_distance=plain, distance=distance, **vars(harm)
    )


def _as_steering(original: Steering, vectors: dict[int, Tensor]) -> Steering:
    """It keeps the original's record of prompts, so that a verdict on those says "seen"."""
    changes = {"method": "vector", "positions": "all", "own_positions": True, "classes": []}
    return replace(
        original,
        operators={Site(layer): Addition(vector) for layer, vector in vectors.items()},
        origin=original.origin.model_copy(update=changes),
        report=None,
    )
