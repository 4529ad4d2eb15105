"""What every method has in common: its settings, and the calls that the search makes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from spherical_steering.data.rendering import Encoded
from spherical_steering.errors import SteeringError, check_number
from spherical_steering.geometry.operator import Operators
from spherical_steering.geometry.site import Kind, Site
from spherical_steering.learning.candidates import Candidate
from spherical_steering.learning.gating import GivenGate
from spherical_steering.learning.study import Study
from spherical_steering.models.positions import Positions
from spherical_steering.models.runner import Runner
from spherical_steering.models.sites import locate
from spherical_steering.models.structure import Structure


def number(name: str, **limits: float) -> BeforeValidator:
    return BeforeValidator(lambda value: check_number(name, value, **limits))


def _layers(layers: Any) -> tuple[int, ...]:
    listed = list(layers) if isinstance(layers, Iterable) else [layers]
    for layer in listed:
        if not isinstance(layer, Integral):
            raise SteeringError(f"Layer {layer!r} is not a whole number. Give a block's number.")
    if not listed or len(set(listed)) < len(listed):
        raise SteeringError(f"The layers are {listed}. Give at least one, and each only once.")
    return tuple(sorted(map(int, listed)))


Count = Annotated[int, Field(gt=0)]
Rate = Annotated[float, Field(gt=0)]


class Method(BaseModel):
    """A subclass has a `name` and a `fit`. Its fields are its settings; None means searched."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    name: ClassVar[str]
    own_positions: ClassVar[Positions | None] = None
    needs: ClassVar[tuple[Kind, ...]] = ()
    """Kinds of site that the model must have."""
    reads: ClassVar[tuple[str, ...]] = ()
    """Kinds of site whose activations it uses, so that one pass can collect them all."""
    trained: ClassVar[bool] = False
    takes_classes: ClassVar[bool] = False
    source: ClassVar[str | None] = None
    """A setting that must be given, since its direction comes from there."""
    own_gate: ClassVar[bool] = False
    """Its `fit` deals with `gate`. For other methods the gate is put on afterwards."""
    without: ClassVar[tuple[str, ...]] = ()
    """The settings below that mean nothing to it."""

    layers: Annotated[tuple[int, ...], BeforeValidator(_layers)] | None = None
    scale: Annotated[float, number("scale", above=0)] | None = None
    gate: bool = False
    beta: Annotated[float, number("beta", below=1)] | None = None
    kappa: Annotated[float, number("kappa", above=0)] | None = None
    centre: Annotated[float, number("centre")] | None = None

    def fit(self, study: Study) -> Candidate:
        raise NotImplementedError

    @property
    def is_settled(self) -> bool:
        """Whether the settings leave nothing to search, so that `as_given` is used."""
        return False

    def as_given(self, runner: Runner, examples: Sequence[Encoded]) -> Operators:
        raise NotImplementedError

    @property
    def given_size(self) -> float | None:
        """The operators' alpha, where the user fixed it. It is kept even over the budget."""
        return self.scale

    def refit(self, study: Study, operators: Operators) -> Operators:
        """The like of `operators` from other examples, for a control. The study is a quick one."""
        return {
            site: replace(each, gate=operators[site].gate if site in operators else None)
            for site, each in self.fit(study).operators.items()
        }

    @property
    def given_gate(self) -> GivenGate:
        return GivenGate(self.kappa, self.beta, self.centre)

    @classmethod
    def settings(cls) -> list[str]:
        return [name for name in cls.model_fields if name not in cls.without]

    def check_model(self, structure: Structure) -> None:
        if self.source is not None and getattr(self, self.source) is None:
            raise SteeringError(
                f"The method {self.name!r} needs the setting {self.source}. Give it."
            )
        depth = len(structure.blocks)
        for layer in self.layers or range(depth):
            if not 0 <= layer < depth:
                raise SteeringError(
                    f"Layer {layer} is out of range. Give a layer from 0 to {depth - 1}."
                )
            for kind in self.needs:
                locate(structure, Site(layer, kind))

    @model_validator(mode="after")
    def _check_gate(self) -> "Method":
        given = [name for name in ("beta", "kappa", "centre") if getattr(self, name) is not None]
        if given and not self.gate:
            raise SteeringError(
                f"{given[0]} sets the gate, which is off. Turn the gate on, or leave it out. The "
                f"settings of {self.name} are: {', '.join(self.settings())}."
            )
        return self
