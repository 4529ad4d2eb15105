"""ss.steer around the user's own generate and forward calls."""

import copy

import pytest
import torch
from transformers import DynamicCache

import spherical_steering as ss
from spherical_steering.models.structure import cache_in, find_structure
from tests import reference
from tests.tiny import FAMILIES, TOKENIZER, fitted, make_model, padded

PROMPTS = ["A prompt that is longer than the window", "Hi", ""]
POSITIONS = ["response", "all", "newest"]
NEW = 5


def generated(model, inputs, **options):
    """[rows, steps, vocabulary] logits of greedy decoding that never stops early."""
    options = {"max_new_tokens": NEW, "eos_token_id": 272, "do_sample": False} | options
    output = model.generate(**inputs, output_logits=True, return_dict_in_generate=True, **options)
    return torch.stack(output.logits, dim=1)


def expected(model, steering, prompts, strengths, positions="response"):
    return torch.stack(
        [
            reference.greedy(
                model, TOKENIZER(prompt).input_ids, NEW, steering, strength, positions
            )[1]
            for prompt, strength in zip(prompts, strengths, strict=True)
        ]
    )


def assert_close(actual, wanted):
    torch.testing.assert_close(actual, wanted, atol=3e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("positions", POSITIONS)
def test_cached_batched_generation_equals_the_reference(family, positions):
    model, steering = fitted(family, positions)
    strengths = [1.0, -0.5, 2.0]
    with ss.steer(model, steering, strengths):
        steered = generated(model, padded(PROMPTS))
    assert_close(steered, expected(model, steering, PROMPTS, strengths, positions))
    assert (steered - generated(model, padded(PROMPTS)))[:, 0].abs().max() > 0.01


@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize(
    "options",
    [
        {"use_cache": False},
        {"prefill_chunk_size": 1},
        {"prefill_chunk_size": 3},
        {"cache_implementation": "static"},
    ],
    ids=str,
)
def test_every_way_of_caching_gives_the_same_logits(positions, options):
    model, steering = fitted("llama", positions)
    with ss.steer(model, steering):
        steered = generated(model, padded(PROMPTS), **options)
    assert_close(steered, expected(model, steering, PROMPTS, [1] * 3, positions))


@pytest.mark.parametrize("prompt", PROMPTS)
def test_a_prompt_without_a_mask_or_as_embeddings(prompt):
    model, steering = fitted()
    ids = padded([prompt]).input_ids
    wanted = expected(model, steering, [prompt], [1])
    with ss.steer(model, steering):
        assert_close(generated(model, {"inputs": ids}), wanted)
        assert_close(generated(model, {"inputs_embeds": model.model.embed_tokens(ids)}), wanted)


@pytest.mark.parametrize(
    "draft", [{"prompt_lookup_num_tokens": 3}, {"assistant_model": make_model(seed=1)}]
)
def test_assisted_decoding(draft):
    model, steering = fitted()
    with ss.steer(model, steering):
        steered = generated(model, padded(["abababab"]), **draft)
    assert_close(steered, expected(model, steering, ["abababab"], [1]))


@pytest.mark.parametrize("positions", POSITIONS)
def test_beams_keep_their_rows_strength(positions):
    model, steering = fitted("llama", positions)
    options = {
        "num_beams": 3,
        "num_return_sequences": 2,
        "max_new_tokens": NEW,
        "min_new_tokens": NEW,
    }

    def beams(prompts, strength, **more):
        with ss.steer(model, steering, strength):
            return model.generate(**padded(prompts), **options, **more)[:, -NEW:]

    alone = [beams(PROMPTS[:1], 0.3, use_cache=False), beams(PROMPTS[1:2], 2.0, use_cache=False)]
    assert torch.equal(beams(PROMPTS[:2], [0.3, 2.0]), torch.cat(alone))
    assert not torch.equal(beams(PROMPTS[:2], [2.0, 0.3]), torch.cat(alone))


@pytest.mark.parametrize("family", ["gpt2", "llama", "bloom"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("positions", POSITIONS)
def test_a_forward_pass_padded_on_either_side(family, side, positions):
    model, steering = fitted(family, positions)
    texts, lengths = ["Question? Answer.", "Q? A."], [10, 3]
    inputs = padded(texts, side)
    if family != "bloom":
        inputs["position_ids"] = (inputs.attention_mask.cumsum(-1) - 1).clamp_min(0)
    with ss.steer(
        model, steering, torch.tensor([1.0, 0.5]), prompt_lengths=lengths, trace=True
    ) as trace:
        logits = model(**inputs).logits.detach()
    real = inputs.attention_mask.bool()
    for row, strength in enumerate([1.0, 0.5]):
        ids = TOKENIZER(texts[row]).input_ids
        wanted = reference.logits(model, ids, lengths[row], steering, strength, positions)
        assert_close(logits[row, real[row]], wanted)
    assert not trace.step[1][~real].any()


@pytest.mark.parametrize("family", ["llama", "mamba"])
@pytest.mark.parametrize("positions", POSITIONS)
def test_a_hand_written_decoding_loop(family, positions):
    model, steering = fitted(family, positions)
    ids, cache, rows = padded(["Hello"]).input_ids, {}, []
    with torch.no_grad(), ss.steer(model, steering, prompt_lengths=6):
        for _ in range(NEW):
            output = model(ids, use_cache=True, **cache)
            rows.append(output.logits[:, -1])
            ids = rows[-1].argmax(-1, keepdim=True)
            cache = {key: value for key, value in output.items() if value is cache_in(output)}
    assert_close(torch.stack(rows, 1), expected(model, steering, ["Hello"], [1], positions))


def test_strength_zero_is_exactly_the_plain_model():
    model, steering = fitted()
    with ss.steer(model, steering, [0.0, 1.0, 0.0]):
        steered = generated(model, padded(PROMPTS))
    assert torch.equal(steered[::2], generated(model, padded(PROMPTS))[::2])


def test_hidden_states_show_the_steering_even_if_they_were_asked_for_before():
    model, steering = fitted()
    inputs = padded(["Hello"])
    plain = model(**inputs, output_hidden_states=True).hidden_states
    with ss.steer(model, steering, positions="all"):
        steered = model(**inputs, output_hidden_states=True).hidden_states
    assert torch.equal(steered[1], plain[1])
    assert_close(steered[2], steering.operators[ss.Site(1)](plain[2], torch.tensor(1.0)))
    assert not torch.allclose(steered[2], plain[2])


@pytest.mark.parametrize("positions", ["response", "all"])
@pytest.mark.parametrize("earlier", [0.0, 2.0, 1.0])
def test_a_reused_cache_gives_what_a_fresh_one_would(positions, earlier):
    model, steering = fitted("llama", positions)
    keyword, cache = find_structure(model).cache_keyword, DynamicCache()
    with ss.steer(model, steering, earlier):
        turn = model.generate(**padded(["Hello"]), max_new_tokens=4, **{keyword: cache})
    ids = torch.cat([turn, torch.tensor([[50, 60]])], dim=1)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    with ss.steer(model, steering):
        assert_close(
            generated(model, inputs, **{keyword: copy.deepcopy(cache)}), generated(model, inputs)
        )


def test_a_forward_pass_refuses_a_cache_from_another_strength():
    model, steering = fitted("llama", "all")
    with ss.steer(model, steering):
        cache = cache_in(model(**padded(["Hello"]), use_cache=True))
    with ss.steer(model, steering, 0.5), pytest.raises(ss.SteeringError, match="empty cache"):
        model(torch.tensor([[7]]), **{find_structure(model).cache_keyword: cache})


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"prefill_chunk_size": 2}], ids=str)
def test_the_trace_describes_the_returned_tokens(options):
    model, steering = fitted(layers=(1,))
    inputs = padded(["Hello", "Howdy"])
    with ss.steer(model, steering):
        end = int(model.generate(**inputs, max_new_tokens=3)[0, -1])
    with ss.steer(model, steering, trace=True) as trace:
        sequences = model.generate(**inputs, max_new_tokens=8, eos_token_id=end, **options)
    assert trace.step[1].shape == (2, sequences.shape[1] - 1)
    hidden = model(sequences[1:, :-1], output_hidden_states=True).hidden_states[2][0].detach()
    cosine = torch.cosine_similarity(hidden, steering.operators[ss.Site(1)].target[None])
    step = (0.7 * (-torch.tanh(3 * cosine) + 0.6) / 1.6).clamp(0, 1) * (torch.arange(13) >= 5)
    assert_close(trace.cosine[1][1], cosine)
    assert_close(trace.step[1][1], step)
    assert_close(trace.angle[1][1], step * cosine.acos())
    # The first row ended with its third new token, in column 8.
    assert trace.step[1][0, 5:8].any()
    assert not trace.step[1][0, 8:].any()


@pytest.mark.parametrize(
    ("settings", "call", "message"),
    [
        ({}, lambda model: model(**padded(["Hi"])), "prompt_lengths"),
        ({"positions": "newest"}, lambda model: model(**padded(["Hi"])), "prompt_lengths"),
        (
            {"strength": [1, 2]},
            lambda model: generated(model, padded(PROMPTS)),
            "2 strengths for 3",
        ),
        ({"strength": float("inf")}, None, "inf"),
        ({"strength": "high"}, None, "high"),
        ({"prompt_lengths": 0}, None, "prompt length is 0"),
        ({"prompt_lengths": 9}, lambda model: generated(model, padded(["Hi"])), "exceed"),
        ({"positions": "last"}, None, "response, all, newest"),
        ({"blocks": "model.norm"}, None, "model.layers"),
        ({"trace": True}, lambda model: generated(model, padded(["Hi"]), num_beams=2), "Beams"),
        ({}, lambda model: generated(model, padded(["Hi"]), guidance_scale=2.0), "guidance"),
        ({}, lambda model: model.generate_batch([[1, 9]]), "Continuous batching"),
        ({}, lambda model: ss.generate(model, TOKENIZER, ["Hi"]), "already inside"),
        ({}, lambda model: ss.steer(model, fitted()[1]).__enter__(), "already inside"),
        (
            {"positions": "newest"},
            lambda model: generated(model, padded(["Hi"]), prompt_lookup_num_tokens=2),
            "Assisted",
        ),
    ],
)
def test_what_cannot_be_steered_rightly_is_refused(settings, call, message):
    model, steering = fitted()
    with pytest.raises(ss.SteeringError, match=message), ss.steer(model, steering, **settings):
        call(model)
