"""Faults that would give plausible text and no error, and input that must be refused cheaply."""

import json
import math
import subprocess
import sys
import zipfile

import pytest
import torch

import spherical_steering as ss
from spherical_steering.learning.damage import measure_damage
from spherical_steering.models.skeleton import load_skeleton
from spherical_steering.models.structure import find_structure
from spherical_steering.models.weights import sample_weights
from tests import reference
from tests.methods.fits import found
from tests.tiny import (
    CHAT_TEMPLATE,
    EXAMPLES,
    TOKENIZER,
    fit_paper,
    fitted,
    make_model,
    make_tokenizer,
    setting_of,
)

REMOTE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM
Path("ran").touch()
class Model(LlamaForCausalLM):
    config_class = LlamaConfig
"""


def test_a_models_own_code_runs_only_on_the_users_flag(steer, tmp_path, monkeypatch):
    modules = tmp_path / "modules"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(modules))
    monkeypatch.syspath_prepend(modules)
    (tmp_path / "model" / "own.py").write_text(REMOTE)
    config = json.loads((path := tmp_path / "model" / "config.json").read_text())
    path.write_text(json.dumps(config | {"auto_map": {"AutoModelForCausalLM": "own.Model"}}))
    assert steer("fit model pairs.csv -o s.safetensors --layer 1 --alpha 1 --no-gate")[0] == 0
    assert steer("generate s.safetensors 1: --max-new-tokens 2")[0] == 0
    load_skeleton("model", None, False)
    assert not (tmp_path / "ran").exists()
    assert steer("generate s.safetensors 1: --max-new-tokens 2 --trust-remote-code")[0] == 0
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "mixtral"])
def test_a_checkpoint_shows_the_weights_that_its_model_has(tmp_path, family):
    (model := make_model(family)).save_pretrained(tmp_path, max_shard_size="40KB")
    weights = load_skeleton(str(tmp_path), None, False)[1]
    loaded = sample_weights(find_structure(model))
    assert weights == {name: loaded[name] for name in weights}
    assert len(weights) > 0.7 * len(loaded)


def test_a_template_that_opens_a_thought_is_the_same_in_fitting_and_in_use():
    model, tokenizer = make_model(), make_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE.replace("<assistant>{%", "<assistant><think></think>{%")
    steering, prompt = fit_paper(model, tokenizer, EXAMPLES[:2]), EXAMPLES[0].prompt
    written = f"<user>{prompt}</s><assistant><think></think>"
    as_raw = [ss.Example(written, EXAMPLES[0].positives, EXAMPLES[0].negatives)]
    assert reference.flat(ss.score(model, tokenizer, EXAMPLES[:1], steering)) == pytest.approx(
        reference.scores(model, TOKENIZER, as_raw, steering), abs=1e-3
    )


def test_a_first_token_with_a_huge_norm_does_not_move_the_gate():
    def spoil(_, args, named, output):
        return output + 1e3 * (named["position_ids"] == 0)[..., None]

    model = make_model(max_position_embeddings=48)
    hook = model.model.layers[2].register_forward_hook(spoil, with_kwargs=True)
    # The last block attends to the spoilt token, so it is left with its MLP alone.
    torch.nn.init.zeros_(model.model.layers[3].self_attn.o_proj.weight)
    spoilt = found(model, "spherical", layers=3)[0].operators[ss.Site(3)]
    hook.remove()
    clean = found(model, "spherical", layers=3)[0].operators[ss.Site(3)]
    assert spoilt.gate.centre == pytest.approx(clean.gate.centre, abs=1e-5)
    assert spoilt.gate.kappa == pytest.approx(clean.gate.kappa, rel=1e-4)


def test_damage_stays_finite_where_the_model_rules_a_token_out():
    model, ruled_out = make_model(), torch.tensor([0, 271])
    model.lm_head.register_forward_hook(lambda *call: call[2].index_fill(-1, ruled_out, -math.inf))
    setting = setting_of(model)
    passages, operators = setting.neutral.judging[:2], fitted()[1].operators
    (harm,) = measure_damage(setting.bench.runner, passages, operators, "response")
    assert 0 < harm.kl < 50
    assert math.isfinite(harm.perplexity_ratio)


def test_input_past_each_limit_is_refused_under_caps_on_memory_and_time(tmp_path):
    with (tmp_path / "large.csv").open("wb") as sparse:
        sparse.truncate(2**32)
    book = zipfile.ZipFile(tmp_path / "packed.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1)
    with book, book.open("xl/sharedStrings.xml", "w") as part:
        for _ in range(513):
            part.write(bytes(2**20))
    (tmp_path / "deep.json").write_text("[" * 10**7)
    (tmp_path / "long.csv").write_text("prompt,chosen,rejected" + "\n" * 2_100_000)
    (tmp_path / "many.jsonl").write_text(json.dumps({"chosen": ["a"] * 10**6, "rejected": "b"}))
    script = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
import spherical_steering as ss
for file in sys.argv[1:]:
    try:
        ss.load_examples(file)
    except ss.SteeringError as error:
        print(error)
"""
    files = sorted(tmp_path.iterdir())
    done = subprocess.run([sys.executable, "-c", script, *files], capture_output=True, text=True)
    limits = ["32 levels", "512 MiB", "2,000,000 rows", "10,000 answers", "512 MiB"]
    assert done.returncode == 0, done.stderr
    for line, limit in zip(done.stdout.splitlines(), limits, strict=True):
        assert limit in line
