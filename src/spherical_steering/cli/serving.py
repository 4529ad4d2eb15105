"""`steer serve`"""

import json
import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from spherical_steering.cli.options import Hardware, Placing, option
from spherical_steering.errors import (
    SteeringError,
    SteeringWarning,
    check_choice,
    check_count,
    check_extra,
    check_number,
)

if TYPE_CHECKING:
    from spherical_steering.serving.catalogue import Catalogue
    from spherical_steering.serving.engine import Engine
    from spherical_steering.serving.intake import Intake

CONTEXT = 8192
BOOLEANS = ("True", "False")


@dataclass(frozen=True)
class Limits:
    strength_range: Annotated[
        tuple[float, float] | None, option("Limits", "LOW HIGH, beyond what was judged sound.")
    ] = None
    max_requests: Annotated[int, option("Limits", "Running or queued; by default 256.")] = 256
    max_context: Annotated[
        int | None, option("Limits", f"Tokens in a prompt and its answer; by default {CONTEXT}.")
    ] = None
    cache_gb: Annotated[float | None, option("Limits", "Memory for keys and values.")] = None

    def __post_init__(self) -> None:
        check_count("--max-requests", self.max_requests)
        if self.max_context is not None:
            check_count("--max-context", self.max_context, 4)
        if self.cache_gb is not None:
            check_number("--cache-gb", self.cache_gb, above=0)

    def context(self, own: int | None) -> int:
        wanted = self.max_context or CONTEXT
        return min(wanted, own or wanted)


def serve(
    files: Annotated[list[str], Argument(help="Steerings for one model.", metavar="FILE...")],
    placing: Placing,
    hardware: Hardware,
    limits: Limits,
    host: Annotated[str, Option(help="Anything but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="Zero takes a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="STEER_API_KEY", help="Clients send it.")] = None,
    engine: Annotated[str, Option(help="embedded or vllm.")] = "embedded",
    vllm: Annotated[list[str] | None, Option(help="NAME=VALUE for vLLM; repeatable.")] = None,
) -> None:
    """Serve steerings through OpenAI's API, with a playground. A request names its steering."""
    if check_choice("engine", engine, ("embedded", "vllm")) == "vllm":
        check_extra("vllm", "vllm")
    elif vllm:
        raise SteeringError("--vllm sets an option of vLLM's. Add --engine vllm.")
    check_extra("serve", "fastapi", "uvicorn", "prometheus_client")
    from spherical_steering.serving.catalogue import Catalogue
    from spherical_steering.serving.exchange import Service
    from spherical_steering.serving.server import Server, bound

    options = dict(map(_vllm_option, vllm or ()))
    with bound(host, port, api_key) as listener:
        catalogue = Catalogue.read(files, limits.strength_range)
        _warn_of_verdicts(catalogue, placing)
        if engine == "vllm":
            intake, running = _on_vllm(files, catalogue, placing, hardware, limits, options)
        else:
            intake, running = _embedded(catalogue, placing, hardware, limits)
        Server(Service(intake, running, limits.max_requests), api_key).run_on(listener)


def _embedded(
    catalogue: "Catalogue", placing: Placing, hardware: Hardware, limits: Limits
) -> tuple["Intake", "Engine"]:
    from spherical_steering.models.loading import chosen_device
    from spherical_steering.serving.catalogue import Catalogue
    from spherical_steering.serving.embedded import Embedded
    from spherical_steering.serving.intake import Intake
    from spherical_steering.steering.applying import checked_structure

    # Its cache lies on one device, so the model may not spread over several.
    hardware = replace(hardware, device=str(chosen_device(hardware.device)))
    model, tokenizer, steerings = placing.load(list(catalogue.steerings.values()), hardware)
    catalogue = Catalogue(dict(zip(catalogue.steerings, steerings, strict=True)), catalogue.allowed)
    structure = checked_structure(model, steerings)
    intake, context = Intake(structure, tokenizer, catalogue), limits.context(structure.context)
    return intake, Embedded(structure, catalogue, context, limits.cache_gb)


def _on_vllm(
    files: list[str],
    catalogue: "Catalogue",
    placing: Placing,
    hardware: Hardware,
    limits: Limits,
    options: dict[str, Any],
) -> tuple["Intake", "Engine"]:
    from spherical_steering.models.loading import chosen_dtype, load_tokenizer
    from spherical_steering.models.skeleton import load_skeleton
    from spherical_steering.serving.intake import Intake
    from spherical_steering.serving.vllm.engine import VLLM
    from spherical_steering.serving.vllm.settings import Settings, check_sites, without_verdicts

    if hardware.device != "auto":
        raise SteeringError("vLLM chooses its own devices. Leave out --device.")
    check_sites(catalogue)
    name, revision = placing.source(next(iter(catalogue.steerings.values())))
    trust = hardware.trust_remote_code
    structure, _ = load_skeleton(name, revision, trust)
    catalogue = without_verdicts(catalogue) if placing.allow_other_weights else catalogue
    intake = Intake(structure, load_tokenizer(name, revision, trust), catalogue)
    own = {
        "model": name,
        "revision": revision,
        "trust_remote_code": trust,
        "dtype": chosen_dtype(hardware.dtype, "auto"),
        "max_model_len": limits.context(structure.context),
        "kv_cache_memory_bytes": limits.cache_gb and int(limits.cache_gb * 1e9),
    }
    settings = Settings(
        files=tuple(files),
        strength_range=limits.strength_range,
        allow_other_weights=placing.allow_other_weights,
    )
    return intake, VLLM(settings, own | options)


def _vllm_option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise SteeringError(f"--vllm takes NAME=VALUE, as in tensor_parallel_size=2: {text}")
    try:
        return name.replace("-", "_"), json.loads(value.lower() if value in BOOLEANS else value)
    except json.JSONDecodeError:
        return name.replace("-", "_"), value


def _warn_of_verdicts(catalogue: "Catalogue", placing: Placing) -> None:
    for name, steering in catalogue.steerings.items():
        report = None if placing.allow_other_weights else steering.report
        if report is None or report.verdict != "works":
            judged = f"was judged {report.verdict}" if report else "is not judged on this model"
            warnings.warn(f"{name} {judged}.", SteeringWarning, stacklevel=1)
