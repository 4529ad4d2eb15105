"""Methods by name: ours, and those from outside the package."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from spherical_steering.errors import SteeringError, check_choice
from spherical_steering.methods.ablation import Ablation
from spherical_steering.methods.angular import Angular
from spherical_steering.methods.caa import CAA
from spherical_steering.methods.flow import Flow
from spherical_steering.methods.hpr import HPR
from spherical_steering.methods.iti import ITI
from spherical_steering.methods.lofit import LoFiT
from spherical_steering.methods.loreft import LoReFT
from spherical_steering.methods.method import Method
from spherical_steering.methods.prototypes import Prototypes
from spherical_steering.methods.refined import Refined
from spherical_steering.methods.sadi import SADI
from spherical_steering.methods.sae import Features
from spherical_steering.methods.spherical import Spherical
from spherical_steering.methods.subspace import Subspace
from spherical_steering.methods.vector import Vector
from spherical_steering.plugins import load_plugins
from spherical_steering.steering.report import Search

M = TypeVar("M", bound=type[Method])

RIVALS = (CAA, ITI, SADI, Angular, Ablation, HPR, LoReFT, LoFiT)
BUILT_IN = (Refined, Spherical, *RIVALS, Prototypes, Flow, Subspace, Features, Vector)
_methods: dict[str, type[Method]] = {method.name: method for method in BUILT_IN}
PAPER_SETTINGS = ("alpha", "beta", "kappa", "centre")


def register_method(method: M) -> M:
    """Makes a subclass of `Method` available by its name. It can be used as a decorator."""
    if not (isinstance(method, type) and issubclass(method, Method) and "name" in vars(method)):
        raise SteeringError(f"Expected a subclass of Method with a name, got {method!r:.80}.")
    if _methods.get(method.name) in BUILT_IN:
        raise SteeringError(f"There is already a method {method.name!r}. Choose another name.")
    _methods[method.name] = method
    return method


def known_methods() -> Mapping[str, type[Method]]:
    load_plugins()
    return _methods


def configured(name: str | None, settings: Mapping[str, Any]) -> Method:
    """Without a name it is "refined", unless the settings are those of another of ours."""
    given = {key: value for key, value in settings.items() if value is not None}
    paper = [key for key in PAPER_SETTINGS if key in given]
    if name is None:
        name = "spherical" if paper or not given.get("gate", True) else "refined"
        name = next((each.name for each in BUILT_IN if each.source in given), name)
    methods = _methods if isinstance(name, str) and name in _methods else known_methods()
    method = methods[check_choice("method", name, methods)]
    if foreign := [key for key in given if key not in method.settings()]:
        learnt = method is Refined and foreign[0] in paper
        raise SteeringError(
            f"The method {name!r} {'learns its own' if learnt else 'has no setting'} {foreign[0]}. "
            f"Its settings are: {', '.join(method.settings())}."
        )
    try:
        return method(**given)
    except ValidationError as error:
        problem = error.errors()[0]
    if isinstance(cause := problem.get("ctx", {}).get("error"), SteeringError):
        raise cause
    field = problem["loc"][0] if problem["loc"] else "A setting"
    raise SteeringError(f"{field} is {problem['input']!r:.80}. {problem['msg']}.")


def compared_methods(names: Any, gate: bool | None) -> list[Method]:
    """`names` may map each to its settings. By default: all that need no setting."""
    known = known_methods()
    if names is None:
        names = [name for name, method in known.items() if method.source is None]
    if (
        not isinstance(names := [names] if isinstance(names, str) else names, Collection)
        or not names
    ):
        raise SteeringError(f"The methods are {names!r:.80}. Give a list of at least one name.")
    methods = {}
    for name in names:
        takes_gate = "gate" in known[check_choice("method", name, known)].settings()
        own = (names[name] if isinstance(names, Mapping) else None) or {}
        if not isinstance(own, Mapping):
            raise SteeringError(f"The settings of {name!r} are {own!r:.60}. Give them as a dict.")
        methods[name] = configured(name, {"gate": gate if takes_gate else None, **own})
    return list(methods.values())


def as_searched(search: Search) -> Method | None:
    """The method that was kept, with the settings that were chosen, if it is known here."""
    return refitter(search.kept, search.settings)


def refitter(name: str, settings: Mapping[str, Any]) -> Method | None:
    if (method := known_methods().get(name)) is None:
        return None
    return configured(name, {key: settings[key] for key in method.settings() if key in settings})
