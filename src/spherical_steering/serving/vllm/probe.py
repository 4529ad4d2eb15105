"""Before the first request, runs the model to see that each steering takes effect."""

import random
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from vllm import SamplingParams
from vllm.v1.request import Request

from spherical_steering.errors import SteeringError
from spherical_steering.models.positions import span
from spherical_steering.serving.catalogue import Catalogue, Dose
from spherical_steering.serving.vllm.plugin import KEY
from spherical_steering.serving.vllm.settings import catalogue_of

PROMPTS, TOKENS = 8, 8
# Enough to show through a gate that is nearly shut. A negative strength swaps the gate's sides.
STRENGTHS = (8.0, -8.0)
LEAST_CHANGE = 1e-3

_names = map(f"{KEY}-probe-{{}}".format, count())


def probed(get_tasks: Callable, core: Any) -> Any:
    catalogue = catalogue_of(core.vllm_config)
    if catalogue is not None and not hasattr(core, KEY):
        _check_cache(core)
        for name in catalogue.steerings:
            if not any(_changes(core, *trial) for trial in _trials(core, catalogue, name)):
                raise SteeringError(
                    f"{name} changed nothing in this vLLM, so nothing is served. Use a version "
                    "that docs/serving.md lists, or the embedded engine."
                )
        setattr(core, KEY, True)
    return get_tasks(core)


def _check_cache(core: Any) -> None:
    prompt = [0] * 4 * core.vllm_config.cache_config.block_size
    plain, steered = (_request(core, prompt, dose) for dose in ([], [(0, 1.0, *span("all", 1))]))
    if set(plain.block_hashes) & set(steered.block_hashes):
        raise SteeringError(
            "This vLLM's prefix cache would leak steering between requests. Turn it off."
        )


def _trials(core: Any, catalogue: Catalogue, name: str) -> Iterator[tuple[list[int], Dose]]:
    chance, vocabulary = random.Random(0), core.vllm_config.model_config.get_vocab_size()
    for _ in range(PROMPTS):
        prompt = chance.choices(range(vocabulary), k=TOKENS)
        for channel in catalogue.channels_of(name):
            for strength in STRENGTHS[: 1 + catalogue.steerings[name].is_reversible]:
                yield prompt, [(channel, strength, *span("all", 1))]


def _changes(core: Any, prompt: list[int], dose: Dose) -> bool:
    return abs(_run(core, prompt, dose) - _run(core, prompt, [])) > LEAST_CHANGE


def _run(core: Any, prompt: list[int], dose: Dose) -> float:
    """The log-probability of the likeliest next token. Each run is alone, so rounding repeats."""
    core.scheduler.add_request(_request(core, prompt, dose))
    found = []
    while core.scheduler.has_requests() or core.batch_queue:
        outputs, executed = core.step_fn()
        core.post_step(executed)
        found += [each for batch in (outputs or {}).values() for each in batch.outputs]
    return float(found[-1].new_logprobs.logprobs[0][0])


def _request(core: Any, prompt: list[int], dose: Dose) -> Any:
    params = SamplingParams(max_tokens=1, temperature=0, logprobs=0, extra_args={KEY: dose})
    return Request(next(_names), prompt, params, None, block_hasher=core.request_block_hasher)
