"""fit with settings left open, on a signal planted in a tiny model's examples."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch

import spherical_steering as ss
from spherical_steering.data.classes import class_groups
from spherical_steering.data.content import with_content
from spherical_steering.data.splits import shuffled_groups
from spherical_steering.learning import course, training
from spherical_steering.learning.objective import training_loss
from spherical_steering.learning.rehearsal import Rehearsal
from spherical_steering.search import job
from tests import reference
from tests.tiny import (
    TOKENIZER,
    make_model,
    make_tokenizer,
    planted,
    searched,
    setting_of,
    taught,
    untrained,
)


def pairs_won(model, examples, steering):
    scores = ss.score(model, TOKENIZER, examples, steering)
    return sum(each.positives[0] > each.negatives[0] for each in scores) / len(scores)


def test_the_default_recovers_the_signal_and_says_that_it_works():
    model, steering = searched()
    report, fresh = steering.report, planted(50, seed=1)
    assert (report.verdict, report.basis, report.search.kept) == ("works", "held-out", "refined")
    assert report.controls.keys() == {"random", "shuffled", "length", "prompting"}
    assert pairs_won(model, fresh, None) < 0.7 < 0.95 < pairs_won(model, fresh, steering)
    assert ss.evaluate(model, TOKENIZER, fresh, steering).verdict == "works"


def test_refined_is_a_gated_rotation_that_keeps_the_norm():
    model, steering = searched()
    expected = reference.scores(model, TOKENIZER, planted(3), steering)
    scores = reference.flat(ss.score(model, TOKENIZER, planted(3), steering))
    assert scores == pytest.approx(expected, abs=5e-4)


def test_the_file_holds_the_report_and_the_operators_that_it_judged(tmp_path):
    model, steering = searched()
    steering.save(tmp_path / "s.safetensors")
    loaded = ss.load(tmp_path / "s.safetensors")
    assert (loaded.report, loaded.digest) == (steering.report, steering.digest)
    held_out = [group.examples[0] for group in shuffled_groups(planted(150), 0)[:40]]
    again = ss.evaluate(model, TOKENIZER, held_out, loaded)
    assert again.basis == "held-out"
    assert again.summed.mc2.steered == pytest.approx(steering.report.summed.mc2.steered, abs=1e-5)
    assert again.damage == steering.report.damage
    assert steering.transfer(model).report is None


def test_held_out_prompts_choose_nothing():
    model, steering = searched()
    held_out = {group.examples[0].prompt for group in shuffled_groups(planted(150), 0)[:40]}
    flipped = [
        replace(e, positives=e.negatives, negatives=e.positives) if e.prompt in held_out else e
        for e in planted(150)
    ]
    other = ss.fit(model, TOKENIZER, flipped, budget=0.5)
    assert other.digest == steering.digest
    assert other.report.verdict == "harmful"


def test_the_seed_alone_decides_the_result_whatever_the_memory_or_the_order(monkeypatch):
    model, steering = searched()
    kept = []
    monkeypatch.setattr(Rehearsal, "__del__", lambda rehearsal: kept.append(rehearsal._bytes))
    torch.manual_seed(1)
    state = torch.get_rng_state()
    with torch.inference_mode():
        again = ss.fit(model, TOKENIZER, planted(150)[::-1], budget=0.5, cache_gb=1e-4)
    assert (again.digest, again.report) == (steering.digest, steering.report)
    assert 0 < sum(kept) <= 1e5
    assert torch.equal(torch.get_rng_state(), state)
    assert all(weight.grad is None for weight in model.parameters())
    assert ss.fit(model, TOKENIZER, planted(150), budget=0.5, seed=1).digest != steering.digest


def test_an_interrupted_fit_goes_on_from_its_checkpoint(tmp_path, monkeypatch):
    model, steering = searched()
    learn, steps = course.ThroughModel.learn, Counter()

    def counted(lesson, *arguments):
        steps["main"] += lesson.course.selection is not None
        if steps["main"] == 30:
            raise KeyboardInterrupt
        learn(lesson, *arguments)

    monkeypatch.setattr(course.ThroughModel, "learn", counted)
    options = {"budget": 0.5, "checkpoint": tmp_path / "work"}
    with pytest.raises(KeyboardInterrupt):
        ss.fit(model, TOKENIZER, planted(150), **options)
    (tmp_path / "stale").write_bytes((tmp_path / "work").read_bytes())
    resumed = ss.fit(model, TOKENIZER, planted(150), **options)
    assert (resumed.digest, resumed.report) == (steering.digest, steering.report)
    # The checkpoint was at step 24 of 48, and training may stop early at step 36.
    assert steps["main"] - 30 in (12, 24)
    assert not (tmp_path / "work").exists()
    with pytest.warns(ss.SteeringWarning, match="starts afresh"):
        other = ss.fit(model, TOKENIZER, planted(150), budget=0.1, checkpoint=tmp_path / "stale")
    assert other.digest == ss.fit(model, TOKENIZER, planted(150), budget=0.1).digest


def test_another_file_is_not_overwritten_as_a_checkpoint(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(ss.SteeringError, match="not a checkpoint"):
        ss.fit(taught(), TOKENIZER, planted(10), checkpoint=tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"


@pytest.mark.parametrize("method", ["refined", "spherical"])
def test_damage_on_unseen_text_follows_the_budget(method):
    wide, narrow = (
        ss.fit(untrained(), TOKENIZER, planted(150), method=method, budget=b) for b in (0.5, 0.01)
    )
    assert 0.005 < narrow.report.damage.kl < 0.0115
    assert 0.1 < wide.report.damage.kl < 0.575


def test_a_narrow_budget_is_named_as_what_holds_the_gain_back():
    report = ss.fit(untrained(), TOKENIZER, planted(150), budget=0.005).report
    assert any("budget holds the gain back" in note for note in report.notes)


def test_the_searched_closed_form_is_the_prototype_behind_a_calibrated_gate():
    model = untrained()
    steering = ss.fit(model, TOKENIZER, planted(150), method="spherical", budget=0.5)
    assert (steering.report.search.kept, steering.report.search.steps) == ("spherical", 0)
    examples = [group.examples[0] for group in shuffled_groups(planted(150), 0)[40 + 11 :]]
    layer, reading = steering.layers[0], steering.report.search.reading
    rotation = steering.operators[ss.Site(layer)]
    wanted = reference.prototype(model, TOKENIZER, examples, layer, reading)
    torch.testing.assert_close(rotation.target, wanted, atol=1e-4, rtol=0)
    cosines = []
    for example in planted(40, seed=1):
        for answer in example.answers:
            ids = TOKENIZER(example.prompt + answer, return_tensors="pt").input_ids
            with ss.steer(model, steering, 0, positions="all", trace=True) as trace:
                model(ids)
            cosines.append(trace.cosine[layer][0, -6:-1])
    standardised = (torch.cat(cosines) - rotation.gate.centre) * rotation.gate.kappa
    assert standardised.mean().item() == pytest.approx(0, abs=0.2)
    assert standardised.std().item() == pytest.approx(1, abs=0.2)


def test_given_settings_are_kept_and_the_rest_are_searched():
    steering = ss.fit(taught(), TOKENIZER, planted(100), layers=[0, 2], alpha=0.1, beta=0.2)
    assert (steering.method, steering.layers) == ("spherical", [0, 2])
    assert {(op.alpha, op.gate.beta) for op in steering.operators.values()} == {(0.1, 0.2)}
    assert steering.operators[ss.Site(0)].gate.kappa != steering.operators[ss.Site(2)].gate.kappa


def test_the_closed_form_is_kept_where_training_does_no_better(monkeypatch):
    backwards = searched()[1].operators

    def useless(*_):
        return {layer: op.toward(-op.target) for layer, op in backwards.items()}, 1

    monkeypatch.setattr("spherical_steering.methods.refined.refine", useless)
    assert ss.fit(taught(), TOKENIZER, planted(100)).report.search.kept == "spherical"


def test_shuffled_labels_work_at_most_once_in_twenty_seeds():
    model = make_model(num_hidden_layers=2, max_position_embeddings=24)
    verdicts = Counter(
        ss.fit(
            model, TOKENIZER, planted(100, seed, shuffled=True), seed=seed, budget=0.5
        ).report.verdict
        for seed in range(20)
    )
    assert verdicts["works"] <= 1


def test_few_examples_are_cross_fitted_and_the_report_says_so():
    report = ss.fit(taught(), TOKENIZER, planted(28), budget=0.5).report
    assert (report.basis, report.prompts) == ("cross-fitted", 28)
    assert report.summed.pairs.low > 0
    assert "judges that procedure" in report.notes[0]


@pytest.mark.parametrize("examples", [planted(1), planted(5), planted(3) * 40], ids=len)
def test_too_few_prompts_are_unproven_with_the_number_needed(examples):
    report = ss.fit(taught(), TOKENIZER, examples).report
    assert report.verdict == "unproven"
    assert "too few" in report.reason
    assert "distinct prompts are needed" in report.advice


@pytest.mark.parametrize("count", [3, 8, 99, 100, 3000])
def test_no_prompt_is_on_both_sides_of_a_split(count):
    examples = planted(count)
    retyped = [replace(each, prompt=f"  {each.prompt.upper()}\n") for each in examples]
    basis, splits = job.splits(shuffled_groups(examples + retyped, 0))
    for seen, held_out in splits:
        sides = [{e.prompt.strip() for g in side for e in g.examples} for side in (seen, held_out)]
        assert len(sides[0] | sides[1]) == count
        assert bool(sides[0] & sides[1]) == (basis == "seen") == (count == 3)


def test_labelled_text_without_prompts_is_matched_and_judged():
    pairs = planted(130)
    texts = [ss.Example(positives=each.positives) for each in pairs[:110]]
    texts += [ss.Example(negatives=each.negatives) for each in pairs]
    report = ss.fit(untrained(), TOKENIZER, texts, budget=0.5).report
    assert report.summed.pairs.low > 0
    assert report.text.moved.low > 0


@pytest.mark.parametrize(
    ("family", "positions", "dtype"),
    [
        ("bloom", "response", torch.float32),
        ("gpt2", "all", torch.float32),
        ("gemma2", "newest", torch.float32),
        ("qwen3_moe", "response", torch.float32),
        ("mistral", "response", torch.bfloat16),
    ],
)
def test_other_families_positions_and_dtypes_learn_under_a_chat_template(
    family, positions, dtype, monkeypatch
):
    monkeypatch.setattr("spherical_steering.data.neutral.PASSAGE_TOKENS", 16)
    monkeypatch.setattr("spherical_steering.evaluation.writing.LONG_TOKENS", 16)
    model, tokenizer = make_model(family).to(dtype), make_tokenizer(chat=True)
    report = ss.fit(model, tokenizer, planted(100), positions=positions, budget=0.5).report
    assert report.search.kept == "refined"
    assert report.summed.pairs.steered > max(0.9, report.summed.pairs.plain)


def test_regression_prompts_an_instruction_and_a_judge_are_used():
    asked = []

    def judge(prompt, text):
        asked.append(prompt)
        return 10 * sum(map(text.count, "aeiou"))

    prompts = [f"Other {number}?" for number in range(24)]
    options = {"regression_prompts": prompts, "instruction": "Vowels!", "judge": judge}
    report = ss.fit(taught(), TOKENIZER, planted(100), budget=0.5, **options).report
    assert report.damage.source == "answers to your regression prompts"
    assert report.controls["prompting"].description == "prompting with your instruction"
    assert report.text.scorer == "your judge"
    assert report.text.moved.low > 1
    assert set(asked) < {example.prompt for example in planted(100)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 0}, "budget is 0"),
        ({"seed": 2**64}, "seed is"),
        ({"instruction": "x" * 60}, "With the instruction"),
        ({"seed": -1}, "seed is -1"),
        ({"cache_gb": "lots"}, "cache_gb is 'lots'"),
        ({"regression_prompts": ["One"]}, "1 distinct regression prompts"),
        ({"judge": "gpt"}, "judge as a function"),
        ({"judge": lambda prompt, text: "good"}, "judge's score is 'good'"),
        ({"examples": [ss.Example("A", ["a"]), ss.Example("B", [], ["b"])]}, "nothing to rank"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ss.SteeringError, match=message):
        ss.fit(taught(), TOKENIZER, **{"examples": planted(3)} | options)


def test_many_rows_to_a_prompt_count_as_that_prompt():
    rows = [example for example in planted(150) for _ in range(12)]
    report = ss.fit(taught(), TOKENIZER, rows, method="spherical", budget=0.5).report
    assert (report.search.training_prompts, report.search.selection_prompts) == (99, 11)
    lead, gain = report.controls["length"].lead, report.summed.pairs
    assert lead.high - lead.low < 1.5 * (gain.high - gain.low)


def test_pairs_without_prompts_that_share_a_text_stay_together():
    pairs = [ss.Example("", [f"yes {n % 10}"], [f"no {n}"]) for n in range(120)]
    assert [len(group.examples) for group in shuffled_groups(pairs, 0)] == [12] * 10


def test_labelled_text_behind_one_shared_prompt_is_split_by_its_text():
    rows = [
        ss.Example("Say:", *([[f"yes {n}"]] if n % 2 else [[], [f"no {n}"]])) for n in range(60)
    ]
    assert [len(group.examples[0].answers) for group in shuffled_groups(rows, 0)] == [2] * 30


def test_unpaired_texts_are_matched_by_length():
    rows = [ss.Example("", ["y" * n], label="yes") for n in range(1, 30)]
    others = [ss.Example("", ["n" * n], label="no") for n in range(1, 30)]
    sides = [replace(each, positives=[], negatives=each.positives) for each in others]
    for groups in (shuffled_groups(rows + sides, 0), class_groups(rows + others, 0)):
        assert len(groups) == 29
        assert all(len(set(map(len, group.examples[0].answers))) == 1 for group in groups)


def test_prompts_with_one_side_are_left_out_with_a_warning():
    with pytest.warns(ss.SteeringWarning, match="1 of 4"):
        assert len(shuffled_groups([*planted(3), ss.Example("Lone", ["a"])], 0)) == 3


def test_a_model_loaded_in_inference_mode_is_named():
    with torch.inference_mode():
        model = make_model()
    with pytest.raises(ss.SteeringError, match="inference_mode"):
        ss.fit(model, TOKENIZER, planted(3))


@pytest.mark.parametrize(("later", "kept"), [((0.3, 2.5), 2), ((0.7, 1.5), 2), ((0.7, 2.5), 1)])
def test_training_passes_a_later_state_over_only_if_it_is_worse_in_both_ways(later, kept):
    state = {"best": None, "parameters": {}}
    for step, pair in enumerate([(0.5, 2.0), later], 1):
        state["step"] = step
        training._keep_if_best(state, torch.tensor([pair] * 8))
    assert state["best"]["step"] == kept


def test_training_pays_for_forgetting_what_both_sides_say():
    model, (example,) = taught(), planted(1)
    setting = setting_of(model)
    (bare,) = setting.renderer.examples([ss.Example(example.prompt, ["aeo"], ["ak"])])
    (marked,) = with_content([bare])
    assert TOKENIZER.decode(list(marked.content)) == "a"
    losses = []
    for encoded in (bare, marked):
        minibatch = Rehearsal(setting.bench, [encoded], [0])[0]
        losses.append([training_loss(minibatch, minibatch.plain + shift) for shift in (0, -1)])
    known = reference.scores(model, TOKENIZER, [ss.Example(example.prompt, ["a"])])[0]
    extra = torch.tensor(losses[1]) - torch.tensor(losses[0])
    assert extra.tolist() == pytest.approx([0, 2 * math.exp(known)], abs=1e-4)
