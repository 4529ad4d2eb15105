"""A request's extra arguments become its dose, and its dose becomes part of its cache keys."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.exceptions import VLLMValidationError

from spherical_steering.errors import SteeringError
from spherical_steering.serving.catalogue import Dose, Wish
from spherical_steering.serving.mixer import token_strengths
from spherical_steering.serving.vllm.plugin import KEY
from spherical_steering.serving.vllm.settings import catalogue_of

ARGUMENTS = ("steering", "strength", "target")


def dose_of(params: Any) -> Dose:
    return (getattr(params, "extra_args", None) or {}).get(KEY) or ()


def validated(validate: Callable, processor: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
    """In the front end, where a refusal reaches the client with its reason."""
    try:
        _dose(processor.vllm_config, params, 1)
    except SteeringError as error:
        raise VLLMValidationError(str(error), parameter="vllm_xargs") from error
    return validate(processor, params, *args, **kwargs)


def dosed(preprocess: Callable, core: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """In the core, which no request gets round. A dose that the client sent is replaced."""
    params = request.sampling_params
    if getattr(params, "extra_args", None):
        prompt = request.prompt_token_ids or request.prompt_embeds
        params.extra_args = params.extra_args | {KEY: _dose(core.vllm_config, params, len(prompt))}
    return preprocess(core, request, *args, **kwargs)


def block_keys(keys_of: Callable, request: Any, start: int, end: int, *args: Any) -> Any:
    """A block's key holds its own tokens' strengths, so blocks before the first steered token are
    shared with any request. Each hash covers the one before, which sets the later ones apart."""
    keys, *rest = keys_of(request, start, end, *args)
    if dose := dose_of(request.sampling_params):
        channels, owners = max(each[0] for each in dose) + 1, torch.zeros(1, dtype=torch.long)
        strengths = token_strengths([dose], channels, owners, torch.arange(start, end))
        if strengths.any():
            keys = (*(keys or ()), (KEY, strengths.numpy().tobytes()))
    return keys, *rest


def _dose(config: Any, params: Any, prompt_tokens: int) -> Dose:
    wish = Wish(*map((getattr(params, "extra_args", None) or {}).get, ARGUMENTS))
    if wish == Wish():
        return []
    if (catalogue := catalogue_of(config)) is not None:
        return catalogue.dose(wish, prompt_tokens)
    if wish.names is not None:
        raise SteeringError(f"No steering is loaded. List files under {KEY} in additional_config.")
    return []
