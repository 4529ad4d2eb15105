"""Directions from SAEs, vectors and activations, on language models and on any module."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from transformers import ViTConfig, ViTForImageClassification

import spherical_steering as ss
from spherical_steering.formats.gguf import read_control_vector
from tests import formulas
from tests.methods.fits import SAES, found
from tests.recipes import run_recipe
from tests.reference import flat
from tests.tiny import EXAMPLES, TOKENIZER, make_model, padded, planted, taught

GGUF = SAES.parent / "gguf" / "repeng.gguf"
VECTOR = torch.linspace(-1, 1, 32)


def test_picked_features_are_those_that_best_separate_the_sides(monkeypatch):
    monkeypatch.setattr("spherical_steering.methods.sae.COUNTS", [4])
    path = SAES / "sparsify-topk" / "layers.1"
    steering, study, chosen = found(taught(), "sae", planted(20), sae=path)
    sae, states = ss.load_sae(path), formulas.states(taught(), study.training, (1, "block"))
    wanted, unwanted = (sae.encode(torch.cat(side)) for side in zip(*states, strict=True))
    gaps = wanted.mean(0) - unwanted.mean(0)
    best = (
        (gaps.abs() / (wanted.var(0, False) + unwanted.var(0, False) + 1e-9).sqrt()).topk(4).indices
    )
    assert chosen["features"] == best.tolist()
    rows = sae.decoder[best] / sae.decoder[best].norm(dim=-1, keepdim=True)
    assert_close(
        steering.operators[ss.Site(1)].target, formulas.unit(gaps[best] @ rows), atol=1e-4, rtol=0
    )


def test_the_recipes_for_features_and_vectors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(GGUF, "happy.gguf")
    given = {"model": taught(), "examples": planted(5), "sae_path": SAES / "saelens-jumprelu-mlp"}
    named = run_recipe("extensions.md", "SAE features", **given)["named"]
    ((site, operator),) = named.operators.items()
    assert (site.kind, named.method) == ("mlp", "sae")
    assert_close(operator.target, ss.load_sae(given["sae_path"]).direction([12, 40]))
    names = run_recipe("extensions.md", "Your own direction", vector=VECTOR.numpy(), **given)
    assert names["searched"].report.controls.keys() >= {"random", "shuffled"}
    for name in ("added", "turned", "imported"):
        names[name].save("s.safetensors")
        expected = formulas.scores(taught(), TOKENIZER, planted(2), names[name])
        scores = ss.score(taught(), TOKENIZER, planted(2), ss.load("s.safetensors"))
        assert flat(scores) == pytest.approx(expected, abs=1e-3)
    by_module = ss.from_vector(taught(), VECTOR, module="model.layers.1.mlp", alpha=0.1)
    for steering in (names["imported"], by_module):
        assert "random" in ss.evaluate(taught(), TOKENIZER, planted(2), steering).controls
    directions = read_control_vector(GGUF)
    assert (names["imported"].layers, names["imported"].positions) == ([1, 2, 3], "all")
    assert torch.equal(names["imported"].operators[ss.Site(2)].vector, directions[2])
    assert (
        ss.from_vector(taught(), SimpleNamespace(directions=directions)).digest
        == names["imported"].digest
    )


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (
            {"hidden_size": 16},
            {"sae": SAES / "saelens-standard"},
            "has width 32, and .* has width 16",
        ),
        ({"num_hidden_layers": 2}, {"sae": SAES / "saelens-standard"}, "the model has 2 layers"),
        ({}, {"sae": SAES / "saelens-standard", "layers": 1}, "reads a block's output at layer 2"),
        ({}, {"sae": SAES / "saelens-transcoder"}, "transcoder"),
        ({}, {"sae": SAES / "saelens-standard", "features": [999]}, "999"),
        ({}, {"method": "sae"}, "needs the setting sae"),
        ({}, {"vector": [1.0, 2.0]}, "width 2, and the model has 4 layers of width 32"),
        ({}, {"vector": VECTOR * 0}, "is zero"),
        ({}, {"vector": "gone.npy"}, "Cannot read the vector"),
    ],
)
def test_a_direction_that_does_not_fit_is_named(model, settings, message):
    with pytest.raises(ss.SteeringError, match=message):
        ss.fit(make_model(**model), TOKENIZER, planted(3), **settings)


def test_an_sae_from_before_a_norm_is_not_used_after_it(tmp_path):
    shutil.copytree(SAES / "sparsify-topk" / "layers.1", tmp_path / "layers.1.mlp")
    with pytest.raises(ss.SteeringError, match="before its norm"):
        ss.fit(make_model("gemma2"), TOKENIZER, planted(3), sae=tmp_path / "layers.1.mlp")


def test_a_named_module_of_a_language_model_has_positions_and_scores():
    model = make_model()
    by_name = ss.from_vector(model, VECTOR, module="model.layers.1", positions="response")
    by_layer = ss.from_vector(model, VECTOR, layer=1, positions="response")
    assert ss.score(model, TOKENIZER, EXAMPLES, by_name) == ss.score(
        model, TOKENIZER, EXAMPLES, by_layer
    )
    narrow = ss.from_vector(model, VECTOR, module="model.layers.1.mlp.up_proj")
    with (
        pytest.raises(ss.SteeringError, match="gives vectors of width 48"),
        ss.steer(model, narrow),
    ):
        model(**padded(["a"]))
    with pytest.raises(ss.SteeringError, match=r"no module 'layers\.1'.*model\.layers\.1"):
        ss.from_vector(model, VECTOR, module="layers.1")


def make_vit(seed=0):
    torch.manual_seed(seed)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
    }
    return ViTForImageClassification(ViTConfig(image_size=16, patch_size=8, **sizes)).eval()


def test_a_vision_transformer_is_moved_toward_the_wanted_images(tmp_path):
    model, noise = make_vit(), 0.3 * torch.randn(2, 8, 3, 16, 16)
    name = next(name for name, part in model.named_modules() if type(part).__name__ == "ViTLayer")
    given = {"model": model, "name": name, "wanted": noise[0] + 1, "unwanted": noise[1] - 1}
    names = run_recipe("extensions.md", "Any module", **given)
    goal, plain = (model(given[side]).logits.mean(0) for side in ("wanted", "unwanted"))
    assert (names["result"].logits.mean(0) - goal).norm() < 0.8 * (plain - goal).norm()
    names["steering"].save(tmp_path / "s.safetensors")
    loaded = ss.load(tmp_path / "s.safetensors")
    with ss.steer(model, loaded, [1, 0] * 4):
        mixed = model(given["unwanted"]).logits
    assert torch.equal(mixed[::2], names["result"].logits[::2])
    assert torch.equal(mixed[1::2], model(given["unwanted"]).logits[1::2])
    with pytest.raises(ss.SteeringError, match="other weights"), ss.steer(make_vit(1), loaded):
        pass
    with pytest.raises(ss.SteeringError, match="Use it with steer"):
        ss.generate(model, TOKENIZER, "a", loaded)


@torch.no_grad()
def test_a_diffusion_models_feature_map_turns_at_every_pixel_and_keeps_its_norm():
    from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = UNet2DModel(8, block_out_channels=(32, 32), layers_per_block=1, **blocks).eval()
    pipeline = DDIMPipeline(unet, DDIMScheduler())
    steering = ss.from_vector(unet, VECTOR, module="mid_block", channels_first=True, alpha=0.5)

    def draw():
        with ss.record(unet, "mid_block") as maps:
            images = pipeline(
                2, torch.manual_seed(0), num_inference_steps=2, output_type="np"
            ).images
        return maps[0].movedim(1, -1), torch.tensor(images)

    before, plain = draw()
    with ss.steer(unet, [steering, steering], [[0.5, 0], [0.5, 0]]):
        after, steered = draw()
    angles = [torch.cosine_similarity(each[0], VECTOR, dim=-1).acos() for each in (before, after)]
    assert_close(angles[1], angles[0] / 2)
    assert_close(after.norm(dim=-1), before.norm(dim=-1))
    assert not torch.equal(steered[0], plain[0])
    assert_close(steered[1], plain[1])
    assert torch.equal(draw()[1], plain)
