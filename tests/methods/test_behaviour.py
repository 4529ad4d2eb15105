"""What every method has to do, whatever its edit."""

import pytest
import torch
from torch.testing import assert_close

import spherical_steering as ss
from spherical_steering.learning.damage import measure_damage
from spherical_steering.methods.registry import BUILT_IN
from tests import formulas
from tests.methods.fits import steering_of
from tests.reference import flat, token_ids
from tests.tiny import EXAMPLES, TOKENIZER, padded, planted, setting_of

VARIANTS = [method.name for method in BUILT_IN if method.name not in ("angular", "subspace", "sae")]
VARIANTS += ["subspace rank", "sae"]
VARIANTS += ["angular plain", "angular adaptive", "refined ungated", "spherical ungated"]
VARIANTS += ["caa gated", "iti gated", "ablation gated"]
KEEP_THE_NORM = (
    "refined",
    "spherical",
    "angular",
    "hpr",
    "prototypes",
    "flow",
    "subspace",
    "sae",
    "vector",
)
REVERSIBLE = ("refined", "spherical", "caa", "iti", "lofit", "subspace", "sae", "vector")
SHORT = [each for each in EXAMPLES if len(each.prompt) < 34][1:] + planted(3, seed=1)
PROMPTS = ["7:", "A longer prompt, 123:", "123456:"]
GREEDY = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}


@pytest.fixture(scope="module", params=VARIANTS)
def pair(request):
    return steering_of(request.param)


def generated(model, steering, prompts, strength, **options):
    """[rows, steps, vocabulary] logits."""
    with ss.steer(model, steering, strength):
        output = model.generate(
            **padded(prompts), **GREEDY, output_logits=True, return_dict_in_generate=True, **options
        )
    return torch.stack(output.logits, dim=1), output.sequences[:, -5:]


def test_scores_equal_the_sources_formula(pair, small_batches):
    model, steering = pair
    expected = formulas.scores(model, TOKENIZER, SHORT, steering, 0.8)
    assert flat(ss.score(model, TOKENIZER, SHORT, steering, 0.8)) == pytest.approx(
        expected, abs=0.01
    )
    assert flat(ss.score(model, TOKENIZER, SHORT)) != pytest.approx(expected, abs=0.05)


def test_strength_zero_is_exact(pair):
    model, steering = pair
    inputs = padded(PROMPTS)
    with ss.steer(model, steering, 0.0, prompt_lengths=inputs.attention_mask.sum(-1)):
        steered = model(**inputs).logits
    assert torch.equal(steered, model(**inputs).logits)


def test_a_cached_batch_equals_single_uncached_passes(pair):
    model, steering = pair
    strengths = [1.0, 0.5, 0.0]
    logits, tokens = generated(model, steering, PROMPTS, strengths)
    assert_close(
        generated(model, steering, PROMPTS, strengths, use_cache=False)[0],
        logits,
        atol=2e-3,
        rtol=0,
    )
    for row, (text, strength) in enumerate(zip(PROMPTS, strengths, strict=True)):
        prompt = token_ids(TOKENIZER, text)
        ids = prompt + tokens[row, :-1].tolist()
        expected = formulas.logits(model, ids, len(prompt), steering, strength)[-5:]
        assert_close(logits[row], expected, atol=3e-3, rtol=0)


def test_a_reloaded_steering_equals_the_fitted_one(pair, tmp_path):
    model, steering = pair
    steering.save(tmp_path / "s.safetensors")
    loaded = ss.load(tmp_path / "s.safetensors")
    assert (loaded.digest, loaded.header()) == (steering.digest, steering.header())
    assert ss.score(model, TOKENIZER, SHORT, loaded) == ss.score(model, TOKENIZER, SHORT, steering)


def test_the_planted_signal_is_recovered_within_the_budget(pair):
    model, steering = pair
    plain, steered = (
        torch.tensor(flat(ss.score(model, TOKENIZER, planted(60, seed=1), each))).view(-1, 2)
        for each in (None, steering)
    )
    gains = (steered - plain) @ torch.tensor([1.0, -1.0])
    assert gains.mean() > max(3 * gains.std() / len(gains) ** 0.5, 0.1)
    setting = setting_of(model)
    passages, runner = setting.neutral.judging[:20], setting.bench.runner
    assert measure_damage(runner, passages, steering.operators, steering.positions)[0].kl < 0.75


def test_the_norm_is_kept_where_the_method_says_so(pair):
    _, steering = pair
    operator = next(iter(steering.operators.values()))
    hidden = torch.randn(64, operator.width, generator=torch.Generator().manual_seed(0))
    ratios = operator(hidden, torch.ones(())).norm(dim=-1) / hidden.norm(dim=-1)
    assert torch.allclose(ratios, torch.ones(()), atol=1e-5) == (steering.method in KEEP_THE_NORM)
    assert operator(torch.zeros(1, operator.width).half(), torch.ones(())).isfinite().all()


def test_a_negative_strength_is_refused_where_it_means_nothing(pair):
    model, steering = pair
    if steering.method in REVERSIBLE:
        ahead, behind = (
            flat(ss.score(model, TOKENIZER, planted(20), steering, s)) for s in (1, -1)
        )
        assert sum(behind[::2]) - sum(behind[1::2]) < sum(ahead[::2]) - sum(ahead[1::2])
    else:
        with pytest.raises(ss.SteeringError, match="negative strength means nothing"):
            ss.generate(model, TOKENIZER, "7:", steering, -1)


def test_a_trace_shows_which_tokens_moved(pair):
    model, steering = pair
    inputs = padded([each.prompt.zfill(18) for each in planted(16)])
    torch.manual_seed(0)
    with ss.steer(model, steering, trace=True) as trace:
        model.generate(**inputs, **GREEDY | {"do_sample": True})
    moved = torch.stack(list(trace.angle.values())).amax((0, 1)).nonzero()[:, 0].tolist()
    length = inputs.input_ids.shape[1]
    assert moved
    assert set(moved) <= set(formulas.steered_columns(steering.positions, length, length + 4))
