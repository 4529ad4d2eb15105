"""Runs packed batches through a twin of the model, doing no work twice."""

import math
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spherical_steering import processes
from spherical_steering.data.images import image_inputs
from spherical_steering.data.rendering import Encoded
from spherical_steering.errors import SteeringError
from spherical_steering.geometry.site import Site, last_untouched
from spherical_steering.models.attention import (
    KeysAndValues,
    TreeCache,
    batching_limit,
    can_pack,
    select,
    tree_inputs,
)
from spherical_steering.models.kernels import use_product_attention
from spherical_steering.models.packing import Batch, Tree, filler, pack_rows, pack_trees
from spherical_steering.models.patching import patch
from spherical_steering.models.paths import Path
from spherical_steering.models.sites import check_width, interception
from spherical_steering.models.structure import Structure
from spherical_steering.models.twin import check_differentiable, make_twin

# Enough for efficient matrix products. More only adds attention between unrelated tokens.
CPU_BATCH_TOKENS = 256
ACCELERATOR_BATCH_TOKENS = 2048

Edits = Mapping[Site, Callable[[Tensor, Tensor], Tensor]]
"""For each site, a function of its hidden states and the strength at each token."""


@dataclass
class Pass:
    """A batch on its way through the model."""

    batch: Batch
    edits: Edits
    record: Collection[Site] = ()
    hidden: dict[Site, Tensor] = field(default_factory=dict)
    """The states at each recorded site, before any edit."""
    resume: tuple[int, Tensor] | None = None
    """A block and its output: it and the blocks below it need not run."""
    stops_early: bool = False
    """Nothing is needed once every site has been reached."""
    logits: Tensor | None = None
    """One row for each distinct token that is read, and then some filler."""
    rows: Tensor = field(init=False)
    """The row of `logits` for each read."""
    kept: KeysAndValues = field(default_factory=dict)


@dataclass(frozen=True)
class Fork:
    """All that a plain pass leaves for steered passes over the same batch to start from."""

    batch: Batch
    past: KeysAndValues
    hidden: dict[int, Tensor]

    @property
    def nbytes(self) -> int:
        layout = self.batch.layout
        mask = layout.visible if isinstance(layout, Tree) else layout
        states = [state for pair in self.past.values() for state in pair]
        return sum(tensor.nbytes for tensor in (mask, *states, *self.hidden.values()))

    def at_strength(self, strength: float) -> "Fork":
        return replace(self, batch=replace(self.batch, strengths=self.batch.strengths * strength))


class _Finished(Exception):
    """Leaves the model's forward pass once the last site needed has been reached."""


class Runner:
    """Not for sharing between threads; each job makes its own, which takes milliseconds."""

    def __init__(self, structure: Structure) -> None:
        self.structure = make_twin(structure)
        self.packs = can_pack(self.structure)
        on_cpu = self.structure.device.type == "cpu"
        self.batch_tokens = CPU_BATCH_TOKENS if on_cpu else ACCELERATOR_BATCH_TOKENS
        only_trees = self.packs and batching_limit(structure) == math.inf
        only_trees = only_trees and structure.image_token is None
        if on_cpu and only_trees and structure.model.dtype == torch.bfloat16:
            use_product_attention(self.structure.blocks)
        for layer, block in enumerate(self.structure.blocks):
            patch(block, "forward", partial(self._run_block, layer))
        self._watched: set[Site] = set()
        self._differentiable = False
        self.structure.model.get_output_embeddings().register_forward_pre_hook(self._select_reads)

    def order(self, examples: Sequence[Encoded]) -> list[int]:
        """This process's share, in the order that packs best: like prefixes together, or like
        lengths for padded rows."""

        def key(index: int) -> Any:
            prompt, answers = examples[index].prompt, examples[index].answers
            if self.packs:
                return prompt.tobytes(), answers[0].tobytes()
            return len(prompt) + max(map(len, answers))

        if processes.count() > 1:
            texts = (part for each in examples for part in (each.prompt, *each.answers))
            processes.check_agreed(zlib.crc32(b"".join(each.tobytes() for each in texts)))
        return list(processes.own(sorted(range(len(examples)), key=key)))

    def pack(self, groups: Iterable[list[Path]], size: int | None = None) -> Iterator[Batch]:
        """Batches of about `size` tokens. Each group holds the paths of one example."""
        limit, alone = batching_limit(self.structure), []
        size, pictured = size or self.batch_tokens, []

        def within_limit() -> Iterator[list[Path]]:
            for group in groups:
                if max(len(path.tokens) for path in group) > limit:
                    alone.append(group)
                elif group[0].picture is not None:
                    pictured.append(group)
                else:
                    yield group

        pack = pack_trees if self.packs else pack_rows
        yield from pack(within_limit(), size)
        # The model finds an image by its tokens, and may let them attend to each other.
        yield from pack_rows(pictured, size)
        yield from pack_rows(alone, 1)

    def run(
        self,
        batches: Iterable[Batch],
        edits: Edits | None = None,
        record: Collection[Site] = (),
        logits: bool = True,
    ) -> Iterator[Pass]:
        """Without `logits`, nothing runs past the last site in `record`."""
        past: KeysAndValues = {}
        for batch in batches:
            done = Pass(batch, edits or {}, record, stops_early=not logits)
            keep = batch.layout.carried if isinstance(batch.layout, Tree) else None
            self._forward(done, past, keep)
            past = done.kept
            if len(batch.reads):
                yield done

    def fork(
        self, batches: Iterable[Batch], layers: Collection[int]
    ) -> Iterator[tuple[Pass, Fork]]:
        """Plain passes, each with a fork for edits that come after one of the blocks `layers`."""
        past: KeysAndValues = {}
        starts = [Site(layer) for layer in layers if layer >= 0]
        for batch in batches:
            plain, tree = Pass(batch, {}, starts), batch.layout
            if isinstance(tree, Tree):
                self._forward(plain, past, (~tree.live).nonzero()[:, 0])
                past = select(plain.kept, (~tree.live).cumsum(0)[tree.carried] - 1)
                live = tree.live[-batch.input_ids.shape[1] :]
                fork = Fork(
                    batch.live_part(),
                    {layer: kept for layer, kept in plain.kept.items() if layer > min(layers)},
                    {site.layer: hidden[:, live] for site, hidden in plain.hidden.items()},
                )
            else:
                self._forward(plain, {}, None)
                fork = Fork(batch, {}, {})
            if len(batch.reads):
                yield plain, fork

    def rerun(self, fork: Fork, edits: Edits, record: Collection[Site] = ()) -> Pass:
        """Runs only the live tokens, through only the blocks above the lowest edit."""
        untouched = last_untouched(edits)
        start = max((layer for layer in fork.hidden if layer <= untouched), default=None)
        done = Pass(fork.batch, edits, record)
        if start is not None:
            done.resume = start, fork.hidden[start]
        if torch.is_grad_enabled() and not self._differentiable:
            check_differentiable(self.structure.model)
            self._differentiable = True
        self._forward(done, fork.past, torch.empty(0, dtype=torch.long))
        return done

    def _forward(self, current: Pass, past: KeysAndValues, keep: Tensor | None) -> None:
        structure, batch = self.structure, current.batch
        if isinstance(batch.layout, Tree):
            assert keep is not None
            cache = TreeCache(past, keep)
            current.kept = cache.kept
            inputs = tree_inputs(structure, batch.layout)
            inputs |= {structure.cache_keyword: cache, "use_cache": True}
        else:
            inputs = {"attention_mask": batch.layout.to(structure.device), "use_cache": False}
            starts = [0] * len(batch.pictures)
            inputs |= structure.moved(image_inputs(batch.pictures, starts, batch.layout.shape[1]))
        self._distinct, current.rows = batch.reads.unique(return_inverse=True)
        self._current, self._unreached = current, {*current.edits, *current.record}
        if not len(batch.reads) and not current.stops_early:
            current.stops_early = True
            self._unreached.add(Site(len(structure.blocks) - 1))
        for site in self._unreached - self._watched:
            patch(*interception(structure, site, partial(self._visit, site)))
            self._watched.add(site)
        try:
            with suppress(_Finished):
                input_ids = batch.input_ids.to(structure.device)
                current.logits = structure.model(input_ids, **inputs, return_dict=True).logits[0]
        finally:
            del self._current
        if self._unreached:
            raise SteeringError(
                f"Block {min(self._unreached).layer} did not run in the model's forward pass. "
                "Name the list of blocks that does with the blocks option."
            )

    def _run_block(self, layer: int, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        resume = self._current.resume
        return resume[1] if resume is not None and layer <= resume[0] else forward(*args, **kwargs)

    def _visit(self, site: Site, hidden: Tensor) -> Tensor:
        current = self._current
        self._unreached.discard(site)
        if site in current.record:
            current.hidden[site] = hidden
        if current.stops_early and not self._unreached:
            raise _Finished
        edited = hidden
        if site in current.edits:
            check_width(site, current.edits[site], hidden)
            edited = current.edits[site](hidden, current.batch.strengths.to(hidden.device))
        # Falcon adds to its MLP's output in place, which would spoil the record.
        return edited.clone() if edited is hidden and site.kind == "mlp" else edited

    def _select_reads(self, _: Any, args: tuple[Tensor, ...]) -> tuple[Tensor]:
        """Gives the output layer only the tokens that are read."""
        rows = torch.nn.functional.pad(self._distinct, (0, filler(len(self._distinct))))
        return (args[0].flatten(0, 1)[rows][None],)
