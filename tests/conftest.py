import os

import pytest
import torch
from hypothesis import settings

from spherical_steering.cli import main
from tests.tiny import TOKENIZER, planted, taught, write_pairs

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Tiny models spend longer waking threads than multiplying.
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def small_batches(monkeypatch):
    """Cuts trees every few tokens, so that small inputs cross many batch boundaries."""
    monkeypatch.setattr("spherical_steering.models.runner.CPU_BATCH_TOKENS", 7)


@pytest.fixture
def steer(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that has a model and examples: its exit code and two outputs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    for part in (taught(), TOKENIZER):
        part.save_pretrained("model")
    write_pairs(tmp_path / "pairs.csv", planted(150))
    write_pairs(tmp_path / "new.csv", planted(40, seed=1))

    def run(line, *more):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), *more])
        return stop.value.code, *capsys.readouterr()

    return run
