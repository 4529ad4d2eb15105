"""A model that bitsandbytes has quantised to four bits."""

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import spherical_steering as ss
from spherical_steering.models.twin import REPACKS, check_differentiable
from tests import reference
from tests.methods.fits import found
from tests.tiny import TOKENIZER, planted, taught


def test_a_file_applies_to_its_model_in_four_bits_and_one_can_be_trained_there(tmp_path):
    original, examples = taught(hidden_size=64, intermediate_size=64), planted(20, seed=1)
    original.save_pretrained(tmp_path)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=config, device_map="cpu", dtype=torch.float32
    )
    assert type(model.model.layers[0].mlp.up_proj).__name__ == "Linear4bit"

    def won(steering):
        scores = ss.score(model, TOKENIZER, examples, steering)
        return sum(each.positives[0] > each.negatives[0] for each in scores)

    # As on a processor with bfloat16, whatever this one is: our fit must not let it repack.
    layers = [each for each in model.modules() if hasattr(each, REPACKS)]
    for each in layers:
        setattr(each, REPACKS, True)
    steerings = [found(each, "refined")[0] for each in (original, model)]
    check_differentiable(model)
    for each in layers:
        setattr(each, REPACKS, False)
    for steering in steerings:
        assert won(steering) >= 18 > won(None)
        assert reference.flat(ss.score(model, TOKENIZER, examples[:3], steering)) == pytest.approx(
            reference.scores(model, TOKENIZER, examples[:3], steering), abs=0.1
        )
        prompt = examples[0].prompt
        tokens, _ = reference.greedy(model, TOKENIZER(prompt).input_ids, 3, steering)
        texts = ss.generate(model, TOKENIZER, ["1:", prompt], steering, max_new_tokens=3)
        assert texts[1] == TOKENIZER.decode(tokens)
    layers[0].weight.quant_state.packing_format_for_cpu = True
    with pytest.raises(ss.SteeringError, match="repacked"):
        check_differentiable(model)
