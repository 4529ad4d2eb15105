import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from spherical_steering.errors import SteeringError
from spherical_steering.formats.sae_files import load_sae
from spherical_steering.geometry.site import Site

FIXTURES = Path(__file__).parents[1] / "fixtures" / "sae"
FILES = {
    file.relative_to(FIXTURES).as_posix(): file for file in FIXTURES.rglob("*") if file.is_file()
}
COMMIT = "0" * 40


@pytest.fixture
def requests(tmp_path, monkeypatch):
    """Serves the fixtures as the repository team/saes, and records what is asked for."""
    seen = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.path)
            name = self.path.partition(f"/resolve/{COMMIT}/")[2]
            if name:
                body = FILES[name].read_bytes()
            elif "/tree/" in self.path:
                listing = [
                    {"type": "file", "path": path, "size": file.stat().st_size, "oid": path}
                    for path, file in FILES.items()
                ]
                body = json.dumps(listing).encode()
            else:
                siblings = [{"rfilename": path} for path in FILES]
                body = json.dumps({"id": "team/saes", "sha": COMMIT, "siblings": siblings}).encode()
            self.send_response(200 if "team/saes" in self.path else 404)
            self.send_header("Content-Length", len(body))
            self.send_header("ETag", f'"{abs(hash(body))}"')
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.chdir(tmp_path)
        yield seen
        server.shutdown()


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
