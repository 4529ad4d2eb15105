"""Our part of vLLM's `additional_config`, and the checks on the rest of its configuration."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from spherical_steering.errors import SteeringError
from spherical_steering.models.skeleton import load_skeleton
from spherical_steering.serving.catalogue import Catalogue
from spherical_steering.serving.vllm.plugin import KEY, guard_server
from spherical_steering.steering.identity import check_model, check_shape, identify_model


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    files: tuple[str, ...] = Field(min_length=1)
    strength_range: tuple[float, float] | None = None
    allow_other_weights: bool = False
    digests: tuple[str, ...] | None = None
    """Filled in at start-up. vLLM keys its compiled graphs by them, with the rest of this."""


def catalogue_of(config: Any) -> Catalogue | None:
    settings = _settings(config)
    return None if settings is None else _catalogue(settings)


def completed(create: Callable, *args: Any, **kwargs: Any) -> Any:
    config = create(*args, **kwargs)
    if (settings := _settings(config)) is None:
        return config
    catalogue = _catalogue(settings)
    _check_modes(config)
    guard_server()
    check_sites(catalogue)
    model = config.model_config
    structure, weights = load_skeleton(model.model, model.revision, model.trust_remote_code)
    if not (weights or settings.allow_other_weights):
        raise SteeringError(
            f"{model.model} has no safetensors files to check the steering's weights against. "
            "Convert it, or allow other weights."
        )
    given = identify_model(structure, None, weights)
    for steering in catalogue.steerings.values():
        (check_shape if settings.allow_other_weights else check_model)(steering.origin.model, given)
    files = [str(Path(file).absolute()) if Path(file).exists() else file for file in settings.files]
    own = {"files": files, "digests": _digests(catalogue)}
    config.additional_config = config.additional_config | {KEY: settings.model_dump() | own}
    return config


def check_sites(catalogue: Catalogue) -> None:
    for name, steering in catalogue.steerings.items():
        if inner := [site for site in steering.operators if site.kind != "block"]:
            raise SteeringError(
                f"{name} ({steering.method}) edits {inner[0]}, and under vLLM only the outputs of "
                "blocks can be steered. Serve it with the embedded engine."
            )


def without_verdicts(catalogue: Catalogue) -> Catalogue:
    """They were about other weights."""
    bare = {name: replace(each, report=None) for name, each in catalogue.steerings.items()}
    return replace(catalogue, steerings=bare)


def _check_modes(config: Any) -> None:
    parallel = config.parallel_config
    modes = {
        "micro-batching, which splits a pass": parallel.use_ubatching,
        "context-parallel prefill, which splits a pass": parallel.prefill_context_parallel_size > 1,
        "fast prefill, which drops tokens in a pass": config.cache_config.kv_sharing_fast_prefill,
        "a KV connector, whose keys may ignore steering": config.kv_transfer_config is not None,
    }
    if used := [mode for mode, is_on in modes.items() if is_on]:
        raise SteeringError(f"Steering cannot run with {used[0]}. Turn that off.")


def _settings(config: Any) -> Settings | None:
    extra = config.additional_config
    if not isinstance(extra, dict) or KEY not in extra:
        return None
    try:
        return Settings.model_validate(extra[KEY])
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, [KEY, *problem["loc"]]))
        raise SteeringError(f"In additional_config, {where}: {problem['msg']}.") from error


@cache
def _catalogue(settings: Settings) -> Catalogue:
    catalogue = Catalogue.read(settings.files, settings.strength_range)
    if settings.digests not in (None, _digests(catalogue)):
        raise SteeringError("A steering file differs between vLLM's processes. Copy it again.")
    return without_verdicts(catalogue) if settings.allow_other_weights else catalogue


def _digests(catalogue: Catalogue) -> tuple[str, ...]:
    return tuple(each.digest for each in catalogue.steerings.values())
