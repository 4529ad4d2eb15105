"""Finds a steering file, on disk or on the Hub."""

import os
from pathlib import Path

from spherical_steering.errors import SteeringError
from spherical_steering.files import HUB_NAME, as_path, hub_errors

SUFFIX = ".safetensors"


def locate(source: str | os.PathLike, revision: str | None = None) -> Path:
    """A path, a folder with one steering file, `owner/repo`, or `hf://owner/repo/file`."""
    path = as_path(source)
    if path.is_dir():
        return path / _only_file(sorted(file.name for file in path.iterdir()), str(path))
    if path.exists():
        return path
    name = HUB_NAME.fullmatch(source.removeprefix("hf://")) if isinstance(source, str) else None
    # A mistyped path must not be sent to the Hub.
    bare = name and not name["file"] and path.suffix != SUFFIX and not path.parent.exists()
    if name and (bare or str(source).startswith("hf://")):
        return _download(name["repository"], name["file"], revision)
    raise SteeringError(f"No such file: {source}. Check the path, or write one with `steer fit`.")


def _download(repository: str, file: str | None, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    with hub_errors(f"{repository} is not a file here and cannot be fetched from the Hub"):
        if file is not None:
            return Path(hf_hub_download(repository, file, revision=revision))
        # A model's own weights end in .safetensors too, and run to gigabytes.
        weights = ["*model.safetensors", "*-of-*", "*/*"]
        folder = snapshot_download(
            repository, revision=revision, allow_patterns=f"*{SUFFIX}", ignore_patterns=weights
        )
    names = sorted(file.name for file in Path(folder).glob("*"))
    return Path(folder) / _only_file(names, f"hf://{repository}")


def _only_file(names: list[str], place: str) -> str:
    found = [name for name in names if name.endswith(SUFFIX)]
    if len(found) != 1:
        raise SteeringError(
            f"{place} holds {len(found)} steering files ({', '.join(found[:8]) or 'none'}). "
            f"Name one, as in {place}/NAME{SUFFIX}."
        )
    return found[0]
