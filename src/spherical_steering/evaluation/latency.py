"""What a steering adds to a step of decoding."""

import time

import numpy as np
import torch
from numpy.typing import NDArray

from spherical_steering.geometry.operator import Operators
from spherical_steering.models.attachment import Attachment
from spherical_steering.models.positions import Where, channels
from spherical_steering.models.schedule import Schedule
from spherical_steering.models.structure import Structure, cache_in
from spherical_steering.models.twin import make_twin

PROMPT_TOKENS, RESTART_EVERY = 4, 32


@torch.no_grad()
def decoding_seconds(
    structure: Structure, operators: Operators, positions: Where, steps: int, rows: int = 1
) -> NDArray:
    """[steps, 2], plain and steered. They alternate, since a machine's speed drifts."""
    twins = [make_twin(structure), make_twin(structure)]
    prompt = torch.arange(3, 3 + PROMPT_TOKENS, device=structure.device).expand(rows, -1)
    first = tuple(np.eye(len(channels(positions)))[0])
    schedule, seconds = Schedule((first,), positions, (PROMPT_TOKENS,)), np.zeros((steps, 2))
    restart = min(RESTART_EVERY, (structure.context or np.inf) - PROMPT_TOKENS)
    with Attachment(twins[1], operators, "", schedule).attached():
        for step in range(steps):
            if step % restart == 0:
                outputs = [twin.model(prompt, use_cache=True) for twin in twins]
            for side in (step % 2, 1 - step % 2):
                cache = {structure.cache_keyword: cache_in(outputs[side])}
                start = time.perf_counter()
                outputs[side] = twins[side].model(prompt[:, -1:], use_cache=True, **cache)
                outputs[side].logits[0, 0, 0].item()  # Waits for an accelerator.
                seconds[step, side] = time.perf_counter() - start
    return seconds


def extra_share(seconds: NDArray) -> NDArray:
    return seconds[:, 1] / seconds[:, 0] - 1
