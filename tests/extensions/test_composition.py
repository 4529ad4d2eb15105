"""Several steerings at once."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import spherical_steering as ss
from spherical_steering.steering.composition import composed
from tests import formulas, reference
from tests.methods.fits import steering_of
from tests.recipes import run_recipe
from tests.reference import flat
from tests.tiny import EXAMPLES, TOKENIZER, fit_paper, fitted, make_model, padded, planted

HIDDEN = torch.randn(1, 6, 32, generator=torch.Generator().manual_seed(0))


def two():
    model, first = fitted()
    return model, [first, fit_paper(model, examples=planted(8), layers=[2, 3], alpha=0.4)]


def test_rotations_at_one_site_are_summed_on_the_tangent_space_and_keep_the_norm():
    _, steerings = two()
    site, strengths = ss.Site(2), [0.8, -0.5]
    together = composed(steerings, strengths, None, None).operators[site]
    for h, result in zip(HIDDEN[0], together(HIDDEN, torch.tensor(strengths))[0], strict=True):
        tangent, point = 0, formulas.unit(h.double())
        for steering, strength in zip(steerings, strengths, strict=True):
            end = formulas.unit(formulas.edited(steering.operators[site], h, strength).double())
            across = end - (end @ point) * point
            tangent += (
                across / across.norm().clamp_min(1e-12) * torch.atan2(across.norm(), end @ point)
            )
        angle = tangent.norm().clamp_min(1e-12)
        expected = h.norm() * (angle.cos() * point + angle.sin() * tangent / angle)
        assert_close(result, expected.float(), atol=1e-4, rtol=0)
        assert_close(result.norm(), h.norm())


def test_order_changes_nothing_and_zero_leaves_the_other_or_the_plain_model():
    model, steerings = two()
    forward = ss.score(model, TOKENIZER, EXAMPLES, steerings, [1, 0.5])
    assert forward == ss.score(model, TOKENIZER, EXAMPLES, steerings[::-1], [0.5, 1])
    alone = reference.scores(model, TOKENIZER, EXAMPLES, steerings[1], 0.5)
    assert flat(ss.score(model, TOKENIZER, EXAMPLES, steerings, [0, 0.5])) == pytest.approx(
        alone, abs=1e-3
    )
    assert flat(forward) != pytest.approx(alone, abs=0.1)
    inputs = padded(["Hello"])
    with ss.steer(model, steerings, 0, positions="all"):
        logits = model(**inputs).logits
    assert torch.equal(logits, model(**inputs).logits)


@pytest.mark.parametrize("others", [("lofit", "sadi"), ("loreft", "prototypes")])
def test_each_keeps_its_positions_and_row_strengths_in_scores_and_cached_batches(others, request):
    model, steerings = steering_of("caa")[0], [steering_of(name)[1] for name in ("caa", *others)]
    request.getfixturevalue("small_batches")  # Other tests share those fits.
    prompts, strengths = ["12345678901234567:", "7:"], [[1, 0.3], 0.5, [0.2, 1]]
    with ss.steer(model, steerings, strengths):
        output = model.generate(
            **padded(prompts),
            max_new_tokens=3,
            min_new_tokens=3,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
    answers = output.sequences[:, -3:]
    logits = torch.stack(output.logits, 1).log_softmax(-1)
    examples = [ss.Example(p, [TOKENIZER.decode(a)]) for p, a in zip(prompts, answers, strict=True)]
    scores = flat(ss.score(model, TOKENIZER, examples, steerings, strengths))
    assert scores == pytest.approx(
        logits.gather(2, answers[..., None]).sum((1, 2)).tolist(), abs=2e-3
    )
    for index, steering in enumerate(steerings):
        only = [0.7 * (each is steering) for each in steerings]
        expected = formulas.scores(model, TOKENIZER, examples, steering, 0.7)
        assert flat(ss.score(model, TOKENIZER, examples, steerings, only)) == pytest.approx(
            expected, abs=5e-3
        ), index


def test_evaluate_shows_what_each_does_to_the_others_behaviour():
    model, vowels = steering_of("caa")
    against = replace(
        vowels, operators={s: replace(e, vector=-e.vector) for s, e in vowels.operators.items()}
    )
    examples = planted(24, seed=1)
    flipped = [ss.Example(each.prompt, each.negatives, each.positives) for each in examples]
    given = {"calm": vowels, "brief": against, "calm_examples": examples, "brief_examples": flipped}
    names = run_recipe(
        "extensions.md", "Several steerings at once", model=model, prompts="1:", **given
    )
    first, second = names["interplay"].behaviours
    assert first.under[0].low > 0 > first.under[1].high
    assert second.under[0].gain == pytest.approx(-first.under[0].gain)
    # They cancel exactly.
    assert (first.together.gain, first.kept, first.report.summed.pairs.gain) == (0, 0, 0)
    assert names["interplay"].verdict != "works"


def test_bad_input_is_named():
    model, steerings = two()
    for others, strength, message in [
        ([fit_paper(make_model(seed=1))], 1, "fitted on different models"),
        ([fit_paper(make_model("gpt2"))], 1, "fitted on different models"),
        ([], [1, 1, 1], "3 strengths for 2 steerings"),
        ([], [[1, 1], [1, 1, 1]], "2 strengths for 3 rows"),
        ([fit_paper(model, positions="newest")], 1, "'newest' cannot be mixed"),
        (["calm.safetensors"], 1, "Expected a Steering"),
    ]:
        with pytest.raises(ss.SteeringError, match=message):
            ss.generate(model, TOKENIZER, "a", [*steerings, *others], strength)
