"""Finds a model's blocks by its structure."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from spherical_steering.errors import SteeringError
from spherical_steering.geometry.operator import Operators
from spherical_steering.geometry.site import Site

CACHE_NAMES = ("cache", "past_key_values", "cache_params")


@dataclass(frozen=True)
class Structure:
    """A causal language model and the parts of it that steering touches."""

    model: Any
    decoder: Any
    """The module whose forward pass takes the tokens and runs the blocks."""
    blocks: list[nn.Module]

    @property
    def config(self) -> Any:
        return self.model.config.get_text_config()

    @property
    def width(self) -> int:
        return self.config.hidden_size

    @property
    def heads(self) -> int:
        """Query heads, which under grouped-query attention outnumber those of keys."""
        return self.config.num_attention_heads

    @property
    def vocabulary(self) -> int:
        return self.model.get_input_embeddings().num_embeddings

    @property
    def image_token(self) -> int | None:
        return getattr(self.model.config, "image_token_id", None)

    @property
    def context(self) -> int | None:
        """The most tokens that the model reads, where it has a limit."""
        limit = getattr(self.config, "max_position_embeddings", None)
        return limit or getattr(self.config, "max_seq_len", None)

    @property
    def device(self) -> torch.device:
        """Where token ids go."""
        return _device_of(self.model.get_input_embeddings())

    @property
    def cache_keyword(self) -> str:
        """transformers renamed this argument."""
        named = inspect.signature(type(self.model).forward).parameters
        return "cache" if "cache" in named else "past_key_values"

    def generation_option(self, call: Mapping[str, Any], name: str) -> Any:
        """The value that `generate` would use, given the keyword arguments of a call."""
        configs = (call.get("generation_config"), self.model.generation_config)
        values = [call.get(name), *(getattr(config, name, None) for config in configs)]
        return next((value for value in values if value is not None), None)

    def stop_tokens(self, call: Mapping[str, Any]) -> list[int]:
        """The tokens that end an answer."""
        tokens = self.generation_option(call, "eos_token_id")
        listed = [] if tokens is None else torch.as_tensor(tokens).flatten().tolist()
        return [token for token in listed if 0 <= token < self.vocabulary]

    def moved(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Inputs on the model's device, with pixels in its dtype."""
        return {
            name: each.to(self.device, self.model.dtype if each.is_floating_point() else None)
            for name, each in inputs.items()
        }

    def placed(self, operators: Operators) -> Operators:
        """Each operator on its block's device."""
        return {site: each.to(self.device_at(site)) for site, each in operators.items()}

    def device_at(self, site: Site) -> torch.device:
        return _device_of(self.blocks[site.layer])


def find_structure(model: Any, blocks: str | None = None) -> Structure:
    """`blocks` is the dotted name of the list of blocks, for models where it cannot be found."""
    model = _language_model(model)
    if blocks is None:
        blocks = _blocks_name(model)
    found = dict(model.named_modules()).get(blocks)
    if not isinstance(found, nn.ModuleList) or not found:
        lists = [name for name, part in model.named_modules() if isinstance(part, nn.ModuleList)]
        raise SteeringError(
            f"{blocks!r} is not a list of blocks in {type(model).__name__}. "
            f"Its lists are: {', '.join(lists[:8]) or 'none'}."
        )
    decoder_name = blocks
    while True:
        decoder_name = decoder_name.rpartition(".")[0]
        decoder = model.get_submodule(decoder_name)
        if not decoder_name or "input_ids" in inspect.signature(type(decoder).forward).parameters:
            return Structure(model, decoder, list(found))


def _device_of(module: nn.Module) -> torch.device:
    """Where a module computes. An offloaded one keeps its weights somewhere else."""
    for part in module.modules():
        device = getattr(getattr(part, "_hf_hook", None), "execution_device", None)
        if device is not None:
            return torch.device(device)
    return next(module.parameters()).device


def hidden_of(output: Any, module: str | None = None) -> Tensor:
    """The hidden states in what a block, or the named module, returned."""
    hidden = output[0] if isinstance(output, tuple | list) else output
    if not isinstance(hidden, Tensor) or hidden.ndim != 3:
        shape = tuple(hidden.shape) if isinstance(hidden, Tensor) else type(hidden).__name__
        raise SteeringError(
            f"{module or 'Each block of this model'} returns {shape}, not one [batch, tokens, "
            "width] stream, so it cannot be steered. Use another."
        )
    return hidden


def with_hidden(output: Any, hidden: Tensor) -> Any:
    """What a block returned, with other hidden states in the same container."""
    return type(output)([hidden, *output[1:]]) if isinstance(output, tuple | list) else hidden


def cache_in(named: Mapping[str, Any]) -> Any:
    """The cache among a call's arguments or results, under any of the names it has had."""
    return next((named[name] for name in CACHE_NAMES if named.get(name) is not None), None)


def _language_model(model: Any) -> PreTrainedModel:
    """Looks through wrappers such as torch.compile's."""
    parts = model.modules() if isinstance(model, nn.Module) else ()
    inner = next((part for part in parts if isinstance(part, PreTrainedModel)), None)
    if inner is None or inner.config.is_encoder_decoder or not inner.can_generate():
        raise SteeringError(
            f"{type(model).__name__} is not a decoder-only transformers language model. "
            "Load one with AutoModelForCausalLM.from_pretrained."
        )
    return inner


def _blocks_name(model: PreTrainedModel) -> str:
    """The outermost list in the text decoder that has one entry for each layer."""
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    inside = set(model.get_decoder().modules())
    names = [
        name
        for name, part in model.named_modules()
        if isinstance(part, nn.ModuleList) and len(part) == depth and part in inside
    ]
    outermost = [name for name in names if not any(name.startswith(f"{n}.") for n in names)]
    if len(outermost) != 1:
        raise SteeringError(
            f"Cannot tell where the blocks of {type(model).__name__} are (candidates: "
            f"{', '.join(outermost) or 'none'}). Name their list with the blocks option, "
            "as in blocks='model.layers'."
        )
    return outermost[0]
