"""Paths on disk and on the Hub, and writing so that a failure loses nothing."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from spherical_steering import processes
from spherical_steering.errors import SteeringError

HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)(/(?P<file>.+))?")


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise SteeringError(f"Expected a path, got {path!r:.80}.")
    return Path(path).expanduser()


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


def remove(path: Path | None) -> None:
    if path is not None and processes.is_first():
        path.expanduser().unlink(missing_ok=True)


@contextmanager
def hub_errors(failure: str) -> Iterator[None]:
    try:
        yield
    except SteeringError:
        raise
    except Exception as error:  # The Hub client raises its HTTP library's errors as well.
        reason = str(error).strip().partition("\n")[0]
        raise SteeringError(f"{failure} ({reason}). Check the name and your access.") from error
