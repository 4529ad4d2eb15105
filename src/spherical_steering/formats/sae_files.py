"""Reads the SAE checkpoints of SAELens, sparsify and Gemma Scope. No code in them is run."""

import os
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from spherical_steering.errors import SteeringError
from spherical_steering.formats import sae_sites
from spherical_steering.formats.sae import SAE, Normalisation
from spherical_steering.formats.sae_configs import SAELens, Sparsify, read_config
from spherical_steering.formats.sae_sources import CONFIG, locate_weights

Tensors = dict[str, Tensor]

ARCHITECTURES = ("standard", "jumprelu", "topk", "gated")
AGAIN = "Download or save the SAE again."


def load_sae(source: str | os.PathLike) -> SAE:
    """Takes a folder, its weights file, or `[hf://]owner/repo/folder` on the Hub."""
    file = locate_weights(source)
    try:
        tensors = _read_tensors(file)
        if "W_skip" in tensors:
            raise SteeringError(sae_sites.TRANSCODER)
        if file.suffix == ".npz":
            return _gemma_scope(file, tensors)
        if "encoder.weight" in tensors:
            return _sparsify(file.parent, tensors)
        if "W_enc" in tensors:
            return _saelens(file.parent, tensors)
        raise SteeringError(
            "it has neither W_enc nor encoder.weight. Use a checkpoint from SAELens, sparsify or "
            "Gemma Scope."
        )
    except SteeringError as error:
        raise SteeringError(f"Cannot use {source} as an SAE: {error}") from error.__cause__


def _saelens(folder: Path, tensors: Tensors) -> SAE:
    config = read_config(folder / CONFIG, SAELens)
    architecture, origin = _architecture(config), config.origin
    width, features = config.d_in, config.d_sae
    if origin.hook_head_index is not None:
        raise sae_sites.unsteerable(f"head {origin.hook_head_index} of {origin.hook_name}")
    site = sae_sites.site_of_hook(origin.hook_name) if origin.hook_name else None
    sae = SAE(
        site,
        encoder=_take(tensors, "W_enc", width, features),
        decoder=_take(tensors, "W_dec", features, width),
        bias=_take(tensors, "b_mag" if architecture == "gated" else "b_enc", features),
        offset=_take(tensors, "b_dec", width) if config.apply_b_dec_to_input else None,
        normalisation=_normalisation(config.normalize_activations),
        # The heads' outputs come before the weights that are centred.
        centred=config.centred and not (site and site.kind == "heads"),
        before_norms=not sae_sites.HOOK.fullmatch(origin.hook_name or ""),
    )
    if architecture == "jumprelu":
        return replace(sae, floor=_take(tensors, "threshold", features) - sae.bias)
    if architecture == "gated":
        gain = _take(tensors, "r_mag", features).exp()
        return replace(sae, gain=gain, floor=-_take(tensors, "b_gate", features))
    if architecture == "topk":
        older = config.activation_fn_kwargs
        sae = replace(sae, keep=_checked_k((older and older.k) or config.k, features))
        if config.rescale_acts_by_decoder_norm:
            lengths = sae.decoder.norm(dim=-1)
            return replace(sae, gain=lengths, bias=sae.bias * lengths)
    return sae


def _architecture(config: SAELens) -> str:
    name = config.architecture
    if "transcoder" in name:
        raise SteeringError(sae_sites.TRANSCODER)
    # Before version 6, top-k was an activation function of the standard architecture.
    if name in ("standard", "topk") and config.activation_fn == "topk":
        older = config.activation_fn_kwargs
        name = "abstopk" if older and older.signed else "topk"
    elif config.activation_fn != "relu":
        raise SteeringError(
            f"its activation function {config.activation_fn!r} is not supported. "
            "Use an SAE with relu or topk."
        )
    if name not in ARCHITECTURES:
        raise SteeringError(
            f"its architecture {name!r} is not supported. Use one of: {', '.join(ARCHITECTURES)}. "
            "SAELens turns a batchtopk SAE into jumprelu with save_inference_model."
        )
    return name


def _normalisation(setting: str | bool | None) -> Normalisation:
    name = "expected_average_only_in" if setting is True else setting or "none"
    for known in get_args(Normalisation):
        if name == known:
            return known
    raise SteeringError(
        f"its normalize_activations is {name!r}, which needs statistics that the checkpoint lacks. "
        "Load it in SAELens, fold them into the weights, and save it again."
    )


def _sparsify(folder: Path, tensors: Tensors) -> SAE:
    config = read_config(folder / CONFIG, Sparsify)
    if config.transcode:
        raise SteeringError(sae_sites.TRANSCODER)
    activation = f"signed {config.activation}" if config.signed else config.activation
    if activation not in ("topk", "groupmax"):
        raise SteeringError(
            f"its activation {activation!r} is not supported. Use an SAE with topk or groupmax."
        )
    width = config.d_in
    features = config.num_latents or width * config.expansion_factor
    k = _checked_k(config.k, features)
    keep, groups = (k, 1) if activation == "topk" else (1, k)
    if features % groups:
        raise SteeringError(f"its {features} features do not split into k = {k} groups. {AGAIN}")
    return SAE(
        sae_sites.site_of_folder(folder),
        encoder=_take(tensors, "encoder.weight", features, width).T,
        decoder=_take(tensors, "W_dec", features, width),
        bias=_take(tensors, "encoder.bias", features),
        offset=_take(tensors, "b_dec", width),
        keep=keep,
        groups=groups,
        before_norms=True,
    )


def _gemma_scope(file: Path, tensors: Tensors) -> SAE:
    site = sae_sites.site_of_gemma_scope(file)
    tensors = {name.replace("w_", "W_", 1): tensor for name, tensor in tensors.items()}
    if "W_enc" not in tensors or tensors["W_enc"].dim() != 2 or not tensors["W_enc"].numel():
        raise SteeringError("it has no matrix W_enc. Use a params.npz from Gemma Scope.")
    width, features = tensors["W_enc"].shape
    bias = _take(tensors, "b_enc", features)
    return SAE(
        site,
        encoder=_take(tensors, "W_enc", width, features),
        decoder=_take(tensors, "W_dec", features, width),
        bias=bias,
        floor=_take(tensors, "threshold", features) - bias,
    )


def _checked_k(k: int | None, features: int) -> int:
    if k is None or k > features:
        raise SteeringError(f"its k is {k}. Set k in {CONFIG} to a number from 1 to {features}.")
    return k


def _read_tensors(file: Path) -> Tensors:
    try:
        if file.suffix != ".npz":
            return load_file(file)
        with file.open("rb") as stream, np.load(stream, allow_pickle=False) as arrays:
            return {name: torch.from_numpy(arrays[name]) for name in arrays}
    except Exception as error:  # The zip, zlib, numpy and safetensors readers each have their own.
        kind = "an npz file of plain numbers" if file.suffix == ".npz" else "a safetensors file"
        # The reason stays in the cause, since numpy's advises loading the pickle.
        raise SteeringError(
            f"{file.name} is truncated, unreadable or not {kind}. {AGAIN} In a git clone, run "
            "`git lfs pull`."
        ) from error


def _take(tensors: Tensors, name: str, *shape: int) -> Tensor:
    if name not in tensors:
        raise SteeringError(f"it lacks the tensor {name}. {AGAIN}")
    tensor = tensors[name]
    if tensor.shape != shape:
        raise SteeringError(
            f"{name} has the shape {list(tensor.shape)} and should have {list(shape)}. {AGAIN}"
        )
    if not tensor.is_floating_point():
        raise SteeringError(f"{name} holds {tensor.dtype}. Use an SAE that is not quantised.")
    # A copy, because safetensors maps the file, which a running trainer may overwrite.
    tensor = tensor.to(torch.float32, copy=True)
    if not tensor.isfinite().all():
        raise SteeringError(f"{name} has values that are not finite. Use another checkpoint.")
    return tensor
