"""Steerings of every method on tiny models, fitted once and without a verdict."""

import shutil
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file, save_file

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
    options |= {"rank": {"rank": 2}}
    model, settings = taught(head_dim=16), options.get(option, {})
    if name == "vector":
        settings = {
            "vector": model.lm_head.weight[TOKENIZER.convert_tokens_to_ids(list("aeiou"))].sum(0)
        }
    with TemporaryDirectory() as folder:
        settings = {"sae": tied_sae(Path(folder))} if name == "sae" else settings
        return model, found(model, name, **settings)[0]


def tied_sae(folder):
    """As in a trained SAE, and unlike in the random fixtures, a feature writes what it reads."""
    copy = shutil.copytree(SAES / "saelens-standard", folder / "sae")
    tensors = load_file(SAES / "saelens-standard" / "sae_weights.safetensors")
    save_file(
        tensors | {"W_enc": tensors["W_dec"].T.contiguous()}, copy / "sae_weights.safetensors"
    )
    return copy
