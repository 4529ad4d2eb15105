"""The default engine: transformers' continuous batching, in this process."""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count

import torch
from torch import Tensor

from spherical_steering.errors import SteeringError
from spherical_steering.geometry.site import Site
from spherical_steering.models.continuous import Batcher, Packed
from spherical_steering.models.patching import patch
from spherical_steering.models.sites import check_width, interception
from spherical_steering.models.structure import Structure
from spherical_steering.models.twin import make_twin
from spherical_steering.serving.catalogue import Catalogue
from spherical_steering.serving.engine import EngineError, Order, Token
from spherical_steering.serving.mixer import Mixer
from spherical_steering.serving.sampler import Sampler

BATCH_REQUESTS = 32


@dataclass(frozen=True)
class _Running:
    order: Order
    sampler: Sampler
    results: asyncio.Queue[Token | EngineError] = field(default_factory=asyncio.Queue)


class Embedded:
    traces = True

    def __init__(
        self,
        structure: Structure,
        catalogue: Catalogue,
        context: int,
        cache_gb: float | None = None,
    ) -> None:
        if structure.model.dtype == torch.float16:
            raise SteeringError(
                "In float16 one request can overflow, and this engine's attention would pass that "
                "on to the rest of its batch. Use bfloat16 or float32."
            )
        twin = make_twin(structure)
        sites = list(catalogue.composition.members)
        self.mixer = Mixer(catalogue, {site: twin.device_at(site) for site in sites})
        self.batcher = Batcher(twin, self._step, self._fail, BATCH_REQUESTS, context, cache_gb)
        self.context, self.names = self.batcher.context, map(str, count())
        self.running: dict[str, _Running] = {}
        self.unreached: set[Site] = set()
        for site in sites:
            patch(*interception(twin, site, partial(self._edit, site)))

    @property
    def is_healthy(self) -> bool:
        return self.batcher.is_healthy

    async def start(self) -> None:
        self.loop = asyncio.get_running_loop()
        await self.batcher.start()

    async def tokens(self, order: Order) -> AsyncGenerator[Token, None]:
        name, running = next(self.names), _Running(order, Sampler(order.sampling, order.prompt))
        self.running[name] = running
        try:
            if not self.batcher.add(name, order.prompt, order.max_tokens, order.stop_tokens):
                raise EngineError("The engine has stopped.")
            for _ in range(order.max_tokens):
                if isinstance(token := await running.results.get(), EngineError):
                    raise token
                yield token
                if token.id in order.stop_tokens:
                    return
        finally:
            del self.running[name]
            self.batcher.cancel(name)

    def stop(self) -> None:
        self.batcher.stop()

    def _step(self, packed: Packed, run: Callable[[], Tensor]) -> list[int]:
        # A request that is gone here has been cancelled, and the engine has yet to hear of it.
        batch, mixer = [self.running.get(name) for name in packed.requests], self.mixer
        mixer.prepare([e.order.dose if e else () for e in batch], packed.ends, packed.positions)
        traced = any(each and each.order.trace for each in batch)
        mixer.angles = torch.zeros(len(packed.positions)) if traced else None
        self.unreached = set(mixer.operators)
        logits = run()
        if self.unreached:
            raise EngineError(f"The model ran without passing through {min(self.unreached)}.")
        tokens = [0] * len(packed.answering)
        results: list[tuple[_Running, Token | EngineError]] = []
        for row, index in enumerate(packed.answering):
            if (running := batch[index]) is None:
                continue
            try:
                tokens[row] = running.sampler.draw(logits[row : row + 1])
            except ValueError as error:
                results.append((running, EngineError(str(error))))
                continue
            angle = (
                0.0 if mixer.angles is None else float(mixer.angles[int(packed.ends[index]) - 1])
            )
            results.append((running, Token(tokens[row], math.degrees(angle))))
        self.loop.call_soon_threadsafe(_deliver, results)
        return tokens

    def _edit(self, site: Site, hidden: Tensor) -> Tensor:
        self.unreached.discard(site)
        check_width(site, self.mixer.operators[site], hidden)
        return self.mixer.edit(site, hidden)

    def _fail(self, name: str, reason: str) -> None:
        if (running := self.running.get(name)) is not None:
            self.loop.call_soon_threadsafe(running.results.put_nowait, EngineError(reason))


def _deliver(results: list[tuple[_Running, Token | EngineError]]) -> None:
    for running, result in results:
        running.results.put_nowait(result)
