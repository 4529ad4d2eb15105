"""`push_to_hub`, through the real client, against a mock of the Hub on loopback."""

import base64
import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import ModelCard, constants
from markdown_it import MarkdownIt

import spherical_steering as ss
from spherical_steering.integrations.hub import card
from tests.tiny import fitted, searched


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] != "Bearer hf_own":
            return self.answer({"error": "Invalid token"}, 401)
        siblings = [{"rfilename": name} for name in self.server.files]
        self.answer({"id": "me/tone", "private": self.server.private, "siblings": siblings})

    def do_POST(self):
        raw, server = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if self.headers["Authorization"] != "Bearer hf_own":
            self.answer({"error": "Invalid token"}, 401)
        elif self.path.endswith("/create"):
            if server.private is None:
                body = json.loads(raw)
                server.private = body.get("private", body.get("visibility") == "private")
            self.answer({"url": f"{constants.ENDPOINT}/me/tone"})
        elif "/preupload/" in self.path:
            regular = {"uploadMode": "regular", "shouldIgnore": False}
            self.answer({"files": [each | regular for each in json.loads(raw)["files"]]})
        elif "/commit/" in self.path:
            for line in map(json.loads, raw.splitlines()[1:]):
                server.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            self.answer({"commitUrl": f"{constants.ENDPOINT}/me/tone/commit/1", "commitOid": "1"})
        else:
            self.answer({})

    def answer(self, body, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.private = {}, None
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_TOKEN", "hf_own")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_the_file_and_its_card_go_to_a_private_repository(hub, steer, tmp_path):
    steering = searched()[1]
    steering.save("s.safetensors")
    assert steer("push s.safetensors me/tone")[:2] == (0, f"{constants.ENDPOINT}/me/tone\n")
    assert (hub.private, sorted(hub.files)) == (True, ["README.md", "steering.safetensors"])
    (tmp_path / "back.safetensors").write_bytes(hub.files["steering.safetensors"])
    assert (ss.load("back.safetensors").report, ss.load("back.safetensors").digest) == (
        steering.report,
        steering.digest,
    )
    text = ModelCard(hub.files["README.md"].decode())
    assert text.data.library_name == "spherical-steering"
    assert "## Verdict: works" in text.text
    assert f"{100 * steering.report.summed.pairs.gain:+.1f}" in text.text


def test_nothing_is_lost_or_published_by_mistake(hub):
    steering = fitted()[1]
    with pytest.raises(ss.SteeringError, match="Cannot push to me/tone"):
        steering.push_to_hub("me/tone", token="hf_other")
    hub.private = False
    with pytest.raises(ss.SteeringError, match="is public"):
        steering.push_to_hub("me/tone")
    steering.push_to_hub("me/tone", private=False)
    assert b"Not judged" in hub.files["README.md"]
    hub.files = {"README.md": b"A model's", "config.json": b"{}"}
    with pytest.raises(ss.SteeringError, match="holds something else"):
        steering.push_to_hub("me/tone", private=False)
    assert hub.files["README.md"] == b"A model's"


def test_text_stays_text_in_the_card_and_a_folder_stays_private():
    steering, hostile = searched()[1], "<img src=x> | [a](b) *c*\n\n# d `e` \\"
    sample = steering.report.text.samples[0].model_copy(update={"prompt": hostile})
    text = steering.report.text.model_copy(update={"samples": [sample]})
    model = steering.origin.model.model_copy(update={"name": "/home/someone/tuned"})
    written = card(
        replace(
            steering,
            report=steering.report.model_copy(update={"text": text}),
            origin=steering.origin.model_copy(update={"model": model}),
        ),
        "me/tone",
    )
    assert "<td>&lt;img src=x&gt; | [a](b) *c* # d `e` \\</td>" in MarkdownIt().enable(
        "table"
    ).render(written)
    assert ("someone" in written, "tuned" in written) == (False, True)
