"""Imports the installed packages that add methods and operators."""

from functools import cache
from importlib.metadata import entry_points

from spherical_steering.errors import SteeringError

GROUP = "spherical_steering.methods"


@cache
def load_plugins() -> None:
    for entry in entry_points(group=GROUP):
        try:
            entry.load()
        except (ImportError, AttributeError) as error:
            raise SteeringError(
                f"The installed method {entry.name!r} cannot be imported ({error}). "
                "Mend or uninstall its package."
            ) from error
