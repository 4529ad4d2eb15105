"""fit with the paper's settings, where nothing is searched."""

from dataclasses import replace

import pytest
import torch

import spherical_steering as ss
from tests import reference
from tests.tiny import EXAMPLES, FAMILIES, TOKENIZER, fit_paper, make_model, make_tokenizer


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("reading", ["last", "mean"])
def test_the_prototype_is_the_mean_difference_at_the_first_and_last_block(
    family, reading, small_batches
):
    model = make_model(family)
    steering = fit_paper(model, layers=[0, 3], reading=reading)
    for layer in (0, 3):
        wanted = reference.prototype(model, TOKENIZER, EXAMPLES, layer, reading)
        torch.testing.assert_close(
            steering.operators[ss.Site(layer)].target, wanted, atol=1e-4, rtol=0
        )


def test_given_settings_are_kept_and_nothing_is_judged():
    steering = ss.fit(make_model(), TOKENIZER, EXAMPLES, layers=2, alpha=0.7, beta=-0.15, kappa=20)
    rotation = steering.operators[ss.Site(2)]
    assert (steering.method, steering.layers, steering.report) == ("spherical", [2], None)
    assert (rotation.alpha, rotation.gate.beta, rotation.gate.kappa) == (0.7, -0.15, 20)
    assert rotation.gate.centre == 0


def test_the_ungated_variant_takes_a_constant_step():
    model = make_model()
    steering = ss.fit(model, TOKENIZER, EXAMPLES, layers=[1], alpha=0.25, gate=False)
    with ss.steer(model, steering, positions="all", trace=True) as trace:
        model(torch.tensor([[1, 9, 40]]))
    assert trace.step[1].tolist() == [[0.25] * 3]


def test_no_block_above_the_last_one_read_runs_and_no_logits_are_made():
    model, ran = make_model(), set()
    for name, module in [*enumerate(model.model.layers), ("head", model.lm_head)]:
        module.register_forward_pre_hook(lambda *_, name=name: ran.add(name))
    fit_paper(model, layers=[1])
    assert ran == {0, 1}


def test_swapped_sides_negate_the_prototype():
    model = make_model()
    swapped = [replace(e, positives=e.negatives, negatives=e.positives) for e in EXAMPLES]
    target = fit_paper(model).operators[ss.Site(1)].target
    torch.testing.assert_close(
        fit_paper(model, examples=swapped).operators[ss.Site(1)].target, -target
    )


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_the_padding_token_and_side_do_not_matter(family):
    model, tokenizer = make_model(family), make_tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    assert fit_paper(model, tokenizer).digest == fit_paper(model).digest


def test_unpaired_and_unbalanced_text_is_pooled_by_class():
    model = make_model()
    texts = [ss.Example(positives=["Lovely"]), *(ss.Example(negatives=[t]) for t in ("Bad", "Ugh"))]
    wanted = reference.prototype(model, TOKENIZER, texts, 1)
    torch.testing.assert_close(
        fit_paper(model, examples=texts).operators[ss.Site(1)].target, wanted
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers": [4]}, "Layer 4 is out of range. Give a layer from 0 to 3"),
        ({"layers": [-1]}, "Layer -1 is out of range"),
        ({"layers": [1.5]}, "Layer 1.5"),
        ({"layers": []}, "at least one"),
        ({"layers": [1, 1]}, "only once"),
        ({"beta": 1}, "beta is 1. Give a finite number below 1"),
        ({"alpha": 0}, "alpha is 0. Give a finite number above 0"),
        ({"alpha": float("nan")}, "alpha is nan"),
        ({"kappa": -2}, "kappa is -2"),
        ({"gate": False}, "beta sets the gate"),
        ({"method": "cone"}, "refined, spherical"),
        ({"method": "refined"}, "learns its own alpha"),
        ({"reading": "first"}, "'last', 'mean'"),
        ({"positions": "some"}, "response, all, newest"),
        ({"examples": [ss.Example("Q", ["a"])]}, "no negatives"),
        ({"examples": [ss.Example("Q", [], ["a"])]}, "no positives"),
        ({"examples": [ss.Example("Q", ["a", "b"], ["b", "a"])]}, "identical"),
        ({"tokenizer": "gpt2"}, "Expected a transformers tokenizer"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ss.SteeringError, match=message):
        fit_paper(make_model(), **changes)


def test_a_tokenizer_of_another_model_is_refused():
    with pytest.raises(ss.SteeringError, match="knows only 100 tokens"):
        fit_paper(make_model(vocab_size=100))


def test_a_model_that_overflows_is_named():
    model = make_model()
    model.model.layers[0].mlp.down_proj.weight.data.fill_(float("inf"))
    with pytest.raises(ss.SteeringError, match="not finite"):
        fit_paper(model)
    with pytest.raises(ss.SteeringError, match="not finite"):
        ss.score(model, TOKENIZER, EXAMPLES)


def test_an_empty_answer_is_refused():
    with pytest.raises(ss.SteeringError, match="empty answer in its negatives"):
        ss.Example("Q", ["a"], [" "])
