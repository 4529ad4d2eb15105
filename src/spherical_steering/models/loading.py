"""Loads a model for the commands, on the best device and in the fastest sound dtype."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from spherical_steering import processes
from spherical_steering.errors import SteeringError, check_choice, check_extra

DTYPES = ("auto", "float32", "bfloat16", "float16")


def load_model(
    name: str,
    dtype: str = "auto",
    device: str = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    images: bool = False,
) -> tuple[Any, Any]:
    """The model and its tokenizer, or for `images` its processor.

    The device "auto" spreads over every accelerator there is, or gives one to each process.
    """
    if images:
        check_extra("images", "PIL")
    maker: Any = transformers.AutoModelForImageTextToText if images else AutoModelForCausalLM
    precision, where = chosen_dtype(dtype, device), chosen_device(device)
    spreads = device == "auto" and where.type != "cpu" and where.index is None
    tokenizer = load_tokenizer(name, revision, trust_remote_code, images)
    with loading(name, images):
        result: Any = maker.from_pretrained(
            name,
            dtype=precision,
            device_map="auto" if spreads else where,
            trust_remote_code=trust_remote_code,
            revision=revision,
            output_loading_info=True,
        )
    model, loaded = result
    if missing := sorted(loaded["missing_keys"]):
        raise SteeringError(
            f"The model {name!r} has no weights for {missing[0]} and would run with random ones. "
            "Give a complete causal language model."
        )
    if (snapshot := _snapshot(name, revision)) is not None:
        model.config._commit_hash = snapshot.name
    return model, tokenizer


def revision_of(model: Any) -> str | None:
    """transformers no longer records it. Where the cache has only one revision, that is the one."""
    if known := getattr(model.config, "_commit_hash", None):
        return known
    snapshot = _snapshot(model.config.name_or_path, None)
    return snapshot.name if snapshot and len(list(snapshot.parent.iterdir())) == 1 else None


def _snapshot(name: str, revision: str | None) -> Path | None:
    """The folder in the Hub's cache that a name was loaded from. It is named for its commit."""
    with suppress(HFValidationError):
        found = try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(found, str) and not Path(name).is_dir():
            return Path(found).parent
    return None


def load_tokenizer(
    name: str, revision: str | None, trust_remote_code: bool, images: bool = False
) -> Any:
    reader: Any = transformers.AutoProcessor if images else AutoTokenizer
    with loading(name, images):
        return reader.from_pretrained(name, trust_remote_code=trust_remote_code, revision=revision)


@contextmanager
def loading(name: str, images: bool = False) -> Iterator[None]:
    try:
        yield
    except (OSError, ImportError, ValueError, RuntimeError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise SteeringError(
            f"Cannot load the model {name!r}: {reason} Give the Hub id or the folder of a "
            f"{'vision-language' if images else 'causal language'} model."
        ) from error


def check_exists(name: str, trust_remote_code: bool) -> None:
    """For a model that is loaded only at the end of a long job."""
    with loading(name):
        transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)


def chosen_dtype(dtype: str, device: str) -> torch.dtype:
    check_choice("dtype", dtype, DTYPES)
    return fastest_dtype(chosen_device(device)) if dtype == "auto" else getattr(torch, dtype)


def silence_progress() -> None:
    """transformers draws its bars into logs as well as terminals."""
    logging.disable_progress_bar()


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively; emulated, it is several times slower.

    float16 is never chosen: some models' activations overflow it.
    """
    if device.type == "cpu":
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    elif device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type in ("mps", "xpu")
    return torch.bfloat16 if native else torch.float32


def chosen_device(name: str) -> torch.device:
    if name == "auto":
        found = torch.accelerator.current_accelerator(check_available=True)
        if found is None or processes.count() == 1:
            return found or torch.device("cpu")
        name = f"{found.type}:{os.environ['LOCAL_RANK']}"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SteeringError(
            f"There is no device {name!r} here. Use auto, cpu or an accelerator such as cuda:0."
        ) from error
