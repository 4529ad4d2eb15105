"""Other projects' real programs. `make test-engines` installs them, so none of these skips."""

from pathlib import Path

import pytest

ENGINES = Path(__file__).parents[2] / ".engines"


@pytest.fixture(scope="session")
def vllm_bin():
    return ENGINES / "vllm" / "bin"


@pytest.fixture(scope="session")
def llama_bin():
    return ENGINES / "llama" / "bin"
