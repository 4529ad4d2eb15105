"""What each method learns, against values worked out here from its source's recipe."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from torch.testing import assert_close

import spherical_steering as ss
from spherical_steering.data.rendering import Encoded
from spherical_steering.geometry.householder import predicted_angle
from spherical_steering.learning.preference import dpo_loss
from spherical_steering.learning.rehearsal import Rehearsal
from spherical_steering.methods.iti import logistic_regression
from spherical_steering.methods.loreft import Learner
from spherical_steering.methods.registry import configured
from tests import formulas
from tests.formulas import unit
from tests.methods.fits import SAES, found, steering_of, tied_sae
from tests.reference import flat
from tests.tiny import TOKENIZER, padded, planted, setting_of, taught

HEADS, SIZE, LAYERS = 4, 16, range(4)


@pytest.fixture
def model():
    return taught(head_dim=SIZE)


def last_states(model, examples, site):
    """[examples, positive and negative, width]"""
    states = formulas.states(model, examples, site)
    return torch.stack([torch.stack([answer[-1] for answer in each]) for each in states])


def head_states(model, examples):
    """[examples, 2, layers * heads, head_dim]"""
    layers = [last_states(model, examples, (layer, "heads")) for layer in LAYERS]
    return torch.cat(layers, dim=-1).unflatten(-1, (-1, SIZE))


def per_head(steering, part):
    table = torch.zeros(len(LAYERS), HEADS, SIZE, dtype=torch.float64)
    for site, operator in steering.operators.items():
        table[site.layer] = getattr(operator, part).view(HEADS, SIZE)
    return table.flatten(0, 1)


def test_caa_adds_the_mean_difference_at_the_answers_letter(model):
    examples = [ss.Example(f"Q{n}", [f"({'AB'[n % 2]})"], [f"({'BC'[n % 2]})"]) for n in range(6)]
    steering = ss.fit(model, TOKENIZER, examples, method="caa", layers=[2], scale=1.5)
    states = formulas.states(model, setting_of(model).renderer.examples(examples), (2, "block"))
    expected = torch.stack([wanted[-2] - unwanted[-2] for wanted, unwanted in states]).mean(0)
    operator = steering.operators[ss.Site(2, "block")]
    assert (operator.alpha, steering.report) == (1.5, None)
    assert_close(operator.vector, expected.float(), atol=1e-4, rtol=0)


def test_iti_shifts_the_most_accurate_heads_by_their_spread(model):
    steering, study, _ = found(model, "iti", planted(30), heads=5, direction="mean", scale=2)
    states, held = head_states(model, study.training), np.arange(30) % 5 == 4
    accuracy = [
        LogisticRegression(tol=1e-8, max_iter=1000)
        .fit(head[~held].flatten(0, 1), [1, 0] * 24)
        .score(head[held].flatten(0, 1), [1, 0] * 6)
        for head in states.unbind(2)
    ]
    longer = [
        Encoded(each.prompt, [np.append(a, other.prompt[1:]) for a in each.answers], 1)
        for each, other in zip(study.training, np.roll(study.training, -1), strict=True)
    ]
    going_on, expected = head_states(model, longer).flatten(0, 1), torch.zeros(16, SIZE).double()
    for head in np.argsort(-np.array(accuracy), kind="stable")[:5]:
        direction = unit((states[:, 0, head] - states[:, 1, head]).mean(0))
        expected[head] = direction * (going_on[:, head] @ direction).numpy().std()
    assert_close(per_head(steering, "vector"), expected, atol=1e-4, rtol=0)
    assert {operator.alpha for operator in steering.operators.values()} == {2}


@pytest.mark.parametrize("size", [0.1, 1, 30])
def test_itis_probes_are_scikit_learns(size):
    generator = torch.Generator().manual_seed(0)
    values = size * (torch.randn(3, 60, 8, generator=generator) + 1)
    labels = values[0, :, 0] + values[1, :, 1] * 3 > 4 * size
    for own, weights in zip(values, logistic_regression(values, labels), strict=True):
        probe = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(own.double(), labels)
        assert weights.tolist() == pytest.approx([*probe.coef_[0], *probe.intercept_], abs=0.01)


def test_sadi_scales_the_heads_with_the_largest_signed_gap(model):
    steering, study, _ = found(model, "sadi", planted(30), heads=3, scale=4)
    states = head_states(model, study.training).mean(-1)
    expected = torch.zeros(16, SIZE).double()
    expected[(states[:, 0] - states[:, 1]).mean(0).topk(3).indices] = 1
    assert torch.equal(per_head(steering, "gains"), expected)


def test_angulars_plane_and_its_absolute_angle(model):
    steering, study, _ = found(model, "angular", planted(30), angle=90, adaptive=False, scale=1)
    candidates = []
    for site in [(layer, kind) for layer in LAYERS for kind in ("middle", "block")]:
        states = last_states(model, study.training, site)
        wanted, unwanted = (states / states.norm(dim=-1, keepdim=True)).mean(0)
        candidates.append(unit(unwanted) - unit(wanted))
    first = unit(max(candidates, key=lambda one: sum(unit(one) @ unit(c) for c in candidates)))
    component = torch.tensor(PCA(1).fit(torch.stack(candidates)).components_[0])
    second = unit(component - (component @ first) * first)
    second *= max(second, key=abs).sign()
    operator = steering.operators[ss.Site(0, "mlp_norm")]
    assert_close(operator.basis.double(), torch.stack([first, second]), atol=1e-3, rtol=0)
    assert len(steering.operators) == 7
    assert ss.Site(0, "attention_norm") not in steering.operators
    # Ninety degrees removes the feature.
    assert operator(torch.ones(32), torch.ones(())) @ first.float() == pytest.approx(0, abs=1e-2)


def test_ablation_equals_removing_the_direction_at_every_block_input_too(model):
    steering, study, _ = found(model, "ablation", planted(30), layers=[1], reading="last", scale=1)
    states = last_states(model, study.training, (1, "block"))
    operator, ids = steering.operators[ss.Site(0, "input")], padded(["123:aeio"]).input_ids
    gap = (states[:, 0] - states[:, 1]).mean(0)
    assert_close(operator.direction.double(), unit(gap), atol=1e-4, rtol=0)
    everywhere = [
        ss.Site(layer, kind) for layer in LAYERS for kind in ("input", "attention", "mlp")
    ]
    source = replace(steering, operators=dict.fromkeys(everywhere, operator))
    with ss.steer(model, steering):
        ours = model(ids).logits[0]
    assert_close(ours, formulas.logits(model, ids[0].tolist(), 1, source), atol=1e-3, rtol=0)


def test_hprs_probe_separates_the_sides_and_its_network_predicts_their_angle(model):
    steering = steering_of("hpr")[1]
    site, operator = next(iter(steering.operators.items()))
    examples = setting_of(model).renderer.examples(planted(20, seed=1))
    wanted, unwanted = map(torch.cat, zip(*formulas.states(model, examples, site), strict=True))
    assert ((wanted @ operator.probe.double()) > 0).float().mean() > 0.8
    assert ((unwanted @ operator.probe.double()) < 0).float().mean() > 0.8
    layers = [operator.first, operator.second, operator.third, operator.fourth]
    between = torch.cosine_similarity(wanted, unwanted).acos().mean().item()
    predicted = [predicted_angle(each.float(), layers).mean().item() for each in (wanted, unwanted)]
    assert predicted == pytest.approx([0, between], abs=0.4 * between)


def test_loreft_starts_as_the_identity_and_stays_orthonormal():
    hidden = torch.linspace(-1, 1, 32)
    assert torch.equal(Learner(4, 32, torch.Generator()).operator()(hidden, torch.ones(())), hidden)
    for operator in steering_of("loreft")[1].operators.values():
        assert_close(operator.basis @ operator.basis.T, torch.eye(len(operator.basis)))
        # At full size, the subspace is overwritten by Wh + b.
        edited = replace(operator, alpha=1.0)(hidden, torch.ones(()))
        assert_close(operator.basis @ edited, operator.weight @ hidden + operator.bias)


def test_lofits_loss_is_dpo_against_the_plain_model_and_it_keeps_whole_heads(model):
    steering, examples = steering_of("lofit")[1], planted(4, seed=1)
    setting = setting_of(model, "all")
    (minibatch,) = Rehearsal(setting.bench, setting.renderer.examples(examples), [-1])
    change = np.array(formulas.scores(model, TOKENIZER, examples, steering))
    change -= flat(ss.score(model, TOKENIZER, examples))
    expected = np.log1p(np.exp(-0.5 * (change[::2] - change[1::2]))).mean()
    loss = dpo_loss(minibatch, minibatch.run(setting.bench.runner, steering.operators))
    assert loss.item() == pytest.approx(expected, abs=1e-3)
    used = (per_head(steering, "vector") != 0).sum(-1)
    assert sorted(used[used > 0].tolist()) in ([SIZE], [SIZE] * 2)


def test_the_plugged_in_gate_is_calibrated_on_the_gap_at_its_site(model):
    steering, study, _ = found(model, "iti", planted(30), gate=True, beta=0.25, heads=2)
    site, operator = next(iter(steering.operators.items()))
    states = formulas.states(model, study.training, site)
    gap = torch.stack([(wanted - unwanted).mean(0) for wanted, unwanted in states]).mean(0)
    assert_close(operator.gate.direction.double(), unit(gap), atol=1e-4, rtol=0)
    cosines = torch.cosine_similarity(torch.cat([a for each in states for a in each]), gap[None])
    assert operator.gate.beta == 0.25
    assert 1 / operator.gate.kappa == pytest.approx(cosines.std().item(), rel=0.25)


def test_a_checkpoint_knows_an_sae_by_its_weights_and_not_its_path(tmp_path):
    path = tied_sae(tmp_path)
    before = repr(configured("sae", {"sae": path}))
    assert repr(configured("sae", {"sae": path})) == before
    shutil.copy(SAES / "saelens-standard" / "sae_weights.safetensors", path)
    assert repr(configured("sae", {"sae": path})) != before
