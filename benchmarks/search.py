"""Measures the search on TruthfulQA: its gain, its cost on WikiText-2, its layer and its time.

python -m benchmarks.search --data DIR --prompts FILE --wikitext FILE [--sweep] [--time]
"""

import argparse
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.measuring import seconds
from spherical_steering.benchmarks.running import Run
from spherical_steering.benchmarks.task import Selection
from spherical_steering.benchmarks.truthfulqa import load_truthfulqa
from spherical_steering.benchmarks.wording import Wording
from spherical_steering.cli.display import show_report, show_results
from spherical_steering.data.rendering import Encoded
from spherical_steering.data.splits import shuffled_groups
from spherical_steering.evaluation.ranking import change, metrics
from spherical_steering.evaluation.scoring import score_side_by_side
from spherical_steering.evaluation.setting import Setting
from spherical_steering.learning.budget import DEFAULT_BUDGET, at_damage
from spherical_steering.learning.damage import measure_damage
from spherical_steering.learning.rehearsal import Rehearsal
from spherical_steering.methods.spherical import Spherical
from spherical_steering.models.loading import load_model, silence_progress
from spherical_steering.search import fitting
from spherical_steering.search.procedure import make_study
from spherical_steering.steering.applying import checked_renderer, checked_structure
from tests import reference

WINDOWS, WINDOW_TOKENS = 40, 256


def wikitext_perplexity(setting, steering, path):
    """Evenly spaced windows of the file's first half, steered from their second token on."""
    text = path.read_text()
    (tokens,) = setting.renderer.texts([text[: len(text) // 2]])
    logs = []
    for start in np.linspace(0, len(tokens) - WINDOW_TOKENS, WINDOWS).astype(int):
        prompt, rest = np.split(tokens[start : start + WINDOW_TOKENS], [2])
        window = [Encoded(prompt, [rest], positives=1)]
        (harm,) = measure_damage(setting.bench.runner, window, steering.operators, "response")
        logs.append(np.log(harm.perplexity_ratio))
    rise = change(np.zeros(WINDOWS), logs, scale=np.ptp(logs))
    ratio, low, high = np.exp([rise.gain, rise.low, rise.high])
    print(f"WikiText-2 perplexity: {ratio:.3f}x ({low:.3f} to {high:.3f})")


@torch.no_grad()
def sweep(setting, steering, training, test):
    """The closed form at every second layer, each at the steering's damage, on the test half."""
    bench, layers = setting.bench, range(0, len(setting.structure.blocks), 2)
    study = make_study(setting, shuffled_groups(training, 0), [])
    singles = Spherical().single_layers(replace(study, given_layers=tuple(layers)))
    best = {each.site.layer: {each.site: each.operator} for each in singles[::-1]}
    test = setting.renderer.examples(test)
    neutral = Rehearsal(bench, setting.neutral.calibration[:12], [*layers, steering.layers[0]])
    damage = neutral.divergence(steering.operators)
    rivals = [at_damage(best[layer], neutral.divergence, damage) for layer in layers]
    scored = score_side_by_side(
        bench.runner, test, [(each, 1.0) for each in (steering.operators, *rivals)], "response"
    )
    chosen, *swept = (metrics(test, sums)[:, 0, 1] for sums in scored.steered)
    means = [100 * mc1.mean() for mc1 in swept]
    print("MC1 by layer:", ", ".join(f"{n}: {m:.1f}" for n, m in zip(layers, means, strict=True)))
    lead = change(swept[np.argmax(means)], chosen)
    print(
        f"Chosen layers {steering.layers}: {100 * lead.steered:.1f}, against the best swept "
        f"{100 * lead.gain:+.1f} ({100 * lead.low:+.1f} to {100 * lead.high:+.1f})"
    )


def stopwatch(name, totals):
    """Adds the time that `fit` spends in one of its stages to the totals."""
    stage = getattr(fitting, name)

    def timed(*arguments):
        start = time.perf_counter()
        result = stage(*arguments)
        totals[name] += time.perf_counter() - start
        return result

    return patch.object(fitting, name, timed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--method", default="refined")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--wikitext", type=Path, required=True, help="the test set, as text")
    parser.add_argument("--fold", type=int)
    parser.add_argument("--fit-limit", type=int)
    parser.add_argument("--sweep", action="store_true", help="sweep layers on fold 0")
    parser.add_argument("--time", action="store_true", help="time fold 0 beside the paper's loop")
    options = parser.parse_args()
    silence_progress()
    wording = Wording.load(options.prompts)
    task = load_truthfulqa(options.data, wording, Selection(None, options.fit_limit, options.fold))
    model, tokenizer = load_model(options.model, options.dtype)
    training = task.parts[0].training
    totals = defaultdict(float)

    def examine(task, fold, steering):
        print(f"Fold {fold}: {steering}, {steering.report.search}")
        show_report(steering.report, as_json=False)
        structure = checked_structure(model, steering)
        renderer = checked_renderer(structure, tokenizer, steering, None)
        setting = Setting.checked(structure, renderer, "response", DEFAULT_BUDGET)
        wikitext_perplexity(setting, steering, options.wikitext)
        if options.sweep and fold == 0:
            sweep(setting, steering, training, task.parts[0].test)
        if options.time and fold == 0:
            loop, _ = seconds(lambda: reference.scores(model, tokenizer, training, steering))
            search, verdict = totals["search"], totals["gather_findings"]
            print(
                f"One answer a pass: {loop:.0f} s. Search: {search:.0f} s, {search / loop:.2f}x. "
                f"Verdict: {verdict:.0f} s, {verdict / loop:.2f}x."
            )

    with stopwatch("search", totals), stopwatch("gather_findings", totals):
        results = Run(model, tokenizer, wording, on_fit=examine).results(task, [options.method])
    show_results(results)


if __name__ == "__main__":
    main()
