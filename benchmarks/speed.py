"""Times scoring, fitting and decoding beside their alternatives, and measures peak memory.

python -m benchmarks.speed --data DIR --prompts FILE --dtype float32
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import spherical_steering as ss
from benchmarks.measuring import median_interval, peak_megabytes, seconds
from spherical_steering.benchmarks.truthfulqa import load_questions, worded
from spherical_steering.benchmarks.wording import Wording
from spherical_steering.evaluation.latency import decoding_seconds, extra_share
from spherical_steering.models.loading import load_model, silence_progress
from spherical_steering.models.structure import find_structure
from tests import reference

PAPER = {"alpha": 0.3, "beta": -0.15, "kappa": 20.0, "template": "raw"}
MEASURES = ("scoring", "fitting", "decoding", "memory")


class Job:
    def __init__(self, options):
        silence_progress()
        self.options = options
        self.model, self.tokenizer = load_model(options.model, options.dtype, "cpu")
        self.questions = load_questions(options.data)
        self.instruction = Wording.load(options.prompts).texts["truthfulqa_instruction"]
        self.layer = round(0.57 * self.model.config.num_hidden_layers)

    def examples(self, count):
        fitted, scored = self.questions.fitted[:count], self.questions.scored[:count]
        return worded(fitted), worded(scored, self.instruction)

    def fit(self, examples):
        return ss.fit(self.model, self.tokenizer, examples, layers=[self.layer], **PAPER)


def scoring(job):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    model, tokenizer = job.model, job.tokenizer
    fitted, examples = job.examples(job.options.questions)
    steering = job.fit(fitted)
    ours, scores = seconds(lambda: ss.score(model, tokenizer, examples, steering), 3)
    reference.scores(model, tokenizer, examples[:1], steering)
    loop, slow = seconds(lambda: reference.scores(model, tokenizer, examples, steering))
    gap = np.abs(np.array(reference.flat(scores)) - slow).max()
    print(f"Scoring {len(slow)} answers: {ours:.2f} s")
    print(f"  one answer a pass: {loop:.1f} s, {loop / ours:.1f}x; largest difference {gap:.4f}")
    pairs = [(example.prompt, answer) for example in examples for answer in example.answers]
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
    for size in job.options.batch_sizes:
        peer = HFLM(pretrained=model, tokenizer=tokenizer, batch_size=size)
        took, _ = seconds(lambda peer=peer: peer.loglikelihood(requests, disable_tqdm=True))
        print(f"  lm-eval, unsteered, batch {size}: {took:.1f} s, {took / ours:.1f}x")


def fitting(job):
    examples = job.examples(job.options.questions)[0]
    ours, steering = seconds(lambda: job.fit(examples), 3)
    loop, target = seconds(
        lambda: reference.prototype(job.model, job.tokenizer, examples, job.layer)
    )
    cosine = steering.operators[ss.Site(job.layer)].target @ target
    print(f"Fitting {len(examples)} questions: {ours:.2f} s")
    print(f"  one answer a pass: {loop:.1f} s, {loop / ours:.1f}x; cosine {cosine:.5f}")


def decoding(job):
    for file in job.options.steering or [None]:
        steering = ss.load(file) if file else job.fit(job.examples(8)[0])
        if job.options.one_site:
            steering = replace(steering, operators=dict([max(steering.operators.items())]))
        for rows in job.options.rows:
            time_decoding(job, steering, rows)


def time_decoding(job, steering, rows):
    structure, steps = find_structure(job.model), job.options.steps
    times = decoding_seconds(structure, steering.operators, steering.positions, steps, rows)
    extra, low, high = median_interval(100 * extra_share(times))
    print(
        f"Decoding, batch {rows}: {1e3 * np.median(times[:, 0]):.1f} ms a plain step, "
        f"{steering.method} {extra:+.1f}% ({low:+.1f} to {high:+.1f})"
    )


def peak_of_job(options, count):
    job = Job(options)
    fitted, scored = job.examples(count)
    ss.score(job.model, job.tokenizer, scored, job.fit(fitted))
    return peak_megabytes()


def memory(job):
    counts, peaks = (job.options.questions, 10 * job.options.questions), []
    for count in counts:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks.append(pool.submit(peak_of_job, job.options, count).result())
    print(
        f"Peak memory to fit and score: {peaks[0]:.0f} MB for {counts[0]} questions, "
        f"{peaks[1]:.0f} MB for {counts[1]}, {peaks[1] / peaks[0]:.2f}x"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--data", type=Path, help="a copy of TruthfulQA; by default the Hub's")
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--questions", type=int, default=32)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4, 8, 16, 32])
    parser.add_argument("--steps", type=int, default=384, help="of plain and of steered decoding")
    parser.add_argument("--steering", nargs="+", help="files to decode with, in place of one layer")
    parser.add_argument("--one-site", action="store_true", help="keep only one of a file's sites")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16], help="batches to decode")
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=MEASURES)
    job = Job(parser.parse_args())
    print(f"{job.options.model}, {job.model.dtype}, {torch.get_num_threads()} threads")
    for name in job.options.only:
        globals()[name](job)


if __name__ == "__main__":
    main()
