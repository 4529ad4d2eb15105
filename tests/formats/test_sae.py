import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from spherical_steering.errors import SteeringError
from spherical_steering.formats.sae_files import load_sae
from spherical_steering.geometry.site import Site

FIXTURES = Path(__file__).parents[1] / "fixtures" / "sae"
ENCODINGS = load_file(FIXTURES / "encodings.safetensors")
STANDARD, OLD, SPARSIFY = "saelens-standard", "saelens-old-topk", "sparsify-topk/layers.1"
GROUPMAX = "sparsify-groupmax/layers.2.mlp"
GEMMA = "gemma-scope-2b-pt-res/layer_2/width_16k/average_l0_9"
SITES = {
    "saelens-gated": Site(1),
    "saelens-jumprelu-mlp": Site(1, "mlp"),
    SPARSIFY: Site(1),
    GROUPMAX: Site(2, "mlp"),
}


def assert_close(actual, expected):
    np.testing.assert_allclose(actual.numpy(), expected.numpy(), atol=1e-5, strict=True)


@pytest.fixture
def copy(tmp_path):
    def copy(name, to="sae", /, **changes):
        folder = shutil.copytree(FIXTURES / name, tmp_path / to)
        if changes:
            config = folder / "cfg.json"
            config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        return folder

    return copy


@pytest.mark.parametrize("name", sorted(set(ENCODINGS) - {"inputs"}))
def test_encodings_match_the_package_that_wrote_the_file(name):
    sae, expected = load_sae(FIXTURES / name), ENCODINGS[name]
    assert 0 < expected.count_nonzero() < expected.numel()
    assert (sae.site, sae.width, sae.features) == (SITES.get(name, Site(2)), 32, expected.shape[1])
    encoded = sae.encode(ENCODINGS["inputs"].double().view(2, 2, 32))
    assert_close(encoded, expected.view(2, 2, -1))


def test_the_wrong_width_is_named():
    with pytest.raises(SteeringError, match=r"width 32.*\[2, 31\]"):
        load_sae(FIXTURES / STANDARD).encode(torch.ones(2, 31))


def test_a_direction_weighs_unit_decoder_rows():
    sae = load_sae(FIXTURES / STANDARD)
    rows = load_file(FIXTURES / STANDARD / "sae_weights.safetensors")["W_dec"]
    a, b = rows[3] / rows[3].norm(), rows[63] / rows[63].norm()
    assert_close(sae.direction([np.int64(3), 63]), (a + b) / (a + b).norm())
    weighted = sae.direction((3, 63), torch.tensor([2e30, -1e30]))
    assert_close(weighted, (2 * a - b) / (2 * a - b).norm())


@pytest.mark.parametrize(
    ("features", "weights", "message"),
    [
        *(([bad], None, "no feature.*0 to 63") for bad in (64, -1, 1.0, "1", True)),
        ([], None, "at least one"),
        ([1, 2], [1.0], "each of the 2"),
        ([1], [torch.nan], "finite"),
        ([1, 1], [1.0, -1.0], "cancel"),
        ([1, 5], None, "Feature 5 has no direction"),
    ],
)
def test_impossible_directions(features, weights, message):
    sae = load_sae(FIXTURES / STANDARD)
    sae.decoder[5] = 0
    with pytest.raises(SteeringError, match=message):
        sae.direction(features, weights and torch.tensor(weights))


@pytest.mark.parametrize(
    ("hook", "site"),
    [
        ("blocks.0.hook_resid_pre", Site(0, "input")),
        ("blocks.11.attn.hook_z", Site(11, "heads")),
        ("blocks.3.hook_attn_out", Site(3, "attention")),
        ("model.layers.3", Site(3)),
        (None, None),
    ],
)
def test_sites_from_hooks(copy, hook, site):
    assert load_sae(copy(STANDARD, metadata={"hook_name": hook})).site == site


@pytest.mark.parametrize(
    ("name", "folder", "site"),
    [
        (SPARSIFY, "h.10.attn", Site(10, "attention")),
        (SPARSIFY, "layers.3/seed1", Site(3)),
        (SPARSIFY, "layers.3/renamed", None),
        (GEMMA, "gemma-scope-9b-it-att/layer_20/a", Site(20, "heads")),
        (GEMMA, "layer_1/x--gemma-scope-2b-pt-mlp/snapshots/0/layer_3/a", Site(3, "mlp")),
        (GEMMA, "results/layer_3/a", None),
    ],
)
def test_sites_from_folders(copy, monkeypatch, name, folder, site):
    monkeypatch.chdir(copy(name, folder))
    assert {load_sae(source).site for source in (".", *os.listdir())} == {site}


@pytest.mark.parametrize(
    ("name", "folder", "message"),
    [
        (SPARSIFY, "embed_tokens", "embed_tokens, which cannot be steered"),
        (SPARSIFY, "layers.1.mlp.act_fn", "act_fn, which cannot be steered"),
        (GEMMA, "gemma-scope-2b-pt-res/embedding/a", "embeddings, which cannot be steered"),
        (GEMMA, "gemma-scope-2b-pt-transcoders/layer_1/a", "is a transcoder"),
        ("saelens-transcoder", "a", "is a transcoder"),
        ("sparsify-transcoder/layers.1.mlp", "a", "is a transcoder"),
    ],
)
def test_what_cannot_steer_is_refused(copy, name, folder, message):
    with pytest.raises(SteeringError, match=message):
        load_sae(copy(name, folder))


@pytest.mark.parametrize(
    ("name", "changes", "centred"),
    [
        (STANDARD, {}, False),
        (STANDARD, {"metadata": {}}, False),
        (
            STANDARD,
            {"metadata": {"model_from_pretrained_kwargs": {"center_writing_weights": True}}},
            True,
        ),
        (OLD, {}, True),
        (OLD, {"sae_lens_training_version": "3.9.0", "model_from_pretrained_kwargs": {}}, True),
        (OLD, {"sae_lens_training_version": "3.20.0"}, False),
        (OLD, {"model_from_pretrained_kwargs": {}}, False),
        (OLD, {"model_from_pretrained_kwargs": {"center_writing_weights": False}}, False),
        (OLD, {"model_class_name": "HookedMamba"}, False),
        (OLD, {"hook_point": "blocks.1.attn.hook_z"}, False),
        (SPARSIFY, {}, False),
    ],
)
def test_centring(copy, name, changes, centred):
    assert load_sae(copy(name, **changes)).centred is centred


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (STANDARD, {"architecture": "temporal"}, "architecture 'temporal'"),
        (STANDARD, {"architecture": "jumprelu"}, "lacks the tensor threshold"),
        (STANDARD, {"architecture": "topk"}, "k is None"),
        (STANDARD, {"normalize_activations": "covariance_whitening"}, "covariance_whitening"),
        (STANDARD, {"d_sae": 63}, r"W_enc has the shape \[32, 64\]"),
        (STANDARD, {"apply_b_dec_to_input": "false"}, "bad apply_b_dec_to_input"),
        (STANDARD, {"metadata": {"hook_name": "blocks.1.mlp.hook_post"}}, "cannot be steered"),
        (OLD, {"hook_point_head_index": 0}, "head 0 of"),
        (OLD, {"normalize_activations": True}, "expected_average_only_in"),
        (OLD, {"activation_fn_str": "tanh-relu"}, "tanh-relu"),
        (OLD, {"activation_fn_kwargs": {"k": 4, "signed": True}}, "abstopk"),
        (SPARSIFY, {"k": 65}, "k is 65"),
        (SPARSIFY, {"signed": True}, "signed topk"),
        (GROUPMAX, {"k": 7}, "do not split"),
    ],
)
def test_a_config_that_cannot_be_followed(copy, name, changes, message):
    with pytest.raises(SteeringError, match=message):
        load_sae(copy(name, **changes))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b'{"d_in": 3', "not valid JSON"), (b"[]", "not a JSON object"), (None, "cannot be read")],
)
def test_a_damaged_config(copy, content, message):
    config = copy(STANDARD) / "cfg.json"
    config.write_bytes(content) if content else config.unlink()
    with pytest.raises(SteeringError, match=f"cfg.json.*{message}"):
        load_sae(config.parent)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"b_dec": torch.full([32], torch.inf)}, "b_dec has values that are not finite"),
        ({"W_dec": torch.ones(64, 32, dtype=torch.int8)}, "quantised"),
        ({"W_skip": torch.ones(32, 32)}, "is a transcoder"),
    ],
)
def test_spoilt_tensors(copy, changes, message):
    file = copy(SPARSIFY) / "sae.safetensors"
    save_file(load_file(FIXTURES / SPARSIFY / file.name) | changes, file)
    with pytest.raises(SteeringError, match=message):
        load_sae(file)


@pytest.mark.parametrize("name", [f"{SPARSIFY}/sae.safetensors", f"{GEMMA}/params.npz"])
def test_truncation(tmp_path, name):
    content, file = (FIXTURES / name).read_bytes(), tmp_path / Path(name).name
    for length in [0, 4, *range(8, len(content), 997), len(content) - 1]:
        file.write_bytes(content[:length])
        with pytest.raises(SteeringError, match="is truncated"):
            load_sae(file)


def test_lowercase_names_in_gemma_scope(tmp_path):
    with np.load(FIXTURES / GEMMA / "params.npz") as arrays:
        np.savez(tmp_path / "params.npz", **{name.lower(): arrays[name] for name in arrays})
    assert_close(load_sae(tmp_path).encode(ENCODINGS["inputs"]), ENCODINGS[GEMMA])


def test_a_pickle_is_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.savez(tmp_path / "params.npz", W_enc=np.array([Payload()]))
    with pytest.raises(SteeringError, match="plain numbers"):
        load_sae(tmp_path)
    assert not (tmp_path / "ran").exists()
