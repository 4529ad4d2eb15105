"""Finds files, on disk or on the Hub, and writes them so that a failure loses nothing."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from spherical_steering import processes
from spherical_steering.errors import SteeringError

SUFFIX = ".safetensors"
HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)(/(?P<file>.+))?")


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise SteeringError(f"Expected a path, got {path!r:.80}.")
    return Path(path).expanduser()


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


def check_writable(path: Path) -> None:
    """Lets a long job fail at its start and not at its end."""
    if path.is_dir():
        raise SteeringError(f"{path} is a folder. Name a file to write.")
    if not os.access(path.resolve().parent, os.W_OK | os.X_OK):
        raise SteeringError(
            f"Cannot write {path}: its folder is missing or read-only. Create it, or use another."
        )


def write_atomically(path: Path, content: bytes) -> None:
    """The path holds the old content or the new, whatever happens in between."""
    if not processes.is_first():
        return
    check_writable(path)
    path = path.resolve()
    draft = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    except OSError as error:
        raise SteeringError(f"Cannot write {path}: {error.strerror}. Use another place.") from error
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def hub_errors(failure: str) -> Iterator[None]:
    try:
        yield
    except SteeringError:
        raise
    except Exception as error:  # The Hub client raises its HTTP library's errors as well.
        reason = str(error).strip().partition("\n")[0]
        raise SteeringError(f"{failure} ({reason}). Check the name and your access.") from error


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
