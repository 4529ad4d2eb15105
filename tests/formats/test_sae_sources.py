from pathlib import Path

import pytest
from huggingface_hub import constants

from spherical_steering.errors import SteeringError
from spherical_steering.formats.sae_files import load_sae
from spherical_steering.geometry.site import Site
from tests.hub import COMMIT, hub_with

FIXTURES = Path(__file__).parents[1] / "fixtures" / "sae"
FILES = {
    file.relative_to(FIXTURES).as_posix(): file for file in FIXTURES.rglob("*") if file.is_file()
}


@pytest.fixture
def requests(tmp_path, monkeypatch):
    """Serves the fixtures as the repository team/saes, and records what is asked for."""
    with hub_with("team/saes", {n: file.read_bytes() for n, file in FILES.items()}) as served:
        endpoint, seen = served
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.chdir(tmp_path)
        yield seen


@pytest.mark.parametrize(
    "source",
    [
        "team/saes/sparsify-topk/layers.1",
        "hf://team/saes/sparsify-topk/layers.1/sae.safetensors",
        "hf://team/saes/sparsify-topk/",
    ],
)
def test_only_the_one_sae_is_downloaded(requests, source):
    assert load_sae(source).site == Site(1)
    fetched = {path.partition(f"{COMMIT}/")[2] for path in requests if "/resolve/" in path}
    assert fetched == {f"sparsify-topk/layers.1/{name}" for name in ("cfg.json", "sae.safetensors")}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("team/saes", r"holds \d+ SAEs.*saelens-gated.*Name one, as in hf://team/saes/gemma"),
        ("team/saes/gone", "holds no SAE"),
        ("team/gone/a", "cannot be fetched from the Hub"),
    ],
)
def test_a_wrong_hub_name_downloads_nothing(requests, source, message):
    with pytest.raises(SteeringError, match=message):
        load_sae(source)
    assert not any("/resolve/" in path for path in requests)


def test_a_mistyped_path_is_not_sent_to_the_hub(requests):
    Path("runs").mkdir()
    for source in ("gone", "/no/such", "./a/b", "runs/a/b", "a/b/params.npz", Path("team/saes")):
        with pytest.raises(SteeringError, match="No such file or folder"):
            load_sae(source)
    assert not requests


def test_a_folder_must_hold_one_sae(tmp_path):
    assert load_sae(FIXTURES / "gemma-scope-2b-pt-res").site == Site(2)
    with pytest.raises(SteeringError, match=r"holds \d+ SAEs.*saelens-gated.*Name one"):
        load_sae(FIXTURES)
    with pytest.raises(SteeringError, match="holds no SAE"):
        load_sae(tmp_path)
    with pytest.raises(SteeringError, match=r"neither W_enc nor encoder\.weight"):
        load_sae(FIXTURES / "encodings.safetensors")
