"""Change how a language model behaves by rotating its hidden states."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from spherical_steering.data.examples import Example
from spherical_steering.errors import SteeringError, SteeringWarning
from spherical_steering.processes import across_processes

if TYPE_CHECKING:
    from spherical_steering.data.loading import load_examples
    from spherical_steering.evaluation.evaluating import evaluate
    from spherical_steering.evaluation.generation import generate
    from spherical_steering.evaluation.scoring import Scores, score
    from spherical_steering.formats.sae_files import load_sae
    from spherical_steering.geometry.linear import Addition
    from spherical_steering.geometry.operator import Operator
    from spherical_steering.geometry.rotation import Rotation
    from spherical_steering.geometry.site import Site
    from spherical_steering.integrations.llama_cpp import export_gguf
    from spherical_steering.learning.candidates import Candidate
    from spherical_steering.learning.study import Study
    from spherical_steering.methods.method import Method
    from spherical_steering.methods.registry import register_method
    from spherical_steering.models.anywhere import record
    from spherical_steering.models.trace import Trace
    from spherical_steering.reports.page import save_page
    from spherical_steering.reports.portrait import portray
    from spherical_steering.search.comparing import compare
    from spherical_steering.search.comparison import Comparison
    from spherical_steering.search.fitting import fit
    from spherical_steering.steering.applying import steer
    from spherical_steering.steering.building import from_activations, from_vector
    from spherical_steering.steering.report import Interplay, Report
    from spherical_steering.steering.steering import Steering, load

__all__ = [
    "Addition",
    "Candidate",
    "Comparison",
    "Example",
    "Interplay",
    "Method",
    "Operator",
    "Report",
    "Rotation",
    "Scores",
    "Site",
    "Steering",
    "SteeringError",
    "SteeringWarning",
    "Study",
    "Trace",
    "across_processes",
    "compare",
    "evaluate",
    "export_gguf",
    "fit",
    "from_activations",
    "from_vector",
    "generate",
    "load",
    "load_examples",
    "load_sae",
    "portray",
    "record",
    "register_method",
    "save_page",
    "score",
    "steer",
]

# Imported on first use, so that `steer --help` does not wait for torch.
_HOMES = {
    "Addition": "geometry.linear",
    "Candidate": "learning.candidates",
    "Comparison": "search.comparison",
    "Interplay": "steering.report",
    "Method": "methods.method",
    "Operator": "geometry.operator",
    "Report": "steering.report",
    "Rotation": "geometry.rotation",
    "Scores": "evaluation.scoring",
    "Site": "geometry.site",
    "Steering": "steering.steering",
    "Study": "learning.study",
    "Trace": "models.trace",
    "compare": "search.comparing",
    "evaluate": "evaluation.evaluating",
    "export_gguf": "integrations.llama_cpp",
    "fit": "search.fitting",
    "from_activations": "steering.building",
    "from_vector": "steering.building",
    "generate": "evaluation.generation",
    "load": "steering.steering",
    "load_examples": "data.loading",
    "load_sae": "formats.sae_files",
    "portray": "reports.portrait",
    "record": "models.anywhere",
    "register_method": "methods.registry",
    "save_page": "reports.page",
    "score": "evaluation.scoring",
    "steer": "steering.applying",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
