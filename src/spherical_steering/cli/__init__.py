"""The `steer` command. Nothing here imports torch until a command needs a model."""

import io
import logging
import sys
import warnings
from contextlib import nullcontext, redirect_stdout
from typing import Any

from spherical_steering import processes
from spherical_steering.cli.commands import app
from spherical_steering.errors import SteeringError, SteeringWarning


def main(arguments: list[str] | None = None) -> None:
    """Exits 2 on bad input, and 3 where a fit or an evaluation ends in anything but "works"."""
    stages = logging.getLogger("spherical_steering")
    stages.handlers = [logging.StreamHandler()]
    arguments = sys.argv[1:] if arguments is None else arguments
    # lm-eval splits its own requests, and the other two have nothing to split.
    splits = arguments[:1] not in (["lm-eval"], ["serve"], ["push"])
    with warnings.catch_warnings(), processes.across_processes() if splits else nullcontext():
        warnings.showwarning = _show_warning
        warnings.simplefilter("default" if processes.is_first() else "ignore", SteeringWarning)
        stages.setLevel(logging.INFO if processes.is_first() else logging.ERROR)
        try:
            with nullcontext() if processes.is_first() else redirect_stdout(io.StringIO()):
                app(arguments, prog_name="steer")
        except SteeringError as error:
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(2)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Warning: {message}", file=sys.stderr)
