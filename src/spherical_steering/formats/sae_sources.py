"""Finds the weights file of an SAE, on disk or on the Hub."""

import glob
import os
from pathlib import Path, PurePosixPath

from spherical_steering.errors import SteeringError
from spherical_steering.files import HUB_NAME, as_path, hub_errors

SAELENS, SPARSIFY, GEMMA_SCOPE = "sae_weights.safetensors", "sae.safetensors", "params.npz"
WEIGHTS = (SAELENS, SPARSIFY, GEMMA_SCOPE)
CONFIG = "cfg.json"
# As deep as Gemma Scope's layer/width/sparsity, and no search of a whole disk.
DEEPEST = 3


def locate_weights(source: str | os.PathLike) -> Path:
    """The path is absolute but keeps its links, since folder names can give the site."""
    path = Path(os.path.abspath(as_path(source)))
    if os.path.isdir(path):
        return path / _only_sae(_weights_below(path), str(source))
    if os.path.isfile(path):
        return path.with_name(_weights_beside(path)) if path.name == CONFIG else path
    name = HUB_NAME.fullmatch(source.removeprefix("hf://")) if isinstance(source, str) else None
    # A mistyped path must not be sent to the Hub.
    bare = path.suffix not in (".safetensors", ".npz", ".json")
    bare = bare and not os.path.lexists(str(source).partition("/")[0])
    if name and (bare or str(source).startswith("hf://")):
        return _download(name["repository"], PurePosixPath(name["file"] or ""))
    raise SteeringError(
        f"No such file or folder: {source}. Check the path, or name an SAE on the Hub as "
        "hf://OWNER/REPOSITORY/FOLDER."
    )


def _weights_beside(file: Path) -> str:
    return _only_sae(_weights_in(file.parent), str(file.parent))


def _weights_in(folder: Path) -> list[str]:
    return [name for name in WEIGHTS if os.path.isfile(folder / name)]


def _weights_below(folder: Path) -> list[str]:
    return _weights_in(folder) or [
        name
        for depth in range(1, DEEPEST + 1)
        for weights in WEIGHTS
        for name in glob.glob("*/" * depth + weights, root_dir=folder)
    ]


def _download(repository: str, inside: PurePosixPath) -> Path:
    from huggingface_hub import HfApi, snapshot_download

    folder = inside.parent if inside.name in (*WEIGHTS, CONFIG) else inside
    # Exact names: a wildcard would take in the folders below, which run to terabytes.
    patterns = [glob.escape(str(folder / name)) for name in (*WEIGHTS, CONFIG)]
    with hub_errors(
        f"{repository / inside} is not a folder here and cannot be fetched from the Hub"
    ):
        local = Path(snapshot_download(repository, allow_patterns=patterns)) / folder
        here = _weights_in(local)
        listed = [] if here else HfApi().list_repo_files(repository)
    below = [
        str(file.relative_to(folder))
        for file in map(PurePosixPath, listed)
        if file.name in WEIGHTS and folder in file.parent.parents
    ]
    name = _only_sae(here or below, f"hf://{repository / folder}")
    return local / name if here else _download(repository, folder / name)


def _only_sae(names: list[str], place: str) -> str:
    if not names:
        raise SteeringError(
            f"{place} holds no SAE. Name a folder with {SAELENS} (SAELens), {SPARSIFY} (sparsify) "
            f"or {GEMMA_SCOPE} (Gemma Scope)."
        )
    if len(names) > 1:
        shown = sorted(os.path.dirname(name) or name for name in names)
        raise SteeringError(
            f"{place} holds {len(names)} SAEs ({', '.join(shown[:5])}{', ...' * (len(names) > 5)})."
            f" Name one, as in {place.rstrip('/')}/{shown[0]}."
        )
    return names[0]
