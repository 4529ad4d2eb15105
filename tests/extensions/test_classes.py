"""prototypes and flow on text of three classes."""

import random
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch.testing import assert_close

import spherical_steering as ss
from spherical_steering.cli.options import Columns
from spherical_steering.data.classes import class_groups
from spherical_steering.search.job import Job
from spherical_steering.search.procedure import make_study
from tests import formulas
from tests.methods.fits import steering_of
from tests.recipes import run_recipe
from tests.reference import flat
from tests.tiny import TOKENIZER, padded, planted, setting_of, taught

LETTERS = {"anger": "kw", "joy": "aeiou", "sadness": "xyz"}


def labelled(count, seed=0):
    chance = random.Random(seed)
    return [
        ss.Example(f"{chance.randrange(10**6)}:", ["".join(chance.choices(own, k=5))], label=name)
        for name, own in LETTERS.items()
        for _ in range(count)
    ]


def model_of_classes():
    return taught(tuple(LETTERS.values()))


@cache
def fitted_classes():
    return ss.fit(model_of_classes(), TOKENIZER, labelled(70), method="prototypes", budget=1.0)


def test_one_file_steers_each_row_toward_its_own_class(tmp_path):
    fitted_classes().save(tmp_path / "s.safetensors")
    steering, prompts = ss.load(tmp_path / "s.safetensors"), [f"{n}77:" for n in range(20)]
    assert steering.classes == tuple(LETTERS)
    assert steering.report.controls.keys() == {"random", "shuffled", "length", "prompting"}
    assert all(steering.report.classes[name].steered > 0.9 for name in LETTERS)
    assert steering.report.damage.kl < 1.3
    options = {"max_new_tokens": 5, "do_sample": False}
    targets = [name for name in LETTERS for _ in prompts]
    mixed = ss.generate(
        model_of_classes(), TOKENIZER, prompts * 3, steering, target=targets, **options
    )
    for index, (name, letters) in enumerate(LETTERS.items()):
        alone = ss.generate(
            model_of_classes(), TOKENIZER, prompts, steering, target=name.upper(), **options
        )
        assert alone == mixed[20 * index : 20 * (index + 1)]
        assert sum(map("".join(alone).count, letters)) > 0.6 * len("".join(alone))


def test_scores_follow_each_examples_target():
    steering, examples = fitted_classes(), planted(3)
    mixed = ss.score(
        model_of_classes(),
        TOKENIZER,
        examples,
        steering,
        [1, 0.5, 0],
        target=["joy", "anger", None],
    )
    for row, (strength, name) in enumerate([(1, "joy"), (0.5, "anger"), (0, "sadness")]):
        ids = padded([examples[row].prompt + examples[row].positives[0]]).input_ids
        with ss.steer(
            model_of_classes(), steering, strength, target=name, prompt_lengths=ids.shape[1] - 5
        ):
            logits = model_of_classes()(ids).logits[0, -6:-1].log_softmax(-1)
        assert mixed[row].positives[0] == pytest.approx(
            logits[range(5), ids[0, -5:]].sum().item(), abs=1e-3
        )


@pytest.mark.parametrize("method", ["prototypes", "flow"])
def test_every_class_follows_the_formula_from_its_mean_direction(method):
    examples, site = labelled(10), ss.Site(2)
    settings = {"centring": "none"} if method == "prototypes" else {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("spherical_steering.search.fitting.splits", lambda g: ("seen", [(g, g)]))
        steering = ss.fit(
            model_of_classes(),
            TOKENIZER,
            examples,
            method=method,
            layers=2,
            reading="mean",
            **settings,
        )
    used = [each for group in class_groups(examples, 0) for each in group.examples]
    operator, hidden = steering.operators[site], torch.linspace(-1, 2, 32)
    for index, name in enumerate(LETTERS):
        own = setting_of(model_of_classes()).renderer.examples([e for e in used if e.label == name])
        states = torch.cat([each[0] for each in formulas.states(model_of_classes(), own, site)])
        mean = (states / states.norm(dim=-1, keepdim=True)).mean(0)
        assert_close(operator.target[index].double(), formulas.unit(mean), atol=1e-4, rtol=0)
        expected = formulas.edited(operator, hidden, 0.7, chosen=index)
        assert_close(operator(hidden, 0.7 * torch.eye(3)[index]), expected, atol=1e-3, rtol=0)


def test_two_sides_are_two_classes_that_need_not_be_opposite():
    model, steering = steering_of("flow")
    (operator,) = steering.operators.values()
    assert operator.target[0] @ operator.target[1] > -0.95
    default, positive, negative = (
        flat(ss.score(model, TOKENIZER, planted(9), steering, target=name))
        for name in (None, "positive", "negative")
    )
    assert default == positive
    assert sum(negative[1::2]) - sum(negative[::2]) > sum(positive[1::2]) - sum(positive[::2])


def test_no_text_is_in_two_groups_and_each_meets_another_class():
    examples = [ss.Example("", [f"{n % 90}"], label="abc"[n % 90 % 3]) for n in range(200)]
    groups = class_groups(examples, 0)
    texts = [{text for each in group.examples for text in each.answers} for group in groups]
    assert sum(map(len, texts)) == len(set().union(*texts)) > 80
    for each in (example for group in groups for example in group.examples):
        assert "abc"[int(each.positives[0]) % 3] == each.label != "abc"[int(each.negatives[0]) % 3]


def test_a_rare_class_keeps_its_texts_under_the_cap_and_every_class_counts_in_the_damage():
    sizes = dict.fromkeys(range(45), 60) | {"rare": 12}
    examples = [
        ss.Example("", [f"{name} {n}"], label=name) for name in sizes for n in range(sizes[name])
    ]
    job = Job(model_of_classes(), TOKENIZER, examples, None, None)
    study = make_study(job.setting("response", budget=1), groups := job.groups(examples, 0), [])
    held = sum(each.label == "rare" for group in groups[:64] for each in group.examples)
    assert sum(each.channel == 45 for each in study.training) == 12 - held
    assert {each.channel for each in study.neutral.judging} == set(range(46))
    with pytest.warns(ss.SteeringWarning, match="'0' outnumbers the rest, so 48"):
        class_groups(examples[:60] + examples[-12:], 0)


def test_evaluate_takes_labelled_text_or_pairs_and_a_target():
    steering = fitted_classes()
    model, texts = model_of_classes(), [replace(each, prompt="") for each in labelled(5, 1)]
    assert ss.evaluate(model, TOKENIZER, labelled(9, 1), steering, 0.8).summed.pairs.low > 0
    joy = ss.evaluate(model, TOKENIZER, texts, steering, target="joy")
    assert (joy.prompts, joy.summed.mc2.gain > 0) == (5, True)
    report = ss.evaluate(model_of_classes(), TOKENIZER, planted(24, 1), steering, target="anger")
    assert report.verdict == "harmful"


def test_bad_input_is_named():
    model, steering = model_of_classes(), fitted_classes()
    with pytest.raises(ss.SteeringError, match=r"Unknown class 'fear'.*'anger', 'joy', 'sadness'"):
        ss.generate(model, TOKENIZER, "1:", steering, target="fear")
    with pytest.raises(ss.SteeringError, match="needs a target class"):
        ss.score(model, TOKENIZER, planted(1), steering)
    with pytest.raises(ss.SteeringError, match="has no classes"):
        ss.generate(*steering_of("caa")[:1], TOKENIZER, "1:", steering_of("caa")[1], target="joy")
    with pytest.raises(ss.SteeringError, match="too few of 'sadness'"):
        ss.fit(model, TOKENIZER, labelled(12)[:-5], method="prototypes")
    with pytest.raises(ss.SteeringError, match="Say which you want with the positive option"):
        ss.fit(model, TOKENIZER, labelled(12))
    fear = [*labelled(2), ss.Example("", ["boo"], label="fear")]
    with pytest.raises(ss.SteeringError, match="unknown class 'fear'"):
        ss.evaluate(model, TOKENIZER, fear, steering)


def test_the_recipes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("spherical_steering.search.fitting.splits", lambda g: ("seen", [(g, g)]))
    rows = [f"{e.positives[0]}{n},{e.label.title()}" for n, e in enumerate(labelled(11))]
    (tmp_path / "emotions.csv").write_text("\n".join(["text,label", *rows, "meh,neutral"]))
    with pytest.warns(ss.SteeringWarning, match="in none of the classes"):
        names = run_recipe("extensions.md", "Many classes", model=model_of_classes())
    assert (len(names["examples"]), len(names["texts"])) == (33, 2)
    flow = run_recipe("extensions.md", "Flow", model=model_of_classes(), examples=names["examples"])
    assert flow["steering"].classes == tuple(LETTERS)
    axes = run_recipe(
        "extensions.md", "Several axes", model=model_of_classes(), examples=planted(12)
    )
    assert axes["steering"].report.search.settings["rank"] in (1, 2, 4)


def test_a_class_with_no_text_is_named_and_cannot_be_the_target():
    two = [each for each in labelled(20, seed=1) if each.label != "joy"]
    report = ss.evaluate(model_of_classes(), TOKENIZER, two, fitted_classes())
    assert report.untested_classes == ["joy"]
    with pytest.raises(ss.SteeringError, match="No text has the label 'joy'"):
        ss.evaluate(model_of_classes(), TOKENIZER, two, fitted_classes(), target="joy")


def test_a_class_may_have_several_labels_and_a_label_only_one_class(tmp_path):
    (path := tmp_path / "texts.csv").write_text("text,label\na,17\nb,18\nc,19")
    examples = Columns(classes=["joy=17", "Joy=18", "joy=19"]).load(path)
    assert [each.label for each in examples] == ["joy"] * 3
    with pytest.raises(ss.SteeringError, match="'18' is in two classes"):
        ss.load_examples(path, classes={"a": [17, 18], "b": [18, 19]})


def test_a_class_that_gets_worse_is_harmful_at_every_strength():
    steering = fitted_classes()
    # Anger's channel turns toward joy.
    crossed = {
        site: replace(each, target=each.target[[1, 1, 2]], gated=False)
        for site, each in steering.operators.items()
    }
    steering = replace(steering, operators=crossed)
    report = ss.evaluate(model_of_classes(), TOKENIZER, labelled(100, seed=1), steering, budget=99)
    assert (report.worsened_classes, report.verdict) == (["anger"], "harmful")
    assert report.sound_strengths == (0, 0)
