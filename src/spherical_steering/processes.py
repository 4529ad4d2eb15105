"""Splits a job's examples over the processes of a launch, and joins what they find.

Every process runs the whole job. Each runs the model on its share only, and all go on from the
same joined figures, so they make the same choices. Outside `across_processes` there is one share.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

from spherical_steering.errors import SteeringError

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
# One process may wait while another works through a large share.
PATIENCE = timedelta(hours=6)

_group: Any = None


@contextmanager
def across_processes() -> Iterator[None]:
    """Under `accelerate launch` or `torchrun`, splits the examples of each call in the block.

    Every process must make the same calls, and each gets the whole result. Only the first writes
    files. Without a launcher the block does nothing.
    """
    global _group
    if _group is not None or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    from torch import distributed

    # What is exchanged is small and already on the CPU, whatever the model runs on.
    if starts := not distributed.is_initialized():
        distributed.init_process_group("gloo", timeout=PATIENCE)
    _group = distributed.new_group(backend="gloo", timeout=PATIENCE)
    try:
        yield
        distributed.barrier(_group)
    finally:
        distributed.destroy_process_group(None if starts else _group)
        _group = None


def count() -> int:
    return 1 if _group is None else _group.size()


def is_first() -> bool:
    return _group is None or _group.rank() == 0


def own(items: Sequence[T]) -> Sequence[T]:
    """This process's share: a run of neighbours, which keeps shared prefixes together."""
    rank = 0 if _group is None else _group.rank()
    return items[len(items) * rank // count() : len(items) * (rank + 1) // count()]


def gathered(value: T) -> list[T]:
    """Each process's value, in the order of their shares."""
    if _group is None:
        return [value]
    from torch import distributed

    values: list[Any] = [None] * count()
    distributed.all_gather_object(values, value, _group)
    return values


def check_agreed(value: object) -> None:
    if any(each != value for each in gathered(value)):
        raise SteeringError("The processes were given different examples. Give each all of them.")


def add_up(tensors: Iterable["Tensor"]) -> None:
    """Replaces each with its sum over the processes."""
    for tensor in tensors if _group is not None else ():
        _group.allreduce([tensor]).wait()


def joined(parts: Sequence["Tensor"]) -> "Tensor":
    """The rows of every process, of which this one may have none.

    A gradient reaches only a process's own rows. It is scaled so that the mean over the processes
    is the whole gradient, as it already is for a loss that each of them computes in full.
    """
    import torch

    if _group is None:
        return torch.cat(list(parts))
    mine = [torch.cat(list(parts))] if parts else []
    has_gradient = any(each.requires_grad for each in mine)
    found = gathered(([each.detach() for each in mine], has_gradient))
    shares, any_gradient = [share for share, _ in found], any(has for _, has in found)
    if has_gradient:
        mine[0].register_hook(lambda gradient: gradient * count())
    shares[_group.rank()] = mine
    whole = torch.cat(list(chain(*shares)))
    return whole if mine else whole.requires_grad_(any_gradient)


def average_gradients(parameters: Iterable["Tensor"]) -> None:
    if _group is None:
        return
    listed = list(parameters)
    shares = gathered([None if each.grad is None else each.grad.cpu() for each in listed])
    for parameter, *gradients in zip(listed, *shares, strict=True):
        if found := [each for each in gradients if each is not None]:
            parameter.grad = (sum(found[1:], found[0]) / count()).to(parameter.device)
