"""How time and memory grow with the input, through Python and the command line.

python -m benchmarks.scaling [--only growth fitting commands peak] [--model MODEL]
"""

import argparse
import random
import string
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import nn

import spherical_steering as ss
from benchmarks.measuring import peak_megabytes, seconds
from benchmarks.synthetic import questions, steering_at
from spherical_steering.models.kernels import onednn_forward, suits_onednn
from spherical_steering.models.loading import load_model, silence_progress
from tests.tiny import fit_paper, make_model, make_tokenizer, planted, taught, write_pairs
from tests.watching import packed_batches

TOKENIZER = make_tokenizer(chat=True)
MEASURES = ("growth", "fitting", "commands", "peak")
MEASURED = """
import atexit, sys
from spherical_steering.cli import main
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
main()
"""


def examples(count=20, prompt=20, answers=2, answer=8):
    chance = random.Random(0)

    def texts(number, length):
        return ["".join(chance.choices(string.ascii_letters, k=length)) for _ in range(number)]

    sides = partial(texts, answers // 2, answer)
    return [ss.Example(text, sides(), sides()) for text in texts(count, prompt)]


def growth(*_):
    model = make_model(max_position_embeddings=4096)
    steering = fit_paper(model, TOKENIZER, examples(), template="raw")
    shapes = {
        "1,000 to 10,000 examples": ("count", 1000, {}),
        "the same, one-token answers": ("count", 1000, {"answer": 1}),
        "the same, chat template": ("count", 1000, {}),
        "200 to 2,000 prompt tokens": ("prompt", 200, {}),
        "20 to 200 answers": ("answers", 20, {}),
    }
    for name, (size, small, rest) in shapes.items():
        template, figures = "chat" if "chat" in name else "raw", []
        works = {
            "score": partial(ss.score, model, TOKENIZER, steering=steering, template=template),
            "given fit": partial(fit_paper, model, TOKENIZER, template=template),
            "generate": lambda own, t=template: ss.generate(
                model, TOKENIZER, [e.prompt for e in own], steering, template=t, max_new_tokens=4
            ),
        }
        sets = [examples(**{size: count}, **rest) for count in (small, 10 * small)]
        for label, work in works.items():
            few, many = (
                seconds(partial(work, own), r)[0] for own, r in zip(sets, (3, 1), strict=True)
            )
            figures.append(f"{label} {few:.2f} s to {many:.2f} s, {many / few:.1f}x")
        print(f"{name}: {'; '.join(figures)}")


def command(*words):
    """Seconds, and the peak memory in megabytes."""
    line = [sys.executable, "-c", MEASURED, *map(str, words)]
    took, done = seconds(lambda: subprocess.run(line, capture_output=True, text=True))
    assert done.returncode in (0, 3), done.stderr
    return took, peak_megabytes(done.stderr)


def fitting(_, folder):
    for part in (taught(), make_tokenizer()):
        part.save_pretrained(folder / "model")
    for count in (10, 1000, 10_000):
        write_pairs(data := folder / "pairs.csv", planted(count))
        write_pairs(new := folder / "new.csv", planted(count, seed=1))
        file = folder / "s.safetensors"
        lines = {
            "fit": [folder / "model", data, "-o", file],
            "evaluate": [file, new],
            "report": [file, new, "-o", folder / "page.html"],
            "export": [file, "--data", new, "-o", folder / "v.gguf"],
            "compare": [folder / "model", data, "--keep", folder],
        }
        for name, words in lines.items():
            took, megabytes = command(name, *words)
            print(f"{count} examples, steer {name}: {took:.1f} s and {megabytes:.0f} MB")


def commands(*_):
    file = Path(__file__).parents[1] / "tests" / "fixtures" / "format1-refined.safetensors"
    for words in (["--help"], ["inspect", file]):
        took = sorted(command(*words)[0] for _ in range(7))[3]
        print(f"steer {words[0]}: {took:.2f} s")


@torch.no_grad()
def peak(options, _):
    """Only the linear layers' products count as work, on the tokens that had to be run."""
    model, tokenizer = load_model(options.model, options.dtype, "cpu")
    square, rates = nn.Linear(2048, 2048, bias=False, dtype=model.dtype), []
    for product in [square, *[partial(onednn_forward, square)] * suits_onednn(square)]:
        took, _ = seconds(partial(product, square.weight.detach().clone()), 7)
        rates.append(2 * 2048**3 / took)
    asked, steering = questions(options.questions), steering_at(model, [1])
    ss.score(model, tokenizer, asked[:1], steering, template="raw")
    with packed_batches() as batches:
        took, _ = seconds(lambda: ss.score(model, tokenizer, asked, steering, template="raw"))
    tokens = sum(each.input_ids.numel() for each in batches)
    reads = sum(len(each.reads.unique()) for each in batches)
    blocks = sum(each.numel() for each in model.model.layers.parameters() if each.ndim == 2)
    rate = 2 * (blocks * tokens + model.lm_head.weight.numel() * reads) / took
    print(
        f"Scoring {tokens} tokens: {took:.1f} s, {rate / 1e9:.0f} GFLOP/s, "
        f"{rate / max(rates):.0%} of a large product's {max(rates) / 1e9:.0f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for peak")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--questions", type=int, default=32)
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=MEASURES)
    options = parser.parse_args()
    silence_progress()
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            globals()[name](options, Path(folder))


if __name__ == "__main__":
    main()
