"""Reads and edits the output of a named module, in any torch model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spherical_steering.errors import SteeringError
from spherical_steering.geometry.operator import Operator, Operators
from spherical_steering.geometry.site import Site
from spherical_steering.models.attachment import exclusively
from spherical_steering.models.patching import patched
from spherical_steering.models.schedule import per_row
from spherical_steering.models.sites import check_width, named_module
from spherical_steering.models.structure import Structure, find_structure, with_hidden


def decoder_around(model: Any, name: str) -> Structure | None:
    """The language model whose decoder holds the module, where there is one."""
    module = named_module(model, name)
    with suppress(SteeringError):
        structure = find_structure(model)
        if module is not structure.decoder and module in set(structure.decoder.modules()):
            return structure
    return None


@contextmanager
def attached_anywhere(
    model: nn.Module, operators: Operators, strengths: Sequence
) -> Iterator[None]:
    """Every position is steered. `strengths` has one entry, or one for each row of the batch."""
    with exclusively(model), ExitStack() as undo:
        for site, operator in operators.items():
            edit = partial(_edit, site, operator, tuple(strengths))
            undo.enter_context(_visiting(model, site.module, edit))
        yield


@contextmanager
def record(model: nn.Module, module: str) -> Iterator[list[Tensor]]:
    """Yields a list that gains the named module's output, in float32, each time that it runs."""
    outputs: list[Tensor] = []

    def keep(hidden: Tensor) -> Tensor:
        outputs.append(hidden.detach().to("cpu", torch.float32, copy=True))
        return hidden

    with _visiting(model, module, keep):
        yield outputs


def _visiting(model: nn.Module, name: str, visit: Callable[[Tensor], Tensor]) -> Any:
    def around(forward: Callable, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        hidden = output[0] if isinstance(output, tuple | list) else output
        if not isinstance(hidden, Tensor) or hidden.ndim < 2 or not hidden.is_floating_point():
            raise SteeringError(f"{name} does not return a batch of vectors. Name another module.")
        return with_hidden(output, visit(hidden))

    return patched(named_module(model, name), "forward", around)


def _edit(site: Site, operator: Operator, strengths: tuple, hidden: Tensor) -> Tensor:
    axis = 1 if site.kind == "channels" else -1
    states = hidden.movedim(axis, -1)
    check_width(site, operator, states)
    rows = torch.tensor(per_row(strengths, len(hidden), "strengths"), device=hidden.device)
    rows = rows.view(len(hidden), *[1] * (hidden.ndim - 2), -1)
    edited = operator.to(hidden.device)(states, rows).movedim(-1, axis)
    # What follows may rely on the memory layout that the module gave.
    return torch.empty_like(hidden).copy_(edited)
