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
        ids = request.prompt_token_ids
        dose = _dose(core.vllm_config, params, len(request.prompt_embeds if ids is None else ids))
        params.extra_args = params.extra_args | {KEY: dose}
        if dose and getattr(request, "block_hashes", None) is not None:
            request.block_hashes = None  # A front end that made them knew nothing of the dose.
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


def without_beams(convert: Callable, request: Any, *args: Any, **kwargs: Any) -> Any:
    """vLLM's beam search drops a request's extra arguments, and would answer it unsteered."""
    if (request.vllm_xargs or {}).get("steering") is not None:
        raise VLLMValidationError("Beam search cannot be steered.", parameter="use_beam_search")
    return convert(request, *args, **kwargs)


def _dose(config: Any, params: Any, prompt_tokens: int) -> Dose:
    wish = Wish(*map((getattr(params, "extra_args", None) or {}).get, ARGUMENTS))
    if wish == Wish():
        return []
    if (catalogue := catalogue_of(config)) is not None:
        return catalogue.dose(wish, prompt_tokens)
    if wish.names is not None:
        raise SteeringError(f"No steering is loaded. List files under {KEY} in additional_config.")
    return []
