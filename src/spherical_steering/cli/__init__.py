"""The `steer` command. Nothing here imports torch until a command needs a model."""

import logging
import sys
import warnings
from typing import Any

from spherical_steering.cli.commands import app
from spherical_steering.errors import SteeringError, SteeringWarning


def main(arguments: list[str] | None = None) -> None:
    """Exits 2 on bad input, and 3 where a fit or an evaluation ends in anything but "works"."""
    stages = logging.getLogger("spherical_steering")
    stages.handlers = [logging.StreamHandler()]
    stages.setLevel(logging.INFO)
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        warnings.simplefilter("default", SteeringWarning)
        try:
            app(arguments, prog_name="steer")
        except SteeringError as error:
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(2)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Warning: {message}", file=sys.stderr)
