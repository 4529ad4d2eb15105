"""Runs the Python blocks of the docs, so that they cannot go stale."""

import re
from pathlib import Path

import spherical_steering as ss
from tests.tiny import TOKENIZER

DOCS = Path(__file__).parents[1] / "docs"


def run_recipe(page, heading, **names):
    """Runs the blocks under a heading with these names given, and returns the names after it."""
    section = re.split(r"^#{2,} ", (DOCS / page).read_text(), flags=re.MULTILINE)
    (text,) = [each for each in section if each.startswith(heading + "\n")]
    blocks = re.findall(r"```python\n(.*?)```", text, flags=re.DOTALL)
    assert blocks
    names = {"ss": ss, "tokenizer": TOKENIZER} | names
    exec("\n".join(blocks), names)
    return names
