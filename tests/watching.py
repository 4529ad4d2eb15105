"""Shows how much work a call does."""

from contextlib import contextmanager
from unittest.mock import patch

from spherical_steering.models.runner import Runner


@contextmanager
def packed_batches():
    """Yields a list, which gets every batch that is packed inside the block."""
    pack, batches = Runner.pack, []

    def recorded(*arguments):
        for batch in pack(*arguments):
            batches.append(batch)
            yield batch

    with patch.object(Runner, "pack", recorded):
        yield batches
