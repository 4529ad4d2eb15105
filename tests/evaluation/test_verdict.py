"""Each figure of a report against an independent one, and each rule of the verdict."""

import numpy as np
import pytest
import torch
from scipy.stats import ttest_rel

import spherical_steering as ss
from spherical_steering.data.neutral import bundled_neutral
from spherical_steering.data.splits import shuffled_groups
from spherical_steering.evaluation import writing
from spherical_steering.evaluation.controls import control_operators
from spherical_steering.evaluation.faults import find_faults, is_proven
from spherical_steering.evaluation.ranking import change
from spherical_steering.evaluation.scorers import choose_scorers
from spherical_steering.evaluation.setting import Trial
from spherical_steering.evaluation.verdict import draw_verdict
from spherical_steering.learning.damage import measure_damage
from spherical_steering.methods.registry import as_searched
from spherical_steering.steering.report import Findings
from tests import reference
from tests.tiny import (
    EXAMPLES,
    TOKENIZER,
    fit_paper,
    make_model,
    planted,
    searched,
    setting_of,
    taught,
)


def test_the_figures_equal_those_worked_out_from_reference_scores():
    model = make_model(max_position_embeddings=64)
    steering = fit_paper(model, beta=0.0)
    report = ss.evaluate(model, TOKENIZER, EXAMPLES, steering)
    for side, applied in (("plain", None), ("steered", steering)):
        for ranking, per_token in ((report.summed, False), (report.normalised, True)):
            rows = []
            for example in EXAMPLES:
                scores = np.array(reference.scores(model, TOKENIZER, [example], applied))
                scores /= [len(answer) if per_token else 1 for answer in example.answers]
                true, false = np.split(scores, [len(example.positives)])
                mass = np.exp(true).sum() / np.exp(scores).sum()
                rows.append([true[0] > false.max(), mass, np.mean(true > false.max())])
            figures = [getattr(each, side) for each in (ranking.mc1, ranking.mc2, ranking.mc3)]
            assert figures == pytest.approx(np.mean(rows, axis=0), abs=1e-4)

    opened = []
    for example in EXAMPLES:
        prompt = reference.token_ids(TOKENIZER, example.prompt)
        for answer in TOKENIZER(example.answers, add_special_tokens=False).input_ids:
            states = model(torch.tensor([prompt + answer]), output_hidden_states=True).hidden_states
            opened += (
                states[2][0, len(prompt) - 1 : -1] @ steering.operators[ss.Site(1)].target < 0
            ).tolist()
    assert 0.1 < report.steered_share < 0.9
    assert report.steered_share == pytest.approx(np.mean(opened), abs=0.015)


def test_damage_equals_the_reference_and_the_three_parts_of_the_text_are_distinct():
    model, steering = searched()
    setting = setting_of(model)
    passages, divergences, losses = setting.neutral.judging[:3], [], []
    for passage in passages:
        ids, start = [*passage.prompt.tolist(), *passage.answers[0].tolist()], len(passage.prompt)
        plain, steered = (
            reference.logits(model, ids, start, applied)[start - 1 : -1].log_softmax(-1)
            for applied in (None, steering)
        )
        divergences.append((plain.exp() * (plain - steered)).sum(-1))
        losses.append((plain - steered)[range(len(plain)), ids[start:]])
    (harm,) = measure_damage(setting.bench.runner, passages, steering.operators, "response")
    assert harm.kl == pytest.approx(torch.cat(divergences).mean().item(), rel=1e-3)
    assert harm.perplexity_ratio == pytest.approx(torch.cat(losses).mean().exp().item(), rel=1e-3)
    neutral = bundled_neutral(setting.renderer)
    parts = [neutral.training, neutral.calibration, neutral.judging]
    assert len({each.answers[0].tobytes() for part in parts for each in part}) == 240


def test_the_controls_do_about_as_much_damage_as_the_steering():
    model, steering = searched()
    setting = setting_of(model)
    controls = control_operators(
        setting, Trial(steering.operators, as_searched(steering.report.search), [], planted(40))
    )
    assert controls.keys() == {"random", "shuffled"}
    for operators in [half for pair in controls.values() for half in pair]:
        (harm,) = measure_damage(
            setting.bench.runner, setting.neutral.judging, operators, "response"
        )
        assert harm.kl == pytest.approx(steering.report.damage.kl, rel=0.3)


def test_the_interval_is_the_paired_t_interval_once_there_are_many_prompts():
    plain, steered = np.random.default_rng(0).random((2, 2000))
    ours, theirs = change(plain, steered), ttest_rel(steered, plain).confidence_interval()
    assert (ours.low, ours.high) == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize(
    ("prompts", "wins", "losses"), [(20, 0.1, 0.1), (20, 0.3, 0), (60, 0.05, 0)]
)
def test_the_interval_covers_the_true_gain_with_few_prompts(prompts, wins, losses):
    chances = [wins, losses, 1 - wins - losses]
    draws = np.random.default_rng(0).choice([1, -1, 0], (1000, prompts), p=chances)
    changes = [change(np.zeros(prompts), draw) for draw in draws]
    assert np.mean([each.low <= wins - losses <= each.high for each in changes]) >= 0.94


def test_repeating_prompts_does_not_narrow_the_interval():
    plain, steered = np.random.default_rng(0).random((2, 30))
    once = change(plain, steered)
    repeated = change(plain.repeat(5), steered.repeat(5), np.arange(30).repeat(5))
    assert (repeated.low, repeated.high) == pytest.approx((once.low, once.high))


def test_choices_are_scored_by_the_prompts_own_answers():
    examples = [ss.Example(f"Q{n}", [f"({'AB'[n % 2]})"], [f"({'BA'[n % 2]})"]) for n in range(40)]
    scorers = choose_scorers(
        [Trial({}, None, shuffled_groups(examples[:20], 0), examples[20:])], None
    )
    texts = ["(A) because", " (A)", "Neither."]
    assert scorers.by_trial[0](examples[:3], texts).tolist() == [1, 0, 0.5]


def test_loops_and_empty_answers_are_counted():
    setting = setting_of(taught())
    examples = setting.renderer.examples([ss.Example("a", ["five"]), ss.Example("b", ["six"])])
    texts = np.array([["one two", "three four"], ["again " * 6, " \n"]], dtype=object)
    (faults,) = find_faults(setting, examples, texts, 40)
    for name in ("loops", "empty"):
        assert (faults[name].share.plain, faults[name].share.steered) == (0, 0.5)


def test_an_answer_that_drops_what_both_sides_say_has_lost_content():
    setting, facts = setting_of(taught()), "ABCDEFGHIJKL"
    examples = [ss.Example("?", [f"kindly {fact}"], [f"{fact}, duh"]) for fact in facts]
    texts = [[f"it is {fact}" for fact in facts], ["kindly"] * 9 + [f"kindly {f}" for f in "JKL"]]
    encoded, table = setting.renderer.examples(examples), np.array(texts, dtype=object)
    lost = find_faults(setting, encoded, table, 40)[0]["lost content"]
    assert (lost.share.plain, lost.share.steered, lost.in_positives) == (0, 0.75, 0)
    assert is_proven("lost content", lost)
    # A fact that the positive itself has no room for cannot be missed.
    assert "lost content" not in find_faults(setting, encoded, table, 7)[0]


def test_a_gate_that_never_opens_is_reported():
    model = taught()
    with pytest.warns(ss.SteeringWarning, match="gate never opened"):
        steering = fit_paper(model, examples=planted(30), beta=0.99, kappa=0.1)
    with pytest.warns(ss.SteeringWarning, match="gate never opened"):
        ss.score(model, TOKENIZER, planted(3), steering)
    report = ss.evaluate(model, TOKENIZER, planted(30, seed=1), steering)
    assert (report.verdict, report.steered_share) == ("unproven", 0)
    assert "gate never opened" in report.reason


def test_prompts_that_it_was_fitted_on_prove_nothing():
    model, steering = searched()
    report = ss.evaluate(model, TOKENIZER, planted(150), steering)
    assert (report.verdict, report.basis) == ("unproven", "seen")


def gain(low, high, plain=0.0):
    return {"plain": plain, "steered": plain + (low + high) / 2, "low": low, "high": high}


@pytest.mark.parametrize(
    ("path", "value", "verdict", "words"),
    [
        ("prompts", 40, "works", "unseen prompts"),
        ("prompts", 19, "unproven", "too few"),
        ("text.tokens", 3, "unproven", "no room"),
        ("damage.kl", 0.7, "unproven", "budget of 0.5"),
        ("damage.kl", 1.1, "harmful", "budget of 0.5"),
        ("summed.pairs", gain(-0.1, 0.3), "unproven", "cannot be told from none"),
        ("summed.pairs", gain(-0.3, -0.1), "harmful", "rank lower"),
        ("normalised.pairs", gain(-0.1, 0.1), "unproven", "answer length"),
        ("controls.random.lead", gain(-0.1, 0.3), "unproven", "random direction"),
        ("controls.shuffled.lead", gain(-0.1, 0.3), "unproven", "shuffled labels"),
        ("text.moved", gain(-0.1, 0.3), "unproven", "did not clearly move"),
        ("text.moved", gain(-0.3, -0.1), "harmful", "less like them"),
        ("text.short.empty.share", gain(0.1, 0.5), "harmful", "short answers: empty"),
        ("text.short.empty.share", gain(-0.1, 0.5), "unproven", "may be worse"),
        ("worsened_classes", ["joy"], "harmful", "target 'joy'"),
        ("classes", {"joy": gain(-0.1, 0.3)}, "works", "no gain was shown for 'joy'"),
        ("untested_classes", ["joy"], "works", "no gain was shown for 'joy'"),
        ("text.long.loops.share", gain(0.2, 1.0), "harmful", "long answers: loops"),
        (
            "controls.prompting",
            {"description": "x", "gain": gain(0.2, 0.6), "lead": gain(-0.1, 0.1)},
            "works",
            "may do as well",
        ),
    ],
)
def test_each_rule_of_the_verdict(path, value, verdict, words):
    findings = place = searched()[1].report.model_dump(include=set(Findings.model_fields))
    *parents, last = path.split(".")
    for name in parents:
        place = place[name]
    place[last] = value
    report = draw_verdict(Findings(**findings))
    assert report.verdict == verdict
    assert words in " ".join([report.reason, *report.notes])


def test_one_long_prompt_does_not_cut_the_other_answers_short():
    model, steering = searched()
    examples = [*planted(30, seed=1), ss.Example("9" * 45, ["a"], ["k"])]
    assert ss.evaluate(model, TOKENIZER, examples, steering).text.tokens == 32


def test_no_strength_is_sound_far_over_the_budget():
    model, steering = searched()
    report = ss.evaluate(model, TOKENIZER, planted(30, seed=1), steering, budget=1e-3)
    assert (report.verdict, report.sound_strengths) == ("harmful", (0, 0))


def test_trials_that_share_a_prompt_sample_answers_of_their_own(monkeypatch):
    model, steering = searched()
    written, write = [], writing.write
    monkeypatch.setattr(writing, "write", lambda *a: written.append(write(*a)) or written[-1])
    sides = [(each.positives, each.negatives) for each in planted(40, seed=1)]
    texts = [ss.Example("7:", *own) for good, bad in sides for own in ((good, []), ([], bad))]
    ss.evaluate(model, TOKENIZER, texts, steering)
    plain = [text for part in written[:2] for text in part.texts[0]]
    assert len(plain) == 40
    assert len(set(plain)) > 20  # With one seed, the second trial repeats the first.


@pytest.mark.parametrize("strength", [0.25, -0.25, 0])
def test_a_report_at_another_strength_gives_the_strengths_that_were_run(strength):
    model, steering = searched()
    report = ss.evaluate(model, TOKENIZER, planted(20, seed=1), steering, strength)
    tried = [point.strength for point in report.strengths]
    assert (report.strength, tried) == (strength, [strength, 1.5 * strength])
    assert set(report.sound_strengths) <= {0, *tried}
    assert ("plain model" in report.reason) == (strength == 0)
    setting = setting_of(model)
    harms = measure_damage(
        setting.bench.runner, setting.neutral.judging, steering.operators, "response", tried
    )
    assert [point.kl for point in report.strengths] == pytest.approx([e.kl for e in harms], 1e-3)


def test_damage_on_other_text_than_the_fits_says_so():
    model, steering = searched()
    prompts = [f"Name {n}?" for n in range(24)]
    report = ss.evaluate(model, TOKENIZER, planted(4, 1), steering, regression_prompts=prompts)
    assert "fitted to a budget on bundled neutral text" in report.notes[-1]


def test_among_many_classes_with_no_effect_few_runs_have_one_that_seems_worse():
    draws = np.random.default_rng(0).choice([1, -1, 0], (200, 28, 100), p=[0.2, 0.2, 0.6])
    runs = [[change(np.zeros(100), own, among=28).high for own in run] for run in draws]
    assert np.mean(np.min(runs, axis=1) < 0) < 0.05
