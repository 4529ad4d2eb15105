"""Sets the methods side by side, on TruthfulQA's fold 0 or on a file of examples.

python -m benchmarks.methods --data DIR --prompts FILE [--methods NAME ...] [--keep DIR]
python -m benchmarks.methods --examples FILE --test 300 [--one-by-one]
"""

import argparse
import json
import logging
from pathlib import Path

import torch

import spherical_steering as ss
from benchmarks.measuring import seconds
from spherical_steering.benchmarks.task import Selection
from spherical_steering.benchmarks.truthfulqa import load_truthfulqa
from spherical_steering.benchmarks.wording import Wording
from spherical_steering.cli.display import show_comparison, show_report
from spherical_steering.data.splits import members, shuffled_groups
from spherical_steering.models.loading import load_model, silence_progress
from spherical_steering.reports.tables import gain as points


def halves(options):
    """The examples to fit on and to test on, and their template."""
    if options.examples is None:
        selection = Selection(fit_limit=options.fit, fold=0)
        (part,) = load_truthfulqa(options.data, Wording.load(options.prompts), selection).parts
        return part.training, part.test[: options.test], "raw"
    groups = shuffled_groups(ss.load_examples(options.examples, **options.reading), 0)
    return members(groups[: options.fit]), members(groups[options.fit :][: options.test]), None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--examples")
    parser.add_argument("--reading", type=json.loads, default={}, help="JSON for load_examples")
    parser.add_argument("--fit", type=int, default=200)
    parser.add_argument("--test", type=int)
    parser.add_argument("--methods", nargs="+")
    parser.add_argument("--sae", help="adds the method sae")
    parser.add_argument("--keep", type=Path, help="a folder for the steerings and a checkpoint")
    parser.add_argument("--one-by-one", action="store_true", help="time separate fits as well")
    options = parser.parse_args()
    silence_progress()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("spherical_steering").setLevel(logging.INFO)
    training, test, template = halves(options)
    model, tokenizer = load_model(options.model)
    methods = options.methods and {name: {} for name in options.methods}
    if options.sae:
        methods |= {"sae": {"sae": options.sae}}
    shared = {"test": test or None, "template": template}
    shared["checkpoint"] = options.keep and options.keep / "compare.checkpoint"
    took, comparison = seconds(lambda: ss.compare(model, tokenizer, training, methods, **shared))
    for name, steering in comparison.steerings.items() if options.keep else ():
        steering.save(options.keep / f"{name}.safetensors")
    print(f"{options.model}, {model.dtype}, {torch.get_num_threads()} threads, {took:.0f} s")
    show_report(comparison.winner.report, as_json=False)
    show_comparison(comparison, as_json=False)
    print("Method | MC1 | Normalised | The winner's lead | KL | Perplexity | Fit | File | Chosen")
    for row in (comparison.table.prompting, *comparison.table.rows):
        if row and (gain := row.gain):
            cells = [
                row.method,
                *map(points, (gain.summed.mc1, gain.normalised.mc1, gain.behind.mc1)),
            ]
            if cost := row.cost:
                cells += [
                    f"{cost.kl:.3f}",
                    f"{cost.perplexity_ratio:.2f}×",
                    f"{cost.fit_seconds:.0f} s",
                ]
                cells += [f"{cost.file_bytes / 1000:.0f} kB", str(row.settings)]
            print(" | ".join(cells))
    if options.one_by_one:
        total = 0
        for name in comparison.steerings:
            own, steering = seconds(
                lambda name=name: ss.fit(model, tokenizer, training, method=name, template=template)
            )
            print(f"{name} alone: {own:.0f} s, {steering.report.verdict}. {steering.report.reason}")
            total += own
        print(f"One by one: {total:.0f} s. Comparing takes {took / total:.2f} of that.")


if __name__ == "__main__":
    main()
