import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from spherical_steering.geometry.operator import Gate
from spherical_steering.geometry.rotation import Rotation
from spherical_steering.geometry.sphere import length, travel, unit
from tests import reference

ONE = torch.tensor(1.0)
PAPER_GATE = Gate(kappa=20.0, beta=-0.15)


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


TARGET = unit(random(48, seed=1))


def test_the_papers_llama_setting_steps_0_0913_at_a_right_angle():
    rotation = Rotation(torch.tensor([1.0, 0.0]), alpha=0.7, gate=PAPER_GATE)
    hidden = torch.tensor([0.0, 3.0])
    assert rotation.turn(hidden, ONE).step.item() == pytest.approx(0.0913, abs=5e-5)
    turned = 0.0913 * math.pi / 2
    expected = [3 * math.sin(turned), 3 * math.cos(turned)]
    assert rotation(hidden, ONE).tolist() == pytest.approx(expected, abs=1e-4)


@given(
    seed=st.integers(0, 1000),
    alpha=st.floats(0.01, 2),
    beta=st.floats(-1, 0.9),
    kappa=st.floats(0.5, 50),
    centre=st.floats(-0.2, 0.2),
    strength=st.floats(-3, 3),
    kind=st.sampled_from(["ungated", "gated", "own direction"]),
)
def test_equals_the_slerp_formula_and_keeps_the_norm(
    seed, alpha, beta, kappa, centre, strength, kind
):
    hidden = random(5, 48, seed=seed + 2) * 10 ** (seed % 7 - 3)
    probe = unit(random(48)) if kind == "own direction" else None
    gate = None if kind == "ungated" else Gate(kappa, beta, centre, probe)
    turned = Rotation(TARGET, alpha=alpha, gate=gate)(hidden, torch.tensor(strength))
    settings = (alpha, beta, gate and kappa, strength, centre, probe)
    expected = torch.stack([reference.rotate(row, TARGET, *settings) for row in hidden])
    torch.testing.assert_close(
        turned / length(hidden), expected / length(hidden), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(length(turned), length(hidden))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_zero_strength_and_a_shut_gate_return_the_input_exactly(dtype):
    hidden = (random(200, 48) * 100).to(dtype)
    rotation = Rotation(TARGET, alpha=0.7, gate=PAPER_GATE)
    assert torch.equal(rotation(hidden, torch.tensor(0.0)), hidden)
    unchanged = (rotation(hidden, ONE) == hidden).all(-1)
    cosine = unit(hidden.float()) @ TARGET
    assert unchanged[cosine > 0.0076].all()
    assert not unchanged[cosine < 0].any()


def test_zero_parallel_and_opposite_vectors_have_defined_results_and_gradients():
    target = TARGET.clone().requires_grad_()
    hidden = torch.stack([0 * TARGET, 5 * TARGET, -5 * TARGET]).requires_grad_()
    turned = Rotation(target, alpha=0.5)(hidden, ONE)
    assert torch.equal(turned[0], torch.zeros(48))
    torch.testing.assert_close(turned[1], 5 * TARGET)
    assert turned[2].norm().item() == pytest.approx(5)
    assert (turned[2] @ TARGET).item() == pytest.approx(0, abs=1e-5)
    turned.sum().backward()
    assert hidden.grad.isfinite().all()
    assert target.grad.isfinite().all()


@pytest.mark.parametrize("offset", [0, 1e-7, 1e-5, 2e-4, 4e-4, 1e-2])
def test_a_full_step_from_near_the_antipode_reaches_the_target(offset):
    hidden = unit(offset * unit(random(48)) - TARGET)
    assert (Rotation(TARGET, alpha=1.0)(hidden, ONE) - TARGET).norm() < 1e-3


def test_float16_values_near_ten_thousand_keep_their_norm():
    hidden = (random(4, 48).sign() * 1e4).half()
    turned = Rotation(TARGET, alpha=0.3)(hidden, ONE)
    assert turned.dtype == torch.float16
    torch.testing.assert_close(length(turned.float()), length(hidden.float()), rtol=1e-3, atol=0)


def test_autocast_does_not_blur_the_angles():
    hidden, rotation = random(8, 48), Rotation(TARGET, alpha=0.7, gate=PAPER_GATE)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = rotation(hidden, ONE)
    assert torch.equal(under_autocast, rotation(hidden, ONE))


def test_the_tangent_step_describes_the_whole_move():
    hidden, rotation = random(8, 48), Rotation(TARGET, alpha=0.7, gate=Gate(3.0, -1.0))
    tangent = rotation.turn(hidden, ONE).tangent
    assert (tangent * hidden).sum(-1).abs().max() < 1e-5
    moved = travel(hidden, length(hidden), unit(tangent), length(tangent))
    torch.testing.assert_close(moved, rotation(hidden, ONE))


def test_compiles_to_one_graph_and_never_reads_a_value_on_the_host():
    hidden, rotation = random(2, 3, 48), Rotation(TARGET, alpha=0.7, gate=PAPER_GATE)
    compiled = torch.compile(rotation.__call__, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(hidden, ONE), rotation(hidden, ONE))
    # Meta tensors hold no values, so any synchronisation raises.
    on_meta = rotation.to(torch.device("meta"))(hidden.to("meta"), ONE.to("meta"))
    assert on_meta.shape == hidden.shape
