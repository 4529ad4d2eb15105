"""The model is left as found, and steering holds under threads, compilation and offloading."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    CompileConfig,
    T5Config,
    T5ForConditionalGeneration,
    TextIteratorStreamer,
)

import spherical_steering as ss
from tests import reference
from tests.steering.test_steer import PROMPTS, assert_close, expected, generated
from tests.tiny import EXAMPLES, TOKENIZER, fit_paper, fitted, make_model, padded


def snapshot(model):
    return [
        (name, {key: dict(v) if isinstance(v, dict) else v for key, v in vars(module).items()})
        for name, module in model.named_modules()
    ]


def test_the_model_is_left_as_found_after_every_call_and_after_an_exception():
    model, inputs = make_model(), padded(PROMPTS)
    plain, before = generated(model, inputs), snapshot(model)
    steering = fit_paper(model, layers=[1, 2])
    ss.score(model, TOKENIZER, EXAMPLES, steering)
    ss.generate(model, TOKENIZER, PROMPTS, steering, max_new_tokens=2)

    def interrupt(ids, scores):
        if ids.shape[1] > inputs.input_ids.shape[1] + 1:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt), ss.steer(model, steering):
        generated(model, inputs, logits_processor=[interrupt])
    assert snapshot(model) == before
    assert torch.equal(generated(model, inputs), plain)


def test_a_failure_at_the_second_layer_undoes_the_first(monkeypatch):
    model, steering = fitted()
    before = snapshot(model)

    def refuse(module, name, value):
        if module is model.model.layers[2]:
            raise RuntimeError("read-only")
        nn.Module.__setattr__(module, name, value)

    monkeypatch.setattr(type(model.model.layers[2]), "__setattr__", refuse)
    with pytest.raises(RuntimeError, match="read-only"), ss.steer(model, steering):
        pass
    assert snapshot(model) == before


def test_concurrent_strengths_equal_serial_runs():
    model, steering = fitted()

    def run(strength):
        with ss.steer(model, steering, strength):
            return generated(model, padded(PROMPTS))

    strengths = [0.0, 0.5, 2.0, -1.0] * 2
    with ThreadPoolExecutor(4) as pool:
        for result, strength in zip(list(pool.map(run, strengths)), strengths, strict=True):
            assert torch.equal(result, run(strength))


def test_library_calls_on_another_thread_are_not_steered_by_an_open_block():
    model, steering = fitted()

    def plain():
        return ss.score(model, TOKENIZER, EXAMPLES), ss.generate(
            model, TOKENIZER, PROMPTS, max_new_tokens=4
        )

    with ss.steer(model, steering, positions="all"), ThreadPoolExecutor(1) as pool:
        during = pool.submit(plain).result()
    assert during == plain()


def test_a_streaming_thread_is_steered_to_its_end():
    model, steering = fitted()
    streamer, results = TextIteratorStreamer(TOKENIZER), []
    thread = threading.Thread(
        target=lambda: results.append(generated(model, padded(["Hi"]), streamer=streamer))
    )
    with ss.steer(model, steering):
        thread.start()
        next(streamer)
    thread.join()
    assert_close(results[0], expected(model, steering, ["Hi"], [1]))


@pytest.fixture
def graphs():
    """A compiler backend that counts what it is given."""
    torch.compiler.reset()

    def backend(graph, _inputs):
        backend.count += 1
        return graph.forward

    backend.count = 0
    return backend


@pytest.mark.parametrize("how", ["wrapper", "forward", "in place"])
def test_a_model_compiled_beforehand_goes_plain_steered_plain(how, graphs):
    model, steering = make_model(), fitted()[1]
    ids = TOKENIZER("Question? Answer.").input_ids
    wanted = {s: reference.logits(model, ids, 10, steering, s) for s in (0.0, 1.0)}
    scores = ss.score(model, TOKENIZER, EXAMPLES, steering)
    if how == "wrapper":
        model = torch.compile(model, backend=graphs, fullgraph=True)
    elif how == "forward":
        model.forward = torch.compile(model.forward, backend=graphs, fullgraph=True)
    else:
        model.compile(backend=graphs, fullgraph=True)

    @torch.no_grad()
    def logits():
        return model(torch.tensor([ids]), use_cache=False).logits[0]

    assert_close(logits(), wanted[0.0])
    for strength in (1.0, 0.0):
        with ss.steer(model, steering, strength, prompt_lengths=10):
            assert_close(logits(), wanted[strength])
    assert_close(logits(), wanted[0.0])
    assert ss.score(model, TOKENIZER, EXAMPLES, steering) == scores
    assert graphs.count == 2


def test_compiled_decoding_follows_the_strength_without_recompiling(graphs):
    model, steering = make_model(), fitted()[1]
    config = CompileConfig(fullgraph=True, backend=graphs, mode=None)
    config._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": config}
    wanted = {s: expected(model, steering, PROMPTS, [s] * 3) for s in (0.0, 1.0, 0.5)}
    assert_close(generated(model, padded(PROMPTS), **options), wanted[0.0])
    for strength in (1.0, 0.5):
        with ss.steer(model, steering, strength):
            assert_close(generated(model, padded(PROMPTS), **options), wanted[strength])
    assert_close(generated(model, padded(PROMPTS), **options), wanted[0.0])
    assert graphs.count == 2


@pytest.mark.parametrize("offloaded", [False, True])
def test_device_maps(offloaded, tmp_path):
    original, steering = fitted()
    original.save_pretrained(tmp_path / "model")
    on_disk = {f"model.layers.{layer}": "disk" for layer in range(4)} | {"lm_head": "disk"}
    in_memory = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu")
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "model",
        device_map=on_disk | in_memory if offloaded else "auto",
        offload_folder=tmp_path / "offload",
    )
    assert model.lm_head.weight.is_meta == offloaded
    torch.testing.assert_close(
        fit_paper(model).operators[ss.Site(1)].target, steering.operators[ss.Site(1)].target
    )
    scores = reference.flat(ss.score(model, TOKENIZER, EXAMPLES, steering))
    assert scores == pytest.approx(
        reference.scores(original, TOKENIZER, EXAMPLES, steering), abs=5e-4
    )
    with ss.steer(model, steering):
        assert_close(
            generated(model, padded(PROMPTS)), expected(original, steering, PROMPTS, [1] * 3)
        )
    texts = [
        ss.generate(m, TOKENIZER, PROMPTS, steering, max_new_tokens=4) for m in (model, original)
    ]
    assert texts[0] == texts[1]
    assert model.lm_head.weight.is_meta == offloaded


def test_ambiguous_blocks_must_be_named_and_the_name_is_remembered():
    model = make_model()
    model.model.spare = nn.ModuleList(nn.Linear(2, 2) for _ in range(4))
    with pytest.raises(ss.SteeringError, match=r"model\.layers, model\.spare"):
        fit_paper(model)
    with pytest.raises(ss.SteeringError, match="did not run"):
        fit_paper(model, blocks="model.spare")
    steering = fit_paper(model, layers=[1, 2], blocks="model.layers")
    with ss.steer(model, steering):
        assert_close(generated(model, padded(["Hi"])), expected(*fitted(), ["Hi"], [1]))
    unused = ss.steer(model, steering, blocks="model.spare")
    with pytest.raises(ss.SteeringError, match="without passing through"), unused:
        generated(model, padded(["Hi"]))


@pytest.mark.parametrize(
    "make",
    [
        lambda: "gpt2",
        lambda: nn.Linear(2, 2),
        lambda: AutoModel.from_config(make_model().config),
        lambda: T5ForConditionalGeneration(
            T5Config(d_model=8, d_ff=8, num_layers=1, vocab_size=272)
        ),
    ],
)
def test_other_kinds_of_model_are_refused(make):
    with pytest.raises(ss.SteeringError, match="decoder-only"):
        fit_paper(make())


def test_blocks_with_several_residual_streams_are_refused():
    sizes = {"vocab_size_per_layer_input": 272, "hidden_size_per_layer_input": 4, "laurel_rank": 2}
    model = make_model(
        "gemma3n_text",
        head_dim=8,
        num_kv_shared_layers=0,
        activation_sparsity_pattern=[0.0] * 4,
        **sizes,
    )
    with pytest.raises(ss.SteeringError, match=r"\[batch, tokens, width\]"):
        fit_paper(model)
