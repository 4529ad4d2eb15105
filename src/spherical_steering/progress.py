"""Progress bars for long work, drawn on standard error when it is a terminal."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

from spherical_steering import processes


@contextmanager
def progress(description: str, total: float) -> Iterator[Callable[[float], object]]:
    """Yields the function that advances the bar. Work of under a second shows none."""
    with tqdm(
        desc=description,
        total=total,
        delay=1,
        leave=False,
        disable=None if processes.is_first() else True,
        bar_format="{desc} {percentage:3.0f}%|{bar:30}| {elapsed}<{remaining}",
    ) as bar:
        yield bar.update


def announce(stage: str) -> None:
    """Says what a job of many minutes is doing. The commands show it on standard error."""
    logging.getLogger("spherical_steering").info(stage)
