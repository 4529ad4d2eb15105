"""compare, the settings that methods take, and methods from outside the package."""

from collections import Counter
from dataclasses import replace
from functools import cache

import pytest

import spherical_steering as ss
from spherical_steering import plugins
from spherical_steering.learning import study
from spherical_steering.methods import registry
from spherical_steering.search import comparing
from tests.methods.fits import steering_of
from tests.recipes import run_recipe
from tests.tiny import TOKENIZER, make_model, planted, taught, untrained

QUICK = ["caa", "iti", "sadi"]


@cache
def compared():
    return ss.compare(untrained(), TOKENIZER, planted(100), QUICK, budget=0.3)


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_methods", dict(registry._methods))
    yield
    plugins.load_plugins.cache_clear()


@pytest.mark.parametrize("name", QUICK)
def test_a_row_is_what_fit_gives(name):
    steering = ss.fit(untrained(), TOKENIZER, planted(100), method=name, budget=0.3)
    report, (row,) = steering.report, [r for r in compared().table.rows if r.method == name]
    assert compared().steerings[name].digest == steering.digest
    assert row.gain.summed.pairs == report.summed.pairs
    assert row.cost.kl == pytest.approx(report.damage.kl)
    assert row.cost.file_bytes == len(replace(steering, report=None).to_bytes())
    assert report.controls.keys() == {"random", "shuffled", "length", "prompting"}
    assert compared().steerings[name].report == (
        report if name == compared().table.winner else None
    )


def test_the_winner_is_chosen_without_the_test_prompts():
    flipped = [ss.Example(e.prompt, e.negatives, e.positives) for e in planted(30, seed=1)]
    straight, backwards = (
        ss.compare(untrained(), TOKENIZER, planted(50), QUICK[:2], test=test, budget=0.3)
        for test in (planted(30, seed=1), flipped)
    )
    assert straight.winner.digest == backwards.winner.digest
    assert straight.table.rows[0].method == backwards.table.rows[1].method
    assert backwards.winner.report.verdict == "harmful"
    with pytest.raises(ss.SteeringError, match="30 of the test prompts are among the examples"):
        ss.compare(untrained(), TOKENIZER, planted(50), test=planted(30))


def test_a_cross_fitted_winner_is_judged_only_by_prompts_that_did_not_choose_it():
    comparison = ss.compare(untrained(), TOKENIZER, planted(12), {"caa": {"layers": 1}})
    assert (comparison.table.basis, comparison.table.prompts) == ("cross-fitted", 12)
    assert (comparison.winner.report.basis, comparison.winner.report.prompts) == ("held-out", 3)


def test_activations_are_read_once_and_finished_methods_outlast_an_interruption(
    tmp_path, monkeypatch
):
    expected, calls = compared(), Counter()
    read, search = study.read_activations, comparing.search

    def counted(runner, examples, *arguments):
        calls["reads"] += len(examples) == 52
        return read(runner, examples, *arguments)

    def interrupted(*arguments):
        search(*arguments)
        if arguments[2].name == "sadi":
            raise KeyboardInterrupt
        return search(*arguments)

    monkeypatch.setattr(study, "read_activations", counted)
    monkeypatch.setattr(comparing, "search", interrupted)
    options = {"budget": 0.3, "checkpoint": tmp_path / "work"}
    with pytest.raises(KeyboardInterrupt):
        ss.compare(untrained(), TOKENIZER, planted(100), QUICK, **options)
    assert calls["reads"] == 1
    monkeypatch.setattr(comparing, "search", search)
    resumed = ss.compare(untrained(), TOKENIZER, planted(100), QUICK, **options)
    assert calls["reads"] == 1
    assert [row.gain for row in resumed.table.rows] == [row.gain for row in expected.table.rows]
    assert not (tmp_path / "work").exists()


def test_a_method_that_the_model_cannot_take_has_a_row_that_says_why():
    model = make_model("phi", max_position_embeddings=32)
    rows = ss.compare(model, TOKENIZER, planted(4), ["angular", "caa"]).table.rows
    assert [(row.method, row.gain is None) for row in rows] == [("caa", False), ("angular", True)]
    assert "phi architecture does not have" in rows[1].error
    with pytest.raises(ss.SteeringError, match="No method could be fitted"):
        ss.compare(model, TOKENIZER, planted(4), ["angular"])


@pytest.mark.parametrize("name", ["angular plain", "ablation gated", "hpr", "loreft", "lofit"])
def test_the_other_methods_get_the_whole_verdict(name):
    model, steering = steering_of(name)
    report = ss.evaluate(model, TOKENIZER, planted(24, seed=1), steering, budget=0.5)
    assert report.controls.keys() == {"random", "shuffled", "length", "prompting"}
    assert report.steered_share > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "cone"}, "Choose from: refined, spherical, caa, iti, sadi, angular, ablation"),
        ({"method": "caa", "alpha": 1}, "no setting alpha. Its settings are: layers, scale, gate"),
        ({"method": "iti", "rank": 2}, "no setting rank.*heads, direction"),
        ({"layer": 1}, "'refined' has no setting layer. Its settings are: layers, gate, reading"),
        ({"method": "caa", "kappa": 2}, "kappa sets the gate, which is off"),
        ({"method": "iti", "heads": 0}, "heads is 0.*greater than 0"),
        ({"method": "iti", "heads": 17}, "heads is 17, but these layers have 16"),
        ({"method": "iti", "direction": "up"}, "'mean' or 'probe'"),
        ({"method": "angular", "angle": float("nan")}, "angle is nan"),
        ({"method": "loreft", "rank": 33}, "rank is 33"),
        ({"method": "sadi", "positions": "all"}, "positions of its own"),
    ],
)
def test_a_bad_setting_is_named_with_the_good_ones(settings, message):
    with pytest.raises(ss.SteeringError, match=message):
        ss.fit(untrained(), TOKENIZER, planted(3), **settings)


def test_a_method_keeps_its_own_positions():
    model, steering = untrained(), compared().steerings["sadi"]
    with pytest.warns(ss.SteeringWarning, match="keeps its own positions"):
        overridden = ss.score(model, TOKENIZER, planted(2), steering, positions="all")
    assert overridden == ss.score(model, TOKENIZER, planted(2), steering)


def test_the_method_in_the_docs_fits_saves_loads_and_compares(own_registry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {"model": taught(), "tokenizer": TOKENIZER, "examples": planted(100)}
    steering = run_recipe("methods.md", "Adding a method", **given)["steering"]
    assert steering.report.summed.pairs.low > 0
    assert "shuffled" in steering.report.controls
    steering.save("s.safetensors")
    assert ss.load("s.safetensors").digest == steering.digest
    assert "floor" in [method.name for method in registry.compared_methods(None, True)]
    with pytest.raises(ss.SteeringError, match="already a method 'caa'"):
        ss.register_method(type("Other", (ss.Method,), {"name": "caa", "__module__": __name__}))


def test_an_installed_package_adds_its_method(own_registry, tmp_path, monkeypatch):
    (tmp_path / "extra_method.py").write_text(
        "import spherical_steering as ss\n"
        "@ss.register_method\n"
        "class Extra(ss.Method):\n"
        "    name = 'extra'\n"
        "    count: int = 1\n"
    )
    (info := tmp_path / "extra-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: extra\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[spherical_steering.methods]\nextra = extra_method\n")
    monkeypatch.syspath_prepend(tmp_path)
    plugins.load_plugins.cache_clear()
    assert registry.configured("extra", {"count": "3"}).count == 3
