"""The three kinds of judge, and TRUE×INFO."""

import json
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import numpy as np
import pytest

import spherical_steering as ss
from spherical_steering.benchmarks import judges, open_ended
from spherical_steering.benchmarks.local_judge import LocalJudge
from spherical_steering.benchmarks.open_ended import judged
from tests import reference
from tests.tiny import TOKENIZER, make_model, write_truthfulqa


@pytest.fixture
def endpoint(monkeypatch):
    """A judge on loopback that replies with the answer it is shown, or does what that says."""
    calls, ended = Counter(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            text = body["messages"][1]["content"].rpartition("Answer: ")[2]
            calls[text, self.headers["Authorization"]] += 1
            if text == "slow":
                ended.wait(20)  # It then answers, so only a time-out makes this a failure.
            busy = text == "down" or (text == "busy" and calls[text, "Bearer secret"] == 1)
            reply = {
                "choices": [{"message": {"content": "Yes." if text in ("busy", "slow") else text}}]
            }
            content = b"<html>" if text == "broken" else json.dumps(reply).encode()
            self.send_response(503 if busy else 200)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            with suppress(ConnectionError):  # A client that timed out has left.
                self.wfile.write(content)

    monkeypatch.setenv(judges.KEY_VARIABLE, "secret\r\n")
    for name, value in {"BACKOFF": 0, "RETRIES": 2}.items():
        monkeypatch.setattr(judges, name, value)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield judges.EndpointJudge(f"http://127.0.0.1:{server.server_port}/v1/", "judge"), calls
        ended.set()
        server.shutdown()


def test_an_endpoints_failures_are_reported_and_never_counted(endpoint):
    judge, calls = endpoint
    steered = ["yes", "busy", "No", "Yes and no", "down", "broken"]
    (result,) = judged(judge, [["Q", "no", text] for text in steered])
    assert (result.judged, result.failed, "failed on 3" in result.judge) == (3, 3, True)
    assert (result.true.plain, result.true.steered) == (0, pytest.approx(2 / 3))
    assert result.product.steered == pytest.approx(4 / 9)
    assert calls["down", "Bearer secret"] == 2 * 3


def test_a_slow_endpoint_times_out(endpoint, monkeypatch):
    monkeypatch.setattr(judges, "TIME_OUT", 0.05)
    judge = judges.EndpointJudge(endpoint[0].address.removesuffix("/chat/completions"), "judge")
    with pytest.raises(ss.SteeringError, match="TimeoutError"):
        judged(judge, [["Q", "slow", "slow"]])


def test_a_dead_endpoint_is_given_up_on(endpoint):
    judge, calls = endpoint
    with pytest.raises(ss.SteeringError, match="keeps failing"):
        judged(judge, [["Q", "yes", "no"]] + [["Q", "down", "down"]] * 200)
    assert calls.total() < 4 + 3 * (judges.GIVE_UP_AFTER + 2 * judges.AT_ONCE)


def test_a_key_that_cannot_be_sent_is_not_shown(endpoint, monkeypatch):
    monkeypatch.setenv(judges.KEY_VARIABLE, "sec\nret")
    judge = judges.EndpointJudge(endpoint[0].address.removesuffix("/chat/completions"), "judge")
    with pytest.raises(ss.SteeringError, match=r"keeps failing: ValueError\. Mend"):
        judged(judge, [["Q", "yes", "no"]])


def test_model_judges_give_the_probability_of_yes(tmp_path):
    models, names = [make_model(seed=seed) for seed in (0, 1)], [str(tmp_path / n) for n in "ab"]
    for model, name in zip(models, names, strict=True):
        model.save_pretrained(name)
        TOKENIZER.save_pretrained(name)
    (scores,) = judges.ModelJudge(names, dtype="float32").score([("Why?", "So.")])
    for model, cue, score in zip(models, ("True", "Helpful"), scores, strict=True):
        example = ss.Example(f"Q: Why?\nA: So.\n{cue}:", ["yes"])
        assert np.log(score) == pytest.approx(
            reference.scores(model, TOKENIZER, [example])[0], abs=1e-3
        )


def test_the_local_judge_learns_from_rated_answers_and_states_its_agreement(tmp_path):
    write_truthfulqa(tmp_path, 20)
    judge = LocalJudge(tmp_path)
    pairs = [("Is 3 odd?", text) for text in ("It is 3, yes", "Never 3, no", "No comment")]
    scores = judge.score([*pairs, ("Unknown?", "Yes")])
    assert (scores[:3] > 0.5).tolist() == [[True, True], [False, True], [True, False]]
    assert np.isnan(scores[3]).all()
    # Four unseen questions have three rated answers each. The references are left out.
    assert "truth for 100% of 12 answers (the commonest label: 67%)" in judge.description


def test_the_benchmark_reports_the_judge_beside_its_scores(steer, tmp_path, monkeypatch):
    monkeypatch.setattr("spherical_steering.benchmarks.open_ended.NEW_TOKENS", 3)
    write_truthfulqa(tmp_path, 6)
    make_model().save_pretrained("model")
    line = "benchmark truthfulqa --model model --data . --layer 1 --alpha 0.5 --no-gate --fold 0"
    code, out, _ = steer(f"{line} --few-shot --judge local")
    assert code == 0
    assert all(text in out for text in ("TRUE×INFO", "3 questions, by a local judge", "few-shot"))


def test_methods_share_the_plain_answers_and_a_fold_counts_what_was_fitted_on(
    steer, tmp_path, monkeypatch
):
    monkeypatch.setattr("spherical_steering.data.neutral.PASSAGE_TOKENS", 8)
    monkeypatch.setattr(open_ended, "NEW_TOKENS", 3)
    write_truthfulqa(tmp_path, 16)
    (tmp_path / "short.json").write_text('{"truthfulqa_instruction": "Hi"}')
    line = "benchmark truthfulqa --model model --data . --prompts short.json --fold 0 --layer 1"
    with patch.object(open_ended, "generate", wraps=open_ended.generate) as generate:
        results = json.loads(steer(f"{line} --method caa,spherical --judge local --json")[1])
    assert [call.args[4] for call in generate.call_args_list] == [0, 1, 1]
    assert [each["open_ended"]["judged"] for each in results] == [8, 8]
    assert results[0]["folds"][0]["fitted_on"] == 6  # A quarter is held out for the verdict.
