"""Samples a model's weights, to tell it from another of the same shape."""

import torch
from accelerate.utils import align_module_device, has_offloaded_params
from torch import nn

from spherical_steering.models.structure import Structure

VALUES_PER_WEIGHT = 6
WEIGHTS_PER_BLOCK = 12


def sample_weights(structure: Structure) -> dict[str, list[float]]:
    """Evenly spaced values of the embedding, the output layer and the blocks.

    The first, middle and last blocks give every weight, and the rest their first and last matrix.
    Quantised weights are left out. The embedding and the norms stay, since quantisers keep them.
    """
    model, depth = structure.model, len(structure.blocks)
    modules = {"embedding": model.get_input_embeddings(), "output": model.get_output_embeddings()}
    for layer, block in enumerate(structure.blocks):
        parts = [(name, part) for name, part in block.named_modules() if _is_plain(part)]
        if layer not in (0, depth // 2, depth - 1):
            matrices = [(name, part) for name, part in parts if part.weight.ndim == 2]
            parts = matrices[:1] + matrices[-1:]
        for name, part in parts[:WEIGHTS_PER_BLOCK]:
            modules[f"{layer}.{name.removeprefix('_orig_mod.')}"] = part
    return {name: _sample(module) for name, module in modules.items() if _is_plain(module)}


def sample_any(model: nn.Module) -> dict[str, list[float]]:
    """The same for a model of unknown structure, from modules spread through it."""
    parts = [(name, part) for name, part in model.named_modules() if _is_plain(part)]
    spread = parts[:: max(1, len(parts) // (2 * WEIGHTS_PER_BLOCK))]
    return {name.replace("_orig_mod.", ""): _sample(part) for name, part in spread}


def adapters(structure: Structure) -> list[str]:
    """PEFT adapters change a model and leave its weights as they were."""
    return sorted(getattr(structure.model, "peft_config", None) or ())


def _is_plain(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    return type(weight) is nn.Parameter and weight.is_floating_point() and weight.itemsize > 1


def _sample(module: nn.Module) -> list[float]:
    with align_module_device(module, "cpu" if has_offloaded_params(module) else None):
        weight = module.get_parameter("weight").detach()
        # Only the first rows: they stay in place when tokens are added to an embedding.
        values = weight[:256].flatten()
        spots = torch.arange(VALUES_PER_WEIGHT) * (len(values) - 1) // (VALUES_PER_WEIGHT - 1)
        return values[spots].float().nan_to_num().tolist()
