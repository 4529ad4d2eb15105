import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import spherical_steering as ss
from spherical_steering.geometry.operator import Gate
from spherical_steering.geometry.sphere import unit
from tests.hub import hub_with
from tests.tiny import EXAMPLES, TOKENIZER, fitted


@pytest.fixture
def saved(tmp_path):
    fitted()[1].save(tmp_path / "good.safetensors")
    return tmp_path / "good.safetensors"


@pytest.mark.parametrize("settings", [{"beta": -0.6, "kappa": 3.0, "centre": 0.1}, {"gate": False}])
def test_a_reloaded_steering_scores_the_same(settings, tmp_path):
    model = fitted()[0]
    steering = ss.fit(
        model, TOKENIZER, EXAMPLES, layers=[0, 2], alpha=0.3, positions="all", **settings
    )
    steering.save(str(tmp_path / "s.safetensors"))
    for source in (tmp_path / "s.safetensors", str(tmp_path)):
        loaded = ss.load(source)
        assert loaded.header() == steering.header()
        assert ss.score(model, TOKENIZER, EXAMPLES, loaded) == ss.score(
            model, TOKENIZER, EXAMPLES, steering
        )


def test_every_truncation_is_refused(saved):
    content = saved.read_bytes()
    for length in [0, 4, *range(8, len(content), 97), len(content) - 1]:
        saved.write_bytes(content[:length])
        with pytest.raises(
            ss.SteeringError, match=r"good\.safetensors is damaged: it is truncated"
        ):
            ss.load(saved)


def test_a_pickle_is_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(Payload(), tmp_path / "s.safetensors")
    with pytest.raises(ss.SteeringError, match="not a safetensors file"):
        ss.load(tmp_path / "s.safetensors")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda header, tensors: tensors["0.target"].fill_(float("nan")), "0.target.*not finite"),
        (lambda header, tensors: tensors["1.target"].mul_(2), "1.target is not a unit vector"),
        (lambda header, tensors: tensors.pop("1.target"), "should hold the tensors"),
        (lambda header, tensors: tensors.update({"0.target": torch.ones(1)}), "32 float32"),
        (lambda header, tensors: header.update(format_version=2), "format version 2.*Upgrade"),
        (lambda header, tensors: header["edits"][0].update(twist=1), "edits.0.twist.*Upgrade"),
        (lambda header, tensors: header["edits"][0].update(operator="shear"), "Upgrade"),
        (lambda header, tensors: header["edits"][0].update(alpha=float("inf")), "alpha.*finite"),
        (lambda header, tensors: header["edits"][0]["gate"].update(beta=1), "beta.*less than 1"),
        (lambda header, tensors: header["edits"][0]["site"].update(layer=9), "outside its model"),
        (lambda header, tensors: header.pop("origin"), "origin"),
    ],
)
def test_a_spoilt_file_is_named(saved, spoil, message):
    with safe_open(saved, "pt") as file:
        header = json.loads(file.metadata()["spherical_steering"])
    tensors = {name: tensor.clone() for name, tensor in load_file(saved).items()}
    spoil(header, tensors)
    save_file(
        tensors, saved.with_name("bad.safetensors"), {"spherical_steering": json.dumps(header)}
    )
    with pytest.raises(ss.SteeringError, match=f"bad.safetensors.*{message}"):
        ss.load(saved.with_name("bad.safetensors"))


def test_model_weights_are_not_a_steering(tmp_path):
    save_file({"weight": torch.ones(2)}, tmp_path / "model.safetensors")
    with pytest.raises(ss.SteeringError, match="not a steering file"):
        ss.load(tmp_path / "model.safetensors")


@pytest.mark.parametrize("name", ["gone.safetensors", "runs/gone.safetensors", "/no/such", "gone"])
def test_a_mistyped_path_is_not_sent_to_the_hub(name):
    with pytest.raises(ss.SteeringError, match=f"No such file: {name}"):
        ss.load(name)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(saved, monkeypatch):
    def full(_descriptor):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ss.SteeringError, match="No space left"):
        fitted(layers=(1,))[1].save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_a_kill_or_a_size_limit_in_the_middle_of_a_write_leaves_the_old_file(saved):
    script = """
import resource, signal, sys
from pathlib import Path
from spherical_steering.files import write_atomically
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
write_atomically(Path(sys.argv[1]), bytes(5000))
"""
    before = saved.read_bytes()
    refused, killed = (
        subprocess.run([sys.executable, "-B", "-c", script, saved, way], capture_output=True)
        for way in ("SIG_IGN", "SIG_DFL")
    )
    assert b"SteeringError: Cannot write" in refused.stderr
    assert killed.returncode == -signal.SIGXFSZ
    assert saved.read_bytes() == before
    assert ss.load(saved.parent).digest == ss.load(saved).digest


@given(st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.integers(0, 255)), max_size=3))
def test_a_file_with_any_bytes_changed_is_refused_or_differs_only_there(tmp_path_factory, changes):
    steering, path = fitted()[1], tmp_path_factory.getbasetemp() / "changed.safetensors"
    content = bytearray(steering.to_bytes())
    for share, value in changes:
        content[int(share * len(content))] = value
    path.write_bytes(content)
    try:
        loaded = ss.load(path)
    except ss.SteeringError:
        assert changes
        return
    assert len(loaded.operators) == len(steering.operators)
    assert loaded.digest == steering.digest or changes
    weights = [
        torch.cat([each.target for each in own.operators.values()]).view(torch.uint8)
        for own in (loaded, steering)
    ]
    assert (weights[0] != weights[1]).sum() <= len(changes)


@given(
    st.dictionaries(st.integers(0, 3), st.floats(1e-6, 1), min_size=1),
    st.none() | st.tuples(st.floats(1e-3, 1e3), st.floats(-5, 0.999), st.floats(-1, 1)),
    st.booleans(),
)
def test_any_rotations_come_back_from_a_file_exactly(tmp_path_factory, alphas, numbers, directed):
    draw = torch.Generator().manual_seed(len(alphas))
    *targets, direction, hidden = unit(torch.randn(len(alphas) + 2, 32, generator=draw))
    gate = numbers and Gate(*numbers, direction if directed else None)
    operators = {
        ss.Site(layer): ss.Rotation(target, alpha=alpha, gate=gate)
        for (layer, alpha), target in zip(alphas.items(), targets, strict=True)
    }
    path, one = tmp_path_factory.getbasetemp() / "any.safetensors", torch.ones(1)
    ss.Steering(operators, fitted()[1].origin).save(path)
    for site, operator in ss.load(path).operators.items():
        assert torch.equal(operator(hidden, one), operators.pop(site)(hidden, one))
    assert not operators


def test_saving_into_a_missing_folder_is_named(tmp_path):
    with pytest.raises(ss.SteeringError, match="folder is missing"):
        fitted()[1].save(tmp_path / "gone" / "s.safetensors")


def test_loading_from_a_hub_repository(saved, tmp_path):
    files = {"calm.safetensors": saved.read_bytes(), "model.safetensors": b"?", "README.md": b"?"}
    with hub_with("team/calm", files) as (endpoint, _):
        hub = {"HF_ENDPOINT": endpoint, "HF_HUB_OFFLINE": "0"}
        environment = os.environ | hub | {"HF_HOME": str(tmp_path / "hub")}
        results = [
            subprocess.run(
                [sys.executable, "-m", "spherical_steering", "inspect", name, "--json"],
                env=environment,
                capture_output=True,
                text=True,
            )
            for name in ("team/calm", "hf://team/calm/calm.safetensors", "team/gone")
        ]
    for result in results[:2]:
        assert result.returncode == 0, result.stderr
        assert json.loads(result.stdout) == fitted()[1].header().model_dump(mode="json")
    assert results[2].returncode == 2
    assert "team/gone is not a file here and cannot be fetched" in results[2].stderr


def holds(whole, part):
    """Later releases may add fields, and must keep every one that was stored."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_a_released_format_1_file_opens_whole_and_does_the_same():
    path = Path(__file__).parents[1] / "fixtures" / "format1-refined.safetensors"
    with safe_open(path, "pt") as file:
        stored = json.loads(file.metadata()["spherical_steering"])
    steering, hidden = ss.load(path), torch.linspace(-1, 1, 32)
    assert holds(steering.header().model_dump(mode="json") | {"library_version": "0.1.0"}, stored)
    for layer in steering.layers:
        hidden = steering.operators[ss.Site(layer)](hidden, torch.tensor(1.0))
    assert hidden[:3].tolist() == pytest.approx([-0.76895, -1.24402, -1.01807], abs=2e-5)


FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"
OUTPUTS = json.loads((FIXTURES / "outputs.json").read_text())


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_released_file_of_each_method_opens_whole_and_does_the_same(name):
    with safe_open(FIXTURES / f"{name}.safetensors", "pt") as file:
        stored = json.loads(file.metadata()["spherical_steering"])
    steering = ss.load(FIXTURES / f"{name}.safetensors")
    assert holds(steering.header().model_dump(mode="json") | {"library_version": "0.1.0"}, stored)
    assert moves(steering) == pytest.approx(OUTPUTS[name], rel=1e-3, abs=1e-4)


def moves(steering):
    """For each site, one number that sums up how it moves some fixed states."""
    result = []
    for _, operator in sorted(steering.operators.items()):
        hidden = torch.arange(8.0 * operator.width).view(8, -1).square().remainder(17) - 8
        moved = operator(hidden, torch.ones(1)) - hidden
        result.append((moved * torch.linspace(1, 2, operator.width)).abs().sum().item())
    return result
