"""The embedded engine, through the official client and over a real socket."""

import copy
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import openai
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

import spherical_steering as ss
from spherical_steering.models.continuous import IS_SUPPORTED
from spherical_steering.serving.answer import Answer
from spherical_steering.serving.catalogue import Catalogue, Wish
from spherical_steering.serving.engine import Order, Sampling
from tests import tiny
from tests.serving import shop
from tests.serving.running import client_of, fetch, in_a_thread, sent, wait_for
from tests.serving.shop import LONG, TOKENIZER, ask, owed, stock
from tests.serving.soak import soak

pytestmark = pytest.mark.skipif(not IS_SUPPORTED, reason="This transformers is too old to serve")

PROMPT = "Is ice hot?"
CHAT = [{"role": "user", "content": PROMPT}]


def serving(family="llama", **options):
    model, steerings = stock(family)
    model = copy.deepcopy(model)  # An engine may change its model's kind of attention.
    model.config.name_or_path = "model"
    return in_a_thread(model, TOKENIZER, steerings, **options)


@pytest.fixture(scope="module")
def served():
    with serving() as (url, server):
        yield url, client_of(url), server.service


def post(url, body, path="completions", **headers):
    raw = body if isinstance(body, bytes) else json.dumps(body).encode()
    return fetch("POST", f"{url}/v1/{path}", body=raw, headers=headers)


def test_every_request_of_a_mixed_batch_is_what_generate_gives(served, monkeypatch):
    _, client, service = served
    prepare, kinds = service.engine.mixer.prepare, []

    def counted(doses, *rest):
        kinds.append(len({str(dose) for dose in doses}))
        prepare(doses, *rest)

    monkeypatch.setattr(service.engine.mixer, "prepare", counted)
    shop.check_mixed_batch(client)
    assert max(kinds) > 3


def test_no_steering_leaks_into_a_later_request(served):
    shop.check_nothing_leaks(served[1])


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "qwen3_moe"])
def test_other_families(family):
    with serving(family) as (url, _):
        for row in (("turn", LONG), ("heads", PROMPT), ("model", PROMPT)):
            assert ask(client_of(url), *row) == owed(*row, family=family)


def test_a_request_that_loses_its_cache_is_steered_as_before():
    rows = [(name, f"{n} {PROMPT}") for n, name in enumerate(["turn", "edges", "heads", "add"] * 2)]
    with serving(cache_gb=256 * 2048e-9) as (url, server), ThreadPoolExecutor(8) as pool:
        engine = server.service.engine
        offloading = engine.batcher.manager.batch_processor.offloading_manager
        offload, offloads = offloading.offload_requests, []
        offloading.offload_requests = lambda: offloads.append(1) or offload()
        assert engine.context <= 256
        options = {"max_tokens": 100, "extra": {"ignore_eos": True}}
        texts = list(pool.map(lambda row: ask(client_of(url), *row, **options), rows))
    assert offloads
    assert texts == [owed(*row, tokens=100, eos_token_id=-1) for row in rows]


def test_models_usage_health_and_metrics(served):
    url, client, _ = served
    listed = {each.id: each.steering for each in client.models.list()}
    assert list(listed) == ["model", *stock()[1]]
    assert (listed["model"], listed["mood"]["strengths"]) == (None, [0, 1])
    assert client.models.retrieve("turn").steering["strengths"] == [-1, 1]
    request = {"model": "talk", "messages": CHAT, "extra_body": {"ignore_eos": True}}
    whole = client.chat.completions.create(**request, max_completion_tokens=5)
    *chunks, last = client.chat.completions.create(
        **request, max_tokens=5, stream=True, stream_options={"include_usage": True}
    )
    assert whole.usage == last.usage
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(PROMPT) + 4, 5)
    assert [each.choices[0].finish_reason for each in chunks] == [None] * 4 + ["length"]
    assert (chunks[0].choices[0].delta.role, last.choices) == ("assistant", [])
    assert fetch("GET", f"{url}/health").json() == {"status": "ok"}
    wanted = b'steer_requests_total{model="talk",outcome="ok"}'
    wait_for(lambda: wanted in fetch("GET", f"{url}/metrics").data)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_cuts_the_answer(served, stream):
    whole = owed("turn", PROMPT, tokens=40)
    stop = whole[9:11]
    text = ask(served[1], "turn", PROMPT, stream=stream, max_tokens=40, stop=["never", stop])
    assert text == whole.partition(stop)[0] != whole


@given(
    st.text("abé世", max_size=12), st.lists(st.text("abé世", min_size=1, max_size=3), max_size=1)
)
def test_streamed_pieces_are_the_text_up_to_its_stop(text, stops):
    tokens = [*TOKENIZER(text, add_special_tokens=False).input_ids, 2]
    answer, pieces = Answer(TOKENIZER, Order([1], Wish(), [], Sampling(), 99, [2]), stops), []
    while not answer.finish_reason:
        pieces.append(answer.add(tokens.pop(0)))
    assert "".join(pieces) == (text.partition(stops[0])[0] if stops else text)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=10))
def test_streamed_pieces_survive_bytes_that_are_no_character(tokens):
    """As in Llama 2's tokenizer, which spells a newline and rare characters in bytes."""
    pieces = ["<unk>", "<s>", "▁", "▁is", "a", "<0x0A>", "<0x80>", "<0xC3>", "<0xA9>", "<0xF0>"]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    core.add_special_tokens(["<s>"])
    order = Order([1], Wish(), [], Sampling(), len(tokens), [])
    answer = Answer(SimpleNamespace(backend_tokenizer=core), order, [])
    assert "".join(map(answer.add, tokens)) == core.decode(tokens)


def test_sampling_settings_are_each_requests_own(served):
    client, greedy = served[1], owed("turn", PROMPT)

    def sampled(seed=1, **extra):
        return ask(client, "turn", PROMPT, temperature=1.5, seed=seed, extra=extra)

    with ThreadPoolExecutor(6) as pool:
        texts = list(pool.map(sampled, [1, 2, 3, 1, 2, 3]))
    assert texts[:3] == texts[3:] == [sampled(1), sampled(2), sampled(3)]
    assert len({greedy, *texts}) == 4
    assert sampled(top_k=1) == sampled(top_p=1e-6) == sampled(top_p=0) == sampled(min_p=1) == greedy
    penalised = ask(client, "every", PROMPT, extra={"repetition_penalty": 3})
    assert penalised == owed("every", PROMPT, repetition_penalty=3.0) != owed("every", PROMPT)
    for name in ("presence_penalty", "frequency_penalty"):
        assert ask(client, "every", PROMPT, **{name: 2}) != owed("every", PROMPT)


def test_a_trace_gives_the_librarys_angles(served):
    model, steerings = stock()
    body = {"model": "turn", "prompt": PROMPT, "temperature": 0, "max_tokens": 6, "trace": True}
    with ss.steer(model, steerings["turn"], trace=True) as trace:
        model.generate(**TOKENIZER(PROMPT, return_tensors="pt"), max_new_tokens=6, do_sample=False)
    wanted = sum(trace.angle.values())[0, -6:].rad2deg().tolist()
    assert post(served[0], body).json()["choices"][0]["angles"] == pytest.approx(wanted, abs=0.02)
    assert max(wanted) > 5


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"model": "gone"}, 404, "Unknown steering 'gone'"),
        ({"model": "turn+gone"}, 404, "Unknown steering 'gone'"),
        ({"model": "./turn.safetensors"}, 404, "The plain model is 'model'"),
        ({"model": "turn+turn"}, 400, "named twice"),
        ({"strength": 1.5}, 400, "outside what turn allows, -1 to 1"),
        ({"strength": "1"}, 400, "strength"),
        ({"strength": [1, 1]}, 400, "2 strengths for 1"),
        ({"strength": float("nan")}, 400, "finite"),
        ({"strenght": 0.5}, 400, "'strenght' is not supported"),
        ({"model": "model", "strength": 1}, 400, "plain model takes no"),
        ({"model": "mood"}, 400, "needs a target"),
        ({"model": "mood", "target": "cross"}, 400, "Unknown class"),
        ({"model": "mood", "target": "sad", "strength": -1}, 400, "negative strength"),
        ({"target": "sad"}, 400, "no classes"),
        ({"n": 2}, 400, "'n' is not supported"),
        ({"logprobs": 0}, 400, "'logprobs' is not supported"),
        ({"logit_bias": {"5": 9}}, 400, "'logit_bias' is not supported"),
        ({"prompt": ["a", "b"]}, 400, "prompt"),
        ({"prompt": [5, 999]}, 400, "no token 999"),
        ({"prompt": "\ud800"}, 400, "JSON"),
        ({"prompt": "a" * 1024}, 400, "together they can have 1024"),
        ({"prompt": "a" * 100_000}, 400, "more than 1024 tokens"),
        ({"max_tokens": 10**9}, 400, "together they can have 1024"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"stop": [""]}, 400, "stop"),
        ({"temperature": -1}, 400, "temperature"),
        ({"messages": CHAT}, 400, "fitted on raw text"),
        ({"messages": CHAT, "model": "talk", "tools": [{}]}, 400, "'tools' is not supported"),
        ({"messages": [{"role": "system", "content": "a"}], "model": "talk"}, 400, "refuses"),
        ({"messages": [{"role": "tool", "content": "a"}], "model": "talk"}, 400, "messages"),
    ],
    ids=lambda each: str(each)[:40],
)
def test_a_bad_request_is_refused_in_openais_shape(served, change, status, words):
    is_chat = "messages" in change
    body = {"model": "turn"} | ({} if is_chat else {"prompt": PROMPT}) | change
    reply = post(served[0], body, "chat/completions" if is_chat else "completions")
    assert (reply.status, reply.json()["error"]["type"]) == (status, "invalid_request_error")
    assert words in reply.json()["error"]["message"]


def test_fields_that_change_nothing_are_taken(served):
    neutral = {"n": 1, "user": "a", "logprobs": None, "echo": False, "logit_bias": {}}
    assert ask(served[1], "turn", PROMPT, extra=neutral) == owed("turn", PROMPT)


def test_bodies_that_are_no_request(served):
    url = served[0]
    assert [post(url, raw).status for raw in (b"", b"[]", b"\xff", b"[" * 10**5)] == [400] * 4
    with sent(url, "", length=10**8) as raw:
        assert raw.recv(99).startswith(b"HTTP/1.1 413")
    assert fetch("GET", f"{url}/v1/none").json()["error"]["message"] == "Not Found."


def test_without_a_key_other_sites_are_refused_and_with_one_it_is_needed(served):
    body = {"model": "turn", "prompt": PROMPT, "max_tokens": 1}
    assert post(served[0], body, Host="site.example").status == 403
    assert post(served[0], body, Origin="http://site.example").status == 403
    assert post(served[0], body, Origin=served[0]).status == 200
    with serving(key="secret") as (url, _):
        assert ask(client_of(url, "secret"), "turn", PROMPT) == owed("turn", PROMPT)
        with pytest.raises(openai.AuthenticationError):
            ask(client_of(url, "secre"), "turn", PROMPT)
        statuses = [fetch("GET", url + p).status for p in ("/metrics", "/health", "/")]
        assert statuses == [401, 200, 200]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_429_until_its_client_leaves(stream):
    with serving(max_requests=1) as (url, server):
        service, paused = server.service, threading.Semaphore(2)
        step = service.engine.batcher.step
        service.engine.batcher.step = lambda *given: paused.acquire(timeout=30) and step(*given)
        body = {"model": "turn", "prompt": "a", "max_tokens": 900, "stream": stream}
        with sent(url, json.dumps(body | {"ignore_eos": True})):
            wait_for(lambda: service.engine.running)
            with pytest.raises(openai.RateLimitError):
                ask(client_of(url), "turn", PROMPT)
        wait_for(lambda: not service.active and not service.engine.running)
        paused.release(50)
        assert ask(client_of(url), "turn", PROMPT) == owed("turn", PROMPT)
        wait_for(
            lambda: not service.engine.batcher.manager.batch_processor.has_pending_requests(), 20
        )


def test_bad_requests_and_leaving_clients_harm_no_other(served):
    outcomes = soak(served[0], 60)
    assert set(outcomes) == {"answered", "refused", "left"}
    assert not served[2].engine.running


def test_shutdown_lets_a_running_answer_finish():
    with serving() as (url, server):
        chunks = client_of(url).completions.create(
            model="turn", prompt="a", max_tokens=150, stream=True, extra_body={"ignore_eos": True}
        )
        first = next(chunks)
        server.should_exit = True
        assert len([first, *chunks]) == 150


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_an_engine_that_fails_says_so_and_stops_the_server():
    with serving() as (url, server):
        server.service.engine.mixer.edit = lambda *_: torch.empty(-1)
        with pytest.raises(openai.InternalServerError):
            ask(client_of(url), "turn", PROMPT)
        wait_for(lambda: not server.servers[0].is_serving())


def test_the_range_of_strengths_is_the_verdicts_unless_it_is_widened():
    steering = tiny.searched()[1]
    narrow = steering.report.model_copy(update={"sound_strengths": (0.0, 0.5)})
    steerings = {"narrow": replace(steering, report=narrow), "bare": replace(steering, report=None)}
    assert [Catalogue(steerings).range_of(name) for name in steerings] == [(0, 0.5), (0, 1)]
    assert Catalogue(steerings, (-2, 0.75)).range_of("narrow") == (-2, 0.75)
    with pytest.raises(ss.SteeringError, match=r"strength 1 is outside"):
        Catalogue(steerings).dose(Wish("narrow"), 4)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("a.safetensors --host 192.0.2.1", "Set STEER_API_KEY"),
        ("a.safetensors model/../a.safetensors", "which is taken"),
        ("a.safetensors other.safetensors", "different models"),
        ("newest.safetensors", "no engine runs"),
        ("model.safetensors --model model", "name of its model"),
        ("a.safetensors --strength-range 2 1", "low end first"),
        ("a.safetensors --model model --dtype float16", "rest of its batch"),
        ("a.safetensors --vllm a=1", "Add --engine vllm"),
        ("mamba.safetensors --model recurrent", "cannot batch mamba"),
    ],
)
def test_what_cannot_be_served_is_refused_at_start_up(steer, line, words):
    for name, positions in (("a", "all"), ("model", "all"), ("newest", "newest")):
        tiny.fit_paper(tiny.taught(), examples=tiny.planted(4), positions=positions).save(
            f"{name}.safetensors"
        )
    tiny.fitted()[1].save("other.safetensors")
    model, steering = tiny.fitted("mamba")
    steering.save("mamba.safetensors")
    for part in (model, tiny.TOKENIZER):
        part.save_pretrained("recurrent")
    code, _, error = steer(f"serve {line} --port 0")
    assert (code, words in error) == (2, True), error
