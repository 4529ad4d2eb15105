"""Times `caa` beside the steering-vectors package, which runs in an environment of its own.

python -m benchmarks.caa_peer CAA_FILE --peer-python ENVIRONMENT/bin/python
"""

import argparse
import json
import subprocess
import sys
import time

import torch

MODEL, LAYER = "HuggingFaceTB/SmolLM2-135M-Instruct", 15


def peer():
    """Runs in the other environment, where this package is not installed."""
    from steering_vectors import train_steering_vector
    from transformers import AutoModelForCausalLM, AutoTokenizer

    job = json.load(sys.stdin)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, job["dtype"]))
    tokenizer, pairs, times = (
        AutoTokenizer.from_pretrained(MODEL),
        list(map(tuple, job["pairs"])),
        {},
    )
    options = {"layers": [LAYER], "read_token_index": -2}
    train_steering_vector(model, tokenizer, pairs[:2], **options)
    for size in (1, 8, 32):
        start = time.perf_counter()
        vector = train_steering_vector(model, tokenizer, pairs, batch_size=size, **options)
        times[size] = time.perf_counter() - start
    json.dump({"times": times, "vector": vector.layer_activations[LAYER].tolist()}, sys.stdout)


def main():
    import spherical_steering as ss
    from benchmarks.measuring import seconds
    from spherical_steering.models.loading import load_model, silence_progress

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples")
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--count", type=int, default=64)
    parser.add_argument("--dtype", default="bfloat16")
    options = parser.parse_args()
    silence_progress()
    examples = [
        ss.Example(f"{each.prompt}\n", [each.positives[0].strip()], [each.negatives[0].strip()])
        for each in ss.load_examples(options.examples)[: options.count]
    ]
    model, tokenizer = load_model(MODEL, options.dtype)
    settings = {"method": "caa", "layers": LAYER, "scale": 1, "template": "raw"}
    ours, steering = seconds(lambda: ss.fit(model, tokenizer, examples, **settings), 3)
    job = {"dtype": options.dtype, "pairs": [[e.prompt + a for a in e.answers] for e in examples]}
    command = [options.peer_python, __file__, "peer"]
    result = json.loads(subprocess.check_output(command, input=json.dumps(job), text=True))
    vectors = torch.tensor(result["vector"]), steering.operators[ss.Site(LAYER)].vector
    print(f"{len(examples)} pairs: {ours:.2f} s; cosine {torch.cosine_similarity(*vectors, 0):.4f}")
    for size, took in result["times"].items():
        print(f"  steering-vectors, batch {size}: {took:.1f} s, {took / ours:.1f}x")


if __name__ == "__main__":
    peer() if sys.argv[1:] == ["peer"] else main()
