"""The targets for an H100-class card, on a Llama-3.1-8B-shaped model with random weights.

python -m benchmarks.gpu            # needs no download
python -m benchmarks.gpu --small    # checks the script itself, on any machine
"""

import argparse

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import spherical_steering as ss
from benchmarks.measuring import seconds
from benchmarks.synthetic import questions, random_rotation, steering_at
from tests import reference
from tests.tiny import TOKENIZER

EIGHT_B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
SMALL = dict(zip(EIGHT_B, (272, 64, 128, 2, 4, 2), strict=True))
MEASURES = ("rotation", "decoding", "scoring", "fitting")


def timed(work, repeats=1):
    def finished():
        result = work()
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        return result

    return seconds(finished, repeats)[0]


def rotation(model, scale):
    operator = random_rotation(model.config.hidden_size).to(model.device)
    hidden = torch.randn(int(2**17 * scale), operator.width, dtype=model.dtype, device=model.device)
    strengths, copy = torch.ones_like(hidden[:, :1], dtype=torch.float32), torch.empty_like(hidden)
    fused = torch.compile(operator.__call__, fullgraph=True, dynamic=False)
    torch.testing.assert_close(fused(hidden, strengths), operator(hidden, strengths))
    works = (lambda: copy.copy_(hidden)), (lambda: fused(hidden, strengths))
    copying, turning = (timed(work, 20) for work in works)
    print(f"The compiled rotation: {copying / turning:.0%} of copy bandwidth (target 80%)")


def decoding(model, scale):
    depth, tokens = model.config.num_hidden_layers, max(8, int(256 * scale))
    prompt = torch.arange(5, 37, device=model.device)[None]
    options = {"cache_implementation": "static", "do_sample": False, "pad_token_id": 0}

    def write():
        """With a static cache, transformers compiles decoding into CUDA graphs."""
        model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens, **options)

    timed(write, 3)
    plain = timed(write, 5)
    for layers, target in (([depth // 2], 1), (range(depth), 5)):
        with ss.steer(model, steering_at(model, layers)):
            timed(write, 3)
            extra = timed(write, 5) / plain - 1
        print(f"Compiled decoding, {len(layers)} layers: {extra:+.1%} (target {target}%)")


def scoring(model, scale):
    examples = questions(max(2, int(64 * scale)))
    steering = steering_at(model, [model.config.num_hidden_layers // 2])
    ours = timed(lambda: ss.score(model, TOKENIZER, examples, steering), 3)
    loop = timed(lambda: reference.scores(model, TOKENIZER, examples, steering))
    print(f"Scoring: {ours:.2f} s, {loop / ours:.1f}x one answer a pass (target 20x)")


def fitting(model, scale):
    count, has_card = max(4, int(400 * scale)), torch.accelerator.is_available()
    if has_card:
        torch.accelerator.reset_peak_memory_stats()
    took = timed(lambda: ss.fit(model, TOKENIZER, questions(count)))
    peak = torch.accelerator.max_memory_allocated() / 1e9 if has_card else np.nan
    print(f"A default fit on {count} questions: {took:.0f} s, {peak:.1f} GB (targets 120 and 40)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=MEASURES)
    options = parser.parse_args()
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None and not options.small:
        parser.error("There is no accelerator here. --small checks the script on a CPU.")
    torch.manual_seed(0)
    shape = SMALL if options.small else EIGHT_B
    with torch.device(device or "cpu"):
        config = LlamaConfig(**shape, max_position_embeddings=256 if options.small else 8192)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if device is None:
        model.float()
    for name in options.only:
        globals()[name](model, 0.01 if options.small else 1)


if __name__ == "__main__":
    main()
