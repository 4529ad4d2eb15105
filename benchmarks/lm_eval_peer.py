"""Scores the plain model on each benchmark beside lm-eval, and times a sweep of strengths.

python -m benchmarks.lm_eval_peer --data DIR --prompts FILE [--limit 24]
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import spherical_steering as ss
from benchmarks.measuring import seconds
from benchmarks.synthetic import steering_at
from spherical_steering.benchmarks.presets import NAMES
from spherical_steering.benchmarks.wording import Wording
from spherical_steering.cli.benchmarking import Questions
from spherical_steering.evaluation.ranking import metrics
from spherical_steering.evaluation.scoring import score_side_by_side
from spherical_steering.integrations.lm_eval import SteeredLM
from spherical_steering.models.loading import load_model, silence_progress
from spherical_steering.models.runner import Runner
from spherical_steering.steering.applying import checked_renderer, checked_structure
from tests.reference import flat

STRENGTHS = np.linspace(0.2, 2, 10)


def beside_lm_eval(name, model, tokenizer, examples, renderer, sizes):
    ours, scores = seconds(lambda: flat(ss.score(model, tokenizer, examples, template="raw")))
    pairs = [(each.prompt, answer) for each in examples for answer in each.answers]
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
    peers = [HFLM(pretrained=model, tokenizer=tokenizer, batch_size=size) for size in sizes]
    runs = [seconds(lambda p=peer: p.loglikelihood(requests, disable_tqdm=True)) for peer in peers]
    took, theirs = min(runs)
    steering = steering_at(model, [model.config.num_hidden_layers // 2])
    steered = SteeredLM(steering, model, tokenizer=tokenizer)
    inside, _ = seconds(lambda: steered.loglikelihood(requests, disable_tqdm=True))
    theirs, encoded = [value for value, _ in theirs], renderer.examples(examples)
    both = [
        100 * metrics(encoded, torch.tensor(each))[:, 0, 1:3].mean(0) for each in (scores, theirs)
    ]
    print(
        f"{name}, {len(examples)} questions: {ours:.1f} s, {took / ours:.1f}x; "
        f"steered inside lm-eval {took / inside:.1f}x; MC1 and MC2 "
        f"{both[0].round(2)} and {both[1].round(2)}; largest difference "
        f"{np.abs(np.subtract(scores, theirs)).max():.4f}"
    )


@torch.no_grad()
def sweep(model, tokenizer, examples, structure, renderer):
    settings = {
        "layers": len(structure.blocks) // 2,
        "alpha": 0.3,
        "gate": False,
        "template": "raw",
    }
    steering = ss.fit(model, tokenizer, examples[:4], **settings)
    rivals, encoded = (
        [(steering.operators, each) for each in STRENGTHS],
        renderer.examples(examples),
    )
    together, _ = seconds(
        lambda: score_side_by_side(Runner(structure), encoded, rivals, "response")
    )
    apart, _ = seconds(
        lambda: [ss.score(model, tokenizer, examples, steering, s) for s in STRENGTHS]
    )
    print(f"Ten strengths: {together:.1f} s, {together / apart:.2f} of ten evaluations")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--limit", type=int, default=16)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8])
    options = parser.parse_args()
    silence_progress()
    model, tokenizer = load_model(options.model, options.dtype)
    structure = checked_structure(model, None)
    renderer = checked_renderer(structure, tokenizer, None, "raw")
    questions, wording = Questions(options.data), Wording.load(options.prompts)
    tests = {name: questions.task(name, wording).parts[0].test[: options.limit] for name in NAMES}
    ss.score(model, tokenizer, tests["copa"][:2], template="raw")
    for name, examples in tests.items():
        beside_lm_eval(name, model, tokenizer, examples, renderer, options.batch_sizes)
    sweep(model, tokenizer, tests["truthfulqa"], structure, renderer)


if __name__ == "__main__":
    main()
