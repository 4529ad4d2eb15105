"""Times a real `steer serve` over HTTP, and soaks it.

python -m benchmarks.serving [--steer .engines/vllm/bin/steer --engine vllm]
"""

import argparse
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks.measuring import median_interval, seconds
from benchmarks.synthetic import steering_at
from spherical_steering.models.loading import load_model, silence_progress
from tests.serving import shop
from tests.serving.running import client_of, launched
from tests.serving.soak import soak

CLIENTS = 8


def noise(tokens=12):
    """A prompt that no prefix cache has seen."""
    return random.choices(range(1000, 9000), k=tokens)


def write_steerings(options, folder):
    """Random gated rotations, which cost what fitted ones do. `one` has a layer each and `three`
    has three, as a default fit does, drawn from the upper half so that few of them coincide."""
    model, chance = load_model(options.model, options.dtype, "cpu")[0], random.Random(0)
    depth = model.config.num_hidden_layers
    torch.manual_seed(0)
    for number in range(CLIENTS):
        spread = chance.sample(range(depth // 2, depth), 3)
        for name, layers in (("one", [depth // 2]), ("three", spread)):
            steering_at(model, layers).save(folder / f"{name}{number}.safetensors")


def throughput(options, folder):
    write_steerings(options, folder)
    files = sorted(folder.glob("*.safetensors"))
    with serving(options, files, folder, "--max-context", 2200) as (url, _):
        client = client_of(url)

        def ask(name, prompt, tokens=options.tokens):
            request = {"temperature": 0, "max_tokens": tokens, "extra_body": {"ignore_eos": True}}
            return client.completions.create(model=name, prompt=prompt, **request)

        def batch(kind):
            names = [options.model if kind == "plain" else f"{kind}{n}" for n in range(CLIENTS)]
            prompts = [noise() for _ in names]
            with ThreadPoolExecutor(CLIENTS) as pool:
                return seconds(lambda: list(pool.map(ask, names, prompts)))[0]

        kinds = ["plain", "one", "three"]
        times = {kind: [] for kind in kinds}
        batch("three")
        for turn in range(options.rounds):
            for kind in np.roll(kinds, turn):
                times[kind].append(batch(kind))
        rate = CLIENTS * options.tokens / np.median(times["plain"])
        print(f"{CLIENTS} plain clients: {rate:.0f} tokens a second")
        for kind in kinds[1:]:
            share, low, high = median_interval(100 * np.divide(times["plain"], times[kind]))
            print(f"  steerings of {kind}: {share:.1f}% ({low:.1f} to {high:.1f})")
        apart, _ = seconds(lambda: [ask(f"three{n}", noise()) for n in range(CLIENTS)])
        print(f"  together against one at a time: {apart / np.median(times['three']):.2f}x")
        short, long = (seconds(lambda k=k: ask("three0", noise(k), 1))[0] for k in (200, 2000))
        print(
            f"  prompts of 200 and 2,000 tokens: {short:.2f} s, {long:.2f} s, {long / short:.1f}x"
        )


def endurance(options, folder):
    without = ["heads"] * (options.engine == "vllm")
    files = shop.write(folder, without=without)
    limits = "--strength-range", -1, 1, "--cache-gb", 0.07, "--dtype", "float32"
    if options.engine == "vllm":
        # On a CPU it keeps a kernel for each size of batch, which would hide a leak of ours.
        limits += "--vllm=max_num_batched_tokens=64", "--vllm=max_num_seqs=32"
    with serving(options, files, folder, *limits) as (url, process):
        family = psutil.Process(process.pid)
        for seed, count in enumerate([1000] * 8):
            took, outcomes = seconds(lambda s=seed, c=count: soak(url, c, without, s))
            memory = sum(each.memory_info().rss for each in [family, *family.children(True)])
            print(f"{count} requests in {took:.0f} s: {dict(outcomes)}; {memory / 1e6:.0f} MB")


def serving(options, files, folder, *more):
    command = [options.steer] if options.steer else [sys.executable, "-m", "spherical_steering"]
    command += ["serve", *files, "--port", 0, "--engine", options.engine, "--cache-gb", 1]
    command += ["--dtype", options.dtype, *more, *(f"--vllm={each}" for each in options.vllm)]
    return launched(command, folder / "log", VLLM_CPU_CI_ENV="0")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--steer", help="the command, where the engine has its own environment")
    parser.add_argument("--engine", default="embedded")
    parser.add_argument("--vllm", nargs="*", default=[], metavar="NAME=VALUE")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--only", nargs="+", default=["throughput", "endurance"])
    options = parser.parse_args()
    silence_progress()
    random.seed(0)
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            globals()[name](options, Path(folder))


if __name__ == "__main__":
    main()
