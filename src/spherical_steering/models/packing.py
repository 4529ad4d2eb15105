"""Packs paths into batches: as a prefix tree, or as padded rows for models that need them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spherical_steering.data.images import Picture
from spherical_steering.models.paths import Path

Keys = NDArray[np.int64]


@dataclass(frozen=True)
class Tree:
    """How the tokens of a one-row batch hang together.

    *Slots* are the keys of attention: first those computed earlier, then the batch's own tokens.
    """

    visible: Tensor
    """[tokens, slots]: whether the slot is the token itself or one of its ancestors."""
    positions: Tensor
    """[slots]: the depth of each slot."""
    live: Tensor
    """[slots]"""
    carried: Tensor
    """The slots that the next batch stands on."""


@dataclass(frozen=True)
class Batch:
    """One forward pass. `reads`, `targets` and `answers` have an entry for each read."""

    input_ids: Tensor
    strengths: Tensor
    """[rows, tokens, channels]: zero where a token is not steered."""
    layout: Tree | Tensor
    """A tree, or the [rows, tokens] mask of padded rows."""
    reads: Tensor
    """The token that is read, counting through the rows. Answers that start alike share some."""
    targets: Tensor
    answers: Tensor
    pictures: Sequence[Picture | None] = ()
    """For each padded row."""

    def live_part(self) -> "Batch":
        """The live tokens alone, with every other slot of the tree in their past."""
        assert isinstance(self.layout, Tree)
        tree, own = self.layout, self.layout.live[-self.input_ids.shape[1] :]
        slots = tree.live.to(torch.uint8).argsort(stable=True)
        return replace(
            self,
            input_ids=self.input_ids[:, own],
            strengths=self.strengths[:, own],
            layout=Tree(
                tree.visible[own][:, slots], tree.positions[slots], tree.live[slots], slots[:0]
            ),
            reads=(own.cumsum(0) - 1)[self.reads],
        )


def filler(count: int) -> int:
    """How many idle tokens bring a large count to a round one.

    oneDNN compiles a kernel for each shape and keeps it, which costs both time and memory.
    """
    return -count % 16 if count > 128 else 0


def pack_trees(groups: Iterable[list[Path]], size: int) -> Iterator[Batch]:
    """Walks the prefix tree of all the paths depth first, and cuts it about every `size` tokens.

    Each batch carries over the branch that it ended on, so a shared prompt is computed once
    however many batches its answers fill.
    """
    tree = _GrowingTree()
    for group in groups:
        keyed = sorted(
            ((tree.keys_of(path), path) for path in group), key=lambda pair: pair[0].tobytes()
        )
        for keys, path in keyed:
            # Live tokens are not carried over. Waiting for twice their number bounds the rework.
            if tree.tokens >= max(size, 2 * (len(keys) - path.live_from)):
                yield tree.cut(keys)
            # A long prompt goes in pieces, which keeps the mask small.
            while path.live_from - (done := tree.shared(keys)) > size:
                tree.grow(keys[: done + size])
                yield tree.cut(keys)
            tree.grow(keys)
            tree.read(path)
    if tree.tokens:
        yield tree.cut(np.empty(0, np.int64))


def pack_rows(groups: Iterable[list[Path]], size: int) -> Iterator[Batch]:
    """One path to a row. Padding is on the right, where a causal model never looks."""
    rows: list[Path] = []
    for group in groups:
        for path in group:
            width = max(len(row.tokens) for row in [*rows, path])
            if rows and (len(rows) + 1) * width > size:
                yield _padded(rows)
                rows = []
            rows.append(path)
    if rows:
        yield _padded(rows)


def _is_live(keys: Keys) -> NDArray[np.bool_]:
    return (keys >> 31 & 1).astype(bool)


class _GrowingTree:
    """The batch being filled. Slots are in depth-first order."""

    def __init__(self) -> None:
        self.numbers: dict[bytes, int] = {}
        self.strengths: list[bytes] = []
        self._start(np.empty(0, np.int64))

    def keys_of(self, path: Path) -> Keys:
        """Two tokens are one node only if their steering is the same too.

        Bits 0 to 30 hold the token, bit 31 says that it is live, and the rest number its strengths.
        """
        size = path.strengths[0].nbytes
        rows = np.frombuffer(path.strengths.tobytes(), f"V{size}").tolist()
        for row in (bytes(size), *dict.fromkeys(rows)):
            if self.numbers.setdefault(row, len(self.strengths)) == len(self.strengths):
                self.strengths.append(row)
        keys = path.tokens.astype(np.int64)
        keys[path.live_from :] |= np.array([self.numbers[row] for row in rows]) << 32 | 1 << 31
        return keys

    def _start(self, carried: Keys) -> None:
        self.past = len(carried)
        self.tokens = 0
        self.branch_keys = carried
        self.branch_slots = np.arange(len(carried))
        self.keys = [carried]
        self.positions = [np.arange(len(carried))]
        self.closed: list[tuple[NDArray, int]] = []
        self.reads: list[tuple[Path, NDArray]] = []

    def shared(self, keys: Keys) -> int:
        """How many of the keys lie on the current branch."""
        count = min(len(keys), len(self.branch_keys))
        differ = np.flatnonzero(keys[:count] != self.branch_keys[:count])
        return int(differ[0]) if len(differ) else count

    def grow(self, keys: Keys) -> None:
        shared, first = self.shared(keys), self.past + self.tokens
        self.closed.append((self.branch_slots[shared:], first))
        self.keys.append(keys[shared:])
        self.positions.append(np.arange(shared, len(keys)))
        self.tokens += len(keys) - shared
        new_slots = np.arange(first, self.past + self.tokens)
        self.branch_slots = np.concatenate([self.branch_slots[:shared], new_slots])
        self.branch_keys = keys

    def read(self, path: Path) -> None:
        self.reads.append((path, self.branch_slots[-len(path.targets) :] - self.past))

    def cut(self, following: Keys) -> Batch:
        """Ends the batch, and starts the next on what it shares with the `following` path."""
        idle = np.zeros(filler(self.tokens), np.int64)
        keys = np.concatenate([*self.keys, idle])
        # In depth-first order a slot's descendants are the slots from itself to its end.
        slots = np.arange(len(keys))
        ends = np.maximum(slots + 1, len(keys) - len(idle))
        for closed, end in self.closed:
            ends[closed] = end
        queries, own = slots[self.past :, None], keys[self.past :]
        carried = self.shared(following[~_is_live(following)])
        strengths = bytearray().join(self.strengths[number] for number in (own >> 32).tolist())
        batch = Batch(
            torch.from_numpy(own & (1 << 31) - 1)[None],
            torch.frombuffer(strengths, dtype=torch.float32).view(1, len(own), -1),
            Tree(
                visible=torch.from_numpy((slots <= queries) & (queries < ends)),
                positions=torch.from_numpy(np.concatenate([*self.positions, idle])),
                live=torch.from_numpy(_is_live(keys)),
                carried=torch.from_numpy(self.branch_slots[:carried]),
            ),
            *_read_columns(self.reads),
        )
        self._start(following[:carried])
        return batch


def _padded(rows: list[Path]) -> Batch:
    width = max(len(row.tokens) for row in rows)
    input_ids = torch.zeros(len(rows), width, dtype=torch.long)
    mask = torch.zeros_like(input_ids)
    strengths = torch.zeros(len(rows), width, rows[0].strengths.shape[1])
    reads = []
    for index, row in enumerate(rows):
        end = len(row.tokens)
        input_ids[index, :end] = torch.from_numpy(row.tokens)
        mask[index, :end] = 1
        strengths[index, row.live_from : end] = torch.from_numpy(row.strengths)
        reads.append((row, index * width + np.arange(end - len(row.targets), end)))
    return Batch(input_ids, strengths, mask, *_read_columns(reads), [row.picture for row in rows])


def _read_columns(reads: list[tuple[Path, NDArray]]) -> tuple[Tensor, Tensor, Tensor]:
    rows = [np.stack([at, path.targets, np.full(len(at), path.answer)]) for path, at in reads]
    tokens, targets, answers = torch.from_numpy(np.hstack([np.empty((3, 0), np.int64), *rows]))
    return tokens, targets, answers
