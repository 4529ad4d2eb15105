"""Each kind of site means the same thing in every family that has it."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import spherical_steering as ss
from spherical_steering.learning.activations import read_activations
from spherical_steering.models.runner import Runner
from spherical_steering.models.sites import width_at
from spherical_steering.models.structure import find_structure
from tests.reference import flat, token_ids
from tests.tiny import EXAMPLES, FAMILIES, TOKENIZER, fitted, make_model, planted, setting_of

ATTENDING = [family for family in FAMILIES if family != "mamba"]
# These have no norm between attention and the MLP, or none before either.
WITHOUT_NORMS = ("phi", "falcon", "olmo2", "mamba")


@pytest.mark.parametrize("family", ATTENDING)
def test_the_residual_stream_is_the_embedding_and_what_the_blocks_write(family):
    model = fitted(family)[0]
    writes = [ss.Site(layer, kind) for layer in range(4) for kind in ("attention", "mlp")]
    writes.append(ss.Site(0, "input"))
    examples = setting_of(model).renderer.examples(EXAMPLES[:2])
    read = read_activations(Runner(find_structure(model)), examples, [*writes, ss.Site(3)], 9)
    total = sum(read.states(site).values for site in writes)
    assert_close(total, read.states(ss.Site(3)).values, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("family", ATTENDING)
def test_an_edit_of_heads_is_scored_as_the_models_own_pass_applies_it(family, small_batches):
    model, steering = fitted(family)
    site, example = ss.Site(2, "heads"), EXAMPLES[0]
    vector = torch.linspace(-1, 1, width_at(find_structure(model), site))
    steering = replace(steering, operators={site: ss.Addition(vector)})
    prompt, expected = token_ids(TOKENIZER, example.prompt), []
    for answer in TOKENIZER(example.answers, add_special_tokens=False).input_ids:
        with torch.no_grad(), ss.steer(model, steering, prompt_lengths=len(prompt)):
            logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        expected.append(logits.log_softmax(-1)[range(len(answer)), answer].sum().item())
    assert flat(ss.score(model, TOKENIZER, [example], steering)) == pytest.approx(
        expected, abs=2e-3
    )
    assert flat(ss.score(model, TOKENIZER, [example])) != pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("family", "method"),
    [*((each, "angular") for each in WITHOUT_NORMS), ("mamba", "iti"), ("mamba", "ablation")],
)
def test_a_model_without_the_site_is_named(family, method):
    with pytest.raises(
        ss.SteeringError, match=f"needs .* which the {family} architecture does not"
    ):
        ss.fit(make_model(family), TOKENIZER, planted(3), method=method)
