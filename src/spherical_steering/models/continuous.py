"""transformers' continuous batching, opened so that each pass says whose tokens it holds."""

import asyncio
import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import transformers
from packaging.version import Version
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig

from spherical_steering.errors import SteeringError
from spherical_steering.models.patching import patch
from spherical_steering.models.runner import ACCELERATOR_BATCH_TOKENS, CPU_BATCH_TOKENS
from spherical_steering.models.structure import Structure

# The internals used here differ in earlier releases.
OLDEST = "5.27"
IS_SUPPORTED = Version(transformers.__version__) >= Version(OLDEST)
PAGE_TOKENS = 32
CPU_CACHE_GB = 2.0


class Packed(NamedTuple):
    """One pass: the tokens of several requests, one after another."""

    requests: list[str]
    ends: Tensor
    positions: Tensor
    answering: list[int]
    """The requests that get a new token from it. The rest are part of the way through a prompt."""


Step = Callable[[Packed, Callable[[], Tensor]], list[int]]
"""Runs the model, which gives a row of logits for each answering request, and picks the tokens."""


class Batcher:
    """`structure` is a twin, which this takes over. The callbacks run on the engine's thread."""

    def __init__(
        self,
        structure: Structure,
        step: Step,
        on_failure: Callable[[str, str], None],
        requests: int,
        context: int,
        cache_gb: float | None,
    ) -> None:
        if not IS_SUPPORTED:
            raise SteeringError(
                f"The embedded engine needs transformers {OLDEST} or later. Upgrade it, or use "
                "--engine vllm."
            )
        self.structure, self.step, self.on_failure = structure, step, on_failure
        on_cpu = structure.device.type == "cpu"
        cache_gb = cache_gb or (CPU_CACHE_GB if on_cpu else None)
        pages = requests * math.ceil(context / PAGE_TOKENS)
        settings = ContinuousBatchingConfig(
            page_size=PAGE_TOKENS,
            num_blocks=min(pages, _pages_in(structure, cache_gb)) if cache_gb else None,
            max_batch_tokens=max(
                requests, CPU_BATCH_TOKENS if on_cpu else ACCELERATOR_BATCH_TOKENS
            ),
            max_requests_per_batch=requests,
            # A shared block is known by its tokens alone, whatever steered it.
            allow_block_sharing=False,
            # A replayed graph skips Python, and an asynchronous batch is not the one described.
            use_cuda_graph=False,
            use_async_batching=False,
        )
        try:
            self.manager = structure.model.init_continuous_batching(
                GenerationConfig(do_sample=False, eos_token_id=-1), settings
            )
            self.manager.warmup()
        except (ValueError, LookupError, AttributeError, TypeError, RuntimeError) as error:
            raise SteeringError(
                f"transformers cannot batch {structure.config.model_type} continuously ({error}). "
                "See which models each engine runs in docs/serving.md."
            ) from error
        self.context = min(context, self.manager.batch_processor.cache.max_single_request_tokens)
        self.manager.output_router.output_queue = SimpleNamespace(put=self._on_output)
        patch(structure.model, "forward", self._forward)

    @property
    def is_healthy(self) -> bool:
        return self.manager.is_running() and not self.manager.background_thread_status.fatal_error

    async def start(self) -> None:
        await asyncio.to_thread(torch.inference_mode()(self.manager.start))

    def add(self, name: str, prompt: list[int], max_tokens: int, stops: list[int]) -> bool:
        return self.manager.add_request(prompt, name, max_tokens, eos_token_id=stops) is not None

    def cancel(self, name: str) -> None:
        self.manager.cancel_request(name)

    def stop(self) -> None:
        if self.manager.is_running():
            self.manager.stop(hard_stop=True)

    def _forward(self, forward: Callable, **inputs: Any) -> Any:
        batch = self.manager.batch_processor.inputs_and_outputs.requests_in_batch
        packed = Packed(
            [each.state.request_id for each in batch],
            inputs["cu_seq_lens_q"][1 : len(batch) + 1],
            inputs["position_ids"][0],
            [index for index, each in enumerate(batch) if each.has_new_token],
        )
        tokens = self.step(packed, partial(_logits, forward, inputs))
        # The engine has one sampler for all. It is greedy, and is shown only what was picked.
        picked = torch.zeros(1, len(inputs["logits_indices"]), max(tokens, default=0) + 1)
        picked[0, range(len(tokens)), tokens] = 1
        return SimpleNamespace(logits=picked.to(self.structure.device))

    def _on_output(self, output: Any) -> None:
        if output.error is not None:
            self.on_failure(output.request_id, output.error)


def _logits(forward: Callable, inputs: dict[str, Any]) -> Tensor:
    return forward(**inputs).logits[0]


def _pages_in(structure: Structure, gigabytes: float) -> int:
    config = structure.config
    heads = getattr(config, "num_key_value_heads", None) or structure.heads
    size = getattr(config, "head_dim", None) or structure.width // structure.heads
    token_bytes = 2 * len(structure.blocks) * heads * size * structure.model.dtype.itemsize
    return max(1, int(gigabytes * 1e9 / token_bytes / PAGE_TOKENS))
