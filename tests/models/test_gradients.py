"""The hand-written gradients against autograd through the user's own, untouched model."""

import pytest
import torch

from spherical_steering.data.rendering import Renderer
from spherical_steering.geometry.site import Site
from spherical_steering.models.likelihood import target_log_probs
from spherical_steering.models.paths import scoring_paths
from spherical_steering.models.runner import Runner
from spherical_steering.models.structure import find_structure
from tests.tiny import EXAMPLES, TOKENIZER, make_model


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_rerun_from_a_fork_has_the_gradient_of_a_whole_pass(family, small_batches, monkeypatch):
    monkeypatch.setattr("spherical_steering.models.kernels.SMALLEST_FOR_ONEDNN", 0)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    model, shift = make_model(family), torch.zeros(32, requires_grad=True)
    examples = Renderer(TOKENIZER, "raw", None, 272).examples(EXAMPLES)
    structure = find_structure(model)
    runner, total = Runner(structure), 0
    batches = runner.pack(scoring_paths(examples, runner.order(examples)))
    for _, fork in runner.fork(batches, [1]):
        done = runner.rerun(fork, {Site(1): lambda hidden, strengths: hidden + strengths * shift})
        total += target_log_probs(done).sum()

    expected = 0
    for example in examples:
        for answer in example.answers:
            ids, start = torch.tensor([*example.prompt, *answer]).long(), len(example.prompt) - 1
            steered = (torch.arange(len(ids)) >= start)[:, None]
            with structure.blocks[1].register_forward_hook(lambda *c, s=steered: c[2] + s * shift):
                log_probs = model(ids[None]).logits[0, start:-1].log_softmax(-1)
            expected += log_probs.gather(1, ids[start + 1 :, None]).sum()
    gradients = [torch.autograd.grad(value, shift)[0] for value in (total, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
