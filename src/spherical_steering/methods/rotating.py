"""The settings that the methods built on the paper's rotation share."""

from typing import Annotated, ClassVar

from spherical_steering.geometry.operator import Operators
from spherical_steering.geometry.sphere import unit
from spherical_steering.geometry.turning import Aimed
from spherical_steering.learning.study import Study
from spherical_steering.methods.method import Method, number

FIRST_STEP = 0.2


class Rotating(Method):
    without: ClassVar[tuple[str, ...]] = ("scale",)

    gate: bool = True
    alpha: Annotated[float, number("alpha", above=0)] | None = None

    @property
    def given_size(self) -> float | None:
        return self.alpha

    def refit(self, study: Study, operators: Operators) -> Operators:
        aimed = {site: each for site, each in operators.items() if isinstance(each, Aimed)}
        return {site: each.toward(unit(study.gap(site))) for site, each in aimed.items()}
