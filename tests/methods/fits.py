"""Steerings of every method on tiny models, fitted once and without a verdict."""

from functools import cache
from pathlib import Path

import torch

import spherical_steering as ss
from spherical_steering.data.splits import shuffled_groups
from spherical_steering.learning.checkpoint import Checkpoint
from spherical_steering.methods.registry import configured
from spherical_steering.search.job import Job, positions_for
from spherical_steering.search.procedure import make_study, search
from tests.tiny import TOKENIZER, planted, taught

SAES = Path(__file__).parents[1] / "fixtures" / "sae"


@torch.no_grad()
def found(model, name, examples=None, budget=0.5, **settings):
    """A steering, the study that it came from, and the settings that were chosen."""
    method = configured(name, settings)
    job, where = (
        Job(model, TOKENIZER, examples or planted(48), None, None),
        positions_for(method, None),
    )
    groups = shuffled_groups(job.examples, 0)
    study = make_study(job.setting(where, budget=budget), groups, [method])
    operators, searched = search(study, groups, method, Checkpoint())
    return ss.Steering(operators, job.origin(method, where, groups)), study, searched.settings


@cache
def steering_of(variant):
    """The model has grouped-query attention, and heads twice as wide as width / heads."""
    name, _, option = variant.partition(" ")
    options = {"gated": {"gate": True}, "ungated": {"gate": False}, "plain": {"adaptive": False}}
    options |= {"adaptive": {"adaptive": True}}
    options |= {"rank": {"rank": 2}, "picked": {"sae": SAES / "saelens-standard"}}
    model, settings = taught(head_dim=16), options.get(option, {})
    if name == "vector":
        settings = {
            "vector": model.lm_head.weight[TOKENIZER.convert_tokens_to_ids(list("aeiou"))].sum(0)
        }
    return model, found(model, name, **settings)[0]
