"""`steer export`. tests/engines runs the results in llama.cpp."""

import json
from dataclasses import replace

import gguf
import pytest
import torch

import spherical_steering as ss
from spherical_steering.geometry.operator import Gate
from spherical_steering.integrations.llama_cpp import is_exact
from tests.reference import flat
from tests.tiny import TOKENIZER, fit_paper, planted, searched, taught

VECTOR = torch.linspace(-1, 1, 32)


def label_of(path):
    return gguf.GGUFReader(path).fields["spherical_steering.label"].contents()


def test_only_a_constant_addition_at_every_position_above_block_zero_is_exact(steer):
    model = taught()
    exact = ss.from_vector(model, VECTOR, layer=2, scale=0.5)
    gate = fit_paper(model, examples=planted(4)).operators[ss.Site(1)].gate
    others = [
        ss.from_vector(model, VECTOR, layer=0),
        ss.from_vector(model, VECTOR, layer=2, positions="response"),
        ss.from_vector(model, VECTOR, layer=2, alpha=0.5),
        replace(exact, operators={ss.Site(2): ss.Addition(VECTOR, gate=gate)}),
        replace(exact, operators={ss.Site(2, "mlp"): ss.Addition(VECTOR)}),
    ]
    assert not any(map(is_exact, others))
    exact.save("s.safetensors")
    code, out, _ = steer("export s.safetensors -o v.gguf")
    assert (code, out.strip()) == (0, label_of("v.gguf"))
    assert out.startswith("Exact")
    scores = [
        flat(ss.score(model, TOKENIZER, planted(3), s))
        for s in (exact, ss.from_vector(model, "v.gguf"))
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)
    assert steer("export s.safetensors -o s.safetensors")[0] == 2


def test_anything_else_is_fitted_labelled_and_judged_on_other_prompts(steer):
    model, steering = searched()
    steering.save("s.safetensors")
    _, out, _ = steer("export s.safetensors -o v.gguf --model model --data new.csv --json")
    result = json.loads(out)
    assert (result["exact"], result["report"]["prompts"]) == (False, 20)
    assert result["report"]["basis"] == "held-out"
    figures = result["approximation"]
    assert figures["distance"] < 0.5 * figures["plain_distance"]
    assert label_of("v.gguf").startswith("Approximate")
    again = ss.evaluate(model, TOKENIZER, planted(4, seed=5), ss.from_vector(model, "v.gguf"))
    assert again.damage.kl == pytest.approx(figures["kl"], rel=0.02)
    assert result["report"]["damage"]["kl"] == pytest.approx(figures["kl"], rel=0.02)


@pytest.mark.parametrize("site", [ss.Site(2, "mlp"), ss.Site(0)])
def test_without_examples_it_is_fitted_on_neutral_text_and_has_no_verdict(tmp_path, site):
    model = taught()
    steering = ss.from_vector(model, VECTOR, layer=2)
    steering = replace(steering, operators={site: ss.Addition(VECTOR)})
    with pytest.raises(ss.SteeringError, match="Give the model"):
        ss.export_gguf(steering, tmp_path / "v.gguf")
    result = ss.export_gguf(steering, tmp_path / "v.gguf", model, TOKENIZER)
    assert (result.layers, result.report) == ([max(site.layer, 1)], None)
    assert result.approximation.kept > (0.95 if site.layer else 0.3)
    assert "no verdict" in label_of(tmp_path / "v.gguf")


def test_a_steering_with_no_effect_to_copy_and_a_list_of_them_are_refused(tmp_path):
    model, path = taught(), tmp_path / "v.gguf"
    shut = {ss.Site(1): ss.Addition(VECTOR, gate=Gate(50.0, 0.5, -2.0, VECTOR / VECTOR.norm()))}
    steering = replace(ss.from_vector(model, VECTOR, layer=1), operators=shut)
    with pytest.raises(ss.SteeringError, match="almost nothing on bundled neutral text"):
        ss.export_gguf(steering, path, model, TOKENIZER)
    with pytest.raises(ss.SteeringError, match="one Steering, got list"):
        ss.export_gguf([steering], path)
    assert not path.exists()


def test_it_is_judged_under_the_given_budget_and_regression_prompts(steer, tmp_path):
    ss.from_vector(taught(), VECTOR, layer=2).save("s.safetensors")
    (tmp_path / "own.csv").write_text("\n".join(["prompt", *(f"Name {n}?" for n in range(24))]))
    line = "export s.safetensors -o v.gguf --model model --data new.csv --json --budget 2"
    damage = json.loads(steer(line, "--regression-prompts", "own.csv")[1])["report"]["damage"]
    assert (damage["budget"], damage["source"]) == (2, "answers to your regression prompts")
