"""Operators as a file holds them: a record of numbers for each, and named tensors."""

from collections.abc import Mapping
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import torch
from torch import Tensor

from spherical_steering.errors import SteeringError
from spherical_steering.geometry.operator import OPERATORS, Gate, Operator, Operators
from spherical_steering.geometry.site import Site
from spherical_steering.plugins import load_plugins
from spherical_steering.steering.header import Edit, GateSettings, Header, Place, damaged

BUILT_IN = ("rotation", "linear", "plane", "householder", "classes", "subspace")


def stored(operators: Operators) -> tuple[list[Edit], dict[str, Tensor]]:
    edits, tensors = [], {}
    for index, (site, operator) in enumerate(sorted(operators.items())):
        parts, settings = operator.parts, None
        if (gate := operator.gate) is not None:
            settings = GateSettings(
                kappa=float(gate.kappa),
                beta=float(gate.beta),
                centre=float(gate.centre),
                own_direction=gate.direction is not None,
            )
            parts |= {} if gate.direction is None else {"gate": gate.direction}
        for name, part in parts.items():
            if isinstance(part, Tensor):
                tensors[f"{index}.{name}"] = part.detach().float().cpu().contiguous().clone()
        edits.append(
            Edit(
                operator=operator.name,
                site=Place(**site._asdict()),
                alpha=float(operator.alpha),
                gate=settings,
                settings={n: part for n, part in parts.items() if not isinstance(part, Tensor)},
            )
        )
    return edits, tensors


def restored(path: Path, header: Header, tensors: Mapping[str, Tensor]) -> Operators:
    operators = {}
    for index, edit in enumerate(header.edits):
        kind, prefix = _operator_named(path, edit.operator), f"{index}."
        own = {n.removeprefix(prefix): part for n, part in tensors.items() if n.startswith(prefix)}
        names = {field.name for field in fields(kind) if field.init} - {"alpha", "gate"}
        names |= {"gate"} if edit.gate and edit.gate.own_direction else set()
        if sorted(names) != sorted([*own, *edit.settings]):
            listed = ", ".join(prefix + name for name in sorted(names))
            raise damaged(path, f"edit {index} should hold the tensors and settings {listed}")
        width = None if edit.site.kind == "heads" or edit.site.module else header.origin.model.width
        for name in sorted(own.keys() & {"gate", *kind.unit_parts}):
            if width and own[name].shape[-1:] != (width,):
                raise damaged(path, f"the tensor {prefix}{name} is not {width} float32 values")
            if not own[name].double().norm(dim=-1).sub(1).abs().le(1e-3).all():
                raise damaged(path, f"the tensor {prefix}{name} is not a unit vector")
        gate = None
        if edit.gate is not None:
            gate = Gate(edit.gate.kappa, edit.gate.beta, edit.gate.centre, own.pop("gate", None))
        try:
            operator = kind(**own, **edit.settings, alpha=edit.alpha, gate=gate)
            strengths = torch.ones(1, 2, len(header.origin.classes) or 1)
            trial = torch.ones(1, 2, width or operator.width)
            fits = operator(trial, strengths).shape == trial.shape
        except (RuntimeError, TypeError, ValueError, LookupError, AttributeError):
            fits = False
        if not fits or operator.width != trial.shape[-1]:
            raise damaged(path, f"the parts of edit {index} do not fit each other or its model")
        operators[Site(**dict(edit.site))] = operator
    return operators


def known_operators() -> dict[str, type[Operator]]:
    """An operator is known once its module is imported, which nothing else may have needed."""
    for module in BUILT_IN:
        import_module(f"spherical_steering.geometry.{module}")
    return OPERATORS


def _operator_named(path: Path, name: str) -> type[Operator]:
    if name not in known_operators():
        load_plugins()
    if name not in OPERATORS:
        raise SteeringError(
            f"{path} uses the operator {name!r}, which is not known here. Upgrade "
            "spherical-steering, or import the package that defines it."
        )
    return OPERATORS[name]
