"""A model's shape and a sample of its weights, read without loading it, for other engines."""

from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from spherical_steering.models.loading import loading
from spherical_steering.models.structure import Structure, find_structure
from spherical_steering.models.weights import FIRST_ROWS, is_plain, sampled_modules, spread_values


def load_skeleton(
    name: str, revision: str | None, trust_remote_code: bool
) -> tuple[Structure, dict[str, list[float]]]:
    """The model on the meta device, and what `sample_weights` would give for the real one."""
    with loading(name), ExitStack() as files:
        trust = {"trust_remote_code": trust_remote_code}
        config = AutoConfig.from_pretrained(name, revision=revision, **trust)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, **trust)
        with suppress(OSError):  # A model need not have one.
            model.generation_config = GenerationConfig.from_pretrained(
                name, revision=revision or "main"
            )
        folder = name
        if not Path(name).is_dir():
            folder = snapshot_download(name, revision=revision, allow_patterns="model*.safetensors")
        opened = [
            files.enter_context(safe_open(f, "pt")) for f in Path(folder).glob("*.safetensors")
        ]
        stored = {key: file for file in opened for key in file.keys()}  # noqa: SIM118
        structure, weights = find_structure(model), {}
        names = {module: f"{own}.weight" for own, module in model.named_modules()}
        for label, module in sampled_modules(structure).items():
            whole = names[module]
            for key in stored.keys() & {whole, whole.removeprefix(f"{model.base_model_prefix}.")}:
                if is_plain(rows := stored[key].get_slice(key)[:FIRST_ROWS]):
                    weights[label] = spread_values(rows)
    return structure, weights
