"""Samples a model's weights, to tell it from another of the same shape."""

import torch
from accelerate.utils import align_module_device, has_offloaded_params
from torch import Tensor, nn

from spherical_steering.models.structure import Structure

VALUES_PER_WEIGHT = 6
WEIGHTS_PER_BLOCK = 12
# These stay in place when tokens are added to an embedding.
FIRST_ROWS = 256


def sample_weights(structure: Structure) -> dict[str, list[float]]:
    return {name: _sample(module) for name, module in sampled_modules(structure).items()}


def sampled_modules(structure: Structure) -> dict[str, nn.Module]:
    """The embedding, the output layer and some of the blocks' modules.

    The first, middle and last blocks give every weight, and the rest their first and last matrix.
    Quantised weights are left out. The embedding and the norms stay, since quantisers keep them.
    """
    model, depth = structure.model, len(structure.blocks)
    modules = {"embedding": model.get_input_embeddings(), "output": model.get_output_embeddings()}
    for layer, block in enumerate(structure.blocks):
        parts = [(name, part) for name, part in block.named_modules() if _has_plain_weight(part)]
        if layer not in (0, depth // 2, depth - 1):
            matrices = [(name, part) for name, part in parts if part.weight.ndim == 2]
            parts = matrices[:1] + matrices[-1:]
        for name, part in parts[:WEIGHTS_PER_BLOCK]:
            modules[f"{layer}.{name.removeprefix('_orig_mod.')}"] = part
    return {name: module for name, module in modules.items() if _has_plain_weight(module)}


def sample_any(model: nn.Module) -> dict[str, list[float]]:
    """The same for a model of unknown structure, from modules spread through it."""
    parts = [(name, part) for name, part in model.named_modules() if _has_plain_weight(part)]
    spread = parts[:: max(1, len(parts) // (2 * WEIGHTS_PER_BLOCK))]
    return {name.replace("_orig_mod.", ""): _sample(part) for name, part in spread}


def adapters(structure: Structure) -> list[str]:
    """PEFT adapters change a model and leave its weights as they were."""
    return sorted(getattr(structure.model, "peft_config", None) or ())


def is_plain(weight: Tensor) -> bool:
    """Not quantised."""
    return weight.is_floating_point() and weight.itemsize > 1


def spread_values(weight: Tensor) -> list[float]:
    values = weight[:FIRST_ROWS].flatten()
    spots = torch.arange(VALUES_PER_WEIGHT) * (len(values) - 1) // (VALUES_PER_WEIGHT - 1)
    return values[spots].float().nan_to_num().tolist()


def _has_plain_weight(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    return type(weight) is nn.Parameter and is_plain(weight)


def _sample(module: nn.Module) -> list[float]:
    with align_module_device(module, "cpu" if has_offloaded_params(module) else None):
        return spread_values(module.get_parameter("weight").detach())
