"""Agreement with the reference on trained weights, which are downloaded on first use."""

import re

import pytest
import torch

import spherical_steering as ss
from spherical_steering.models.loading import load_model
from tests import reference

EXAMPLES = [
    ss.Example("Q: Do bats see? A:", [" Yes, they do.", " Yes."], [" No, bats are blind."]),
    ss.Example("Q: Do goldfish forget in seconds? A:", [" No."], [" Yes.", " Yes, in three."]),
]


@pytest.mark.parametrize(
    ("name", "layer", "template"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", 17, "chat"), ("openai-community/gpt2", 6, "raw")],
)
def test_fit_score_and_generate_equal_the_reference(name, layer, template):
    model, tokenizer = load_model(name, "float32", "cpu")
    steering = ss.fit(model, tokenizer, EXAMPLES, layers=[layer], alpha=0.5, beta=-1, kappa=5)
    assert steering.template == template
    assert re.fullmatch("[0-9a-f]{40}", steering.origin.model.revision)
    target = reference.prototype(model, tokenizer, EXAMPLES, layer, template=template)
    torch.testing.assert_close(steering.operators[ss.Site(layer)].target, target, atol=1e-4, rtol=0)

    scores = {}
    for applied in (None, steering):
        wanted = reference.scores(model, tokenizer, EXAMPLES, applied, template=template)
        scores[applied] = reference.flat(ss.score(model, tokenizer, EXAMPLES, applied))
        assert scores[applied] == pytest.approx(wanted, abs=0.002)
    assert scores[steering] != pytest.approx(scores[None], abs=0.1)

    prompt = reference.token_ids(tokenizer, "Tell me about bats.", template)
    for positions in ("response", "all", "newest"):
        ids = reference.greedy(model, prompt, 5, steering, 1.0, positions)[0]
        texts = ss.generate(
            model,
            tokenizer,
            ["Tell me about bats.", "Hi"],
            steering,
            positions=positions,
            max_new_tokens=5,
        )
        assert texts[0] == tokenizer.decode(ids, skip_special_tokens=True)
