"""The fields of cfg.json that change what an SAE computes. The rest are ignored."""

import json
import re
from pathlib import Path
from typing import Any, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
)

from spherical_steering.errors import SteeringError

# Until this release, SAELens left TransformerLens to centre the weights that write to the stream.
FIRST_UNCENTRED = (3, 20)


class Config(BaseModel):
    model_config = ConfigDict(strict=True, protected_namespaces=())

    d_in: PositiveInt


class Sparsify(Config):
    k: PositiveInt
    num_latents: NonNegativeInt = 0
    expansion_factor: NonNegativeInt = 32
    activation: str = "topk"
    signed: bool = False
    transcode: bool = False


class Activation(BaseModel, strict=True):
    k: PositiveInt | None = None
    signed: bool = False


class Processing(BaseModel, strict=True):
    center_writing_weights: bool | None = None


class Origin(BaseModel, strict=True, protected_namespaces=()):
    """Under `metadata` since SAELens 6, and at the top level before."""

    hook_name: str | None = Field(None, validation_alias=AliasChoices("hook_name", "hook_point"))
    hook_head_index: int | None = Field(
        None, validation_alias=AliasChoices("hook_head_index", "hook_point_head_index")
    )
    model_class_name: str | None = None
    model_from_pretrained_kwargs: Processing | None = None
    sae_lens_training_version: str | None = None


class SAELens(Config, Origin):
    d_sae: PositiveInt
    architecture: str = "standard"
    apply_b_dec_to_input: bool = True
    normalize_activations: str | bool | None = None
    k: PositiveInt | None = None
    rescale_acts_by_decoder_norm: bool = False
    activation_fn: str = Field(
        "relu", validation_alias=AliasChoices("activation_fn_str", "activation_fn")
    )
    activation_fn_kwargs: Activation | None = None
    metadata: Origin | None = None

    @property
    def origin(self) -> Origin:
        return self.metadata or self

    @property
    def centred(self) -> bool:
        origin = self.origin
        processing = origin.model_from_pretrained_kwargs
        if processing and processing.center_writing_weights is not None:
            return processing.center_writing_weights
        if origin.model_class_name not in (None, "HookedTransformer"):
            return False
        if version := re.match(r"(\d{1,6})\.(\d{1,6})", origin.sae_lens_training_version or ""):
            return (int(version[1]), int(version[2])) < FIRST_UNCENTRED
        # The first releases stored no version. Nor do SAEs converted from other tools, but
        # whatever saved those is recent enough to write one of these two fields.
        return self.metadata is None and processing is None


Read = TypeVar("Read", bound=Config)


def read_config(path: Path, layout: type[Read]) -> Read:
    remedy = "Restore the one that was saved with the weights."
    try:
        content: Any = json.loads(path.read_bytes())
    except OSError as error:
        raise SteeringError(
            f"its {path.name} cannot be read ({error.strerror}). {remedy}"
        ) from error
    except (ValueError, RecursionError) as error:
        raise SteeringError(f"its {path.name} is not valid JSON ({error}). {remedy}") from error
    if not isinstance(content, dict):
        raise SteeringError(f"its {path.name} is not a JSON object. {remedy}")
    try:
        return layout.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"]))
        raise SteeringError(
            f"its {path.name} has a bad {name} ({first['msg']}). {remedy}"
        ) from error
