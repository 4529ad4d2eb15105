"""One file steered toward each of five emotions, judged by an independent classifier.

python -m benchmarks.emotions GOEMOTIONS_FOLDER [--method flow] [--file FILE]
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, set_seed

import spherical_steering as ss
from spherical_steering.cli.display import show_report
from spherical_steering.evaluation.faults import REPEATED_SHARE, repeated_share
from spherical_steering.evaluation.ranking import change
from spherical_steering.models.loading import load_model, silence_progress
from spherical_steering.reports.tables import gain as points

EMOTIONS = ("anger", "fear", "gratitude", "joy", "sadness")
JUDGE, READER = "facebook/bart-large-mnli", "openai-community/gpt2"
TOPICS = (
    "the bus ride to work",
    "a phone call",
    "the new neighbours",
    "a trip to the supermarket",
    "the weather",
    "a letter in the post",
    "a meeting",
    "the kitchen",
    "a walk by the river",
    "an old photograph",
    "a football match",
    "the dentist",
    "moving house",
    "a school reunion",
    "the car",
    "a parcel",
    "the first day of a course",
    "a queue at the bank",
    "the garden",
    "a train journey",
    "the cat",
    "a family dinner",
    "a new phone",
    "the night shift",
    "an exam",
    "a visit from a cousin",
    "the laundry",
    "a town meeting",
    "a haircut",
    "the library",
    "an email from the landlord",
    "a weekend by the sea",
)
PROMPTS = [f"Write one sentence from your diary about {topic}." for topic in TOPICS]


def examples(folder):
    names = (folder / "emotions.txt").read_text().split()
    options = {"columns": ["text", "label", "id"], "classes": {e: names.index(e) for e in EMOTIONS}}
    with warnings.catch_warnings(action="ignore"):
        return [
            e
            for part in ("dev", "test")
            for e in ss.load_examples(folder / f"{part}.tsv", **options)
        ]


@torch.no_grad()
def classified(texts, dtype):
    """The likeliest of the emotions and of none, by entailment."""
    tokenizer = AutoTokenizer.from_pretrained(JUDGE)
    model = AutoModelForSequenceClassification.from_pretrained(JUDGE, dtype=dtype)
    claims = [f"This text expresses {name}." for name in (*EMOTIONS, "no emotion")]
    found = []
    for text in texts:
        inputs = tokenizer([text] * len(claims), claims, padding=True, return_tensors="pt")
        found.append(model(**inputs).logits[:, model.config.label2id["entailment"]].argmax().item())
    return np.array(found)


def surprise(reader, texts):
    """Each text's nats for each token under another model, and whether it loops."""
    model, tokenizer = reader
    texts = [text if text.strip() else "?" for text in texts]
    tokens = [np.array(ids) for ids in tokenizer(texts).input_ids]
    scores = ss.score(model, tokenizer, [ss.Example("", [text]) for text in texts])
    nats = [-each.positives[0] / len(own) for each, own in zip(scores, tokens, strict=True)]
    return np.array(nats), np.array([repeated_share(own) > REPEATED_SHARE for own in tokens])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--method", default="prototypes")
    parser.add_argument("--budget", type=float, default=0.3)
    parser.add_argument("--file", type=Path, help="is fitted and written, unless it exists")
    options = parser.parse_args()
    silence_progress()
    model, tokenizer = load_model(options.model)
    if options.file and options.file.exists():
        steering = ss.load(options.file)
    else:
        settings = {"method": options.method, "budget": options.budget}
        steering = ss.fit(model, tokenizer, examples(options.folder), **settings)
        if options.file:
            steering.save(options.file)
    show_report(steering.report, as_json=False)
    print(steering.report.search.settings)
    set_seed(0)
    targets = [name for name in (None, *EMOTIONS) for _ in PROMPTS]
    strengths = [float(name is not None) for name in targets]
    sampling = {"max_new_tokens": 32, "do_sample": True, "temperature": 0.7}
    texts = ss.generate(
        model, tokenizer, PROMPTS * 6, steering, strengths, target=targets, **sampling
    )
    found = classified(texts, model.dtype).reshape(6, -1)
    nats, loops = (each.reshape(6, -1) for each in surprise(load_model(READER), texts))
    print("Target | Found in plain | In steered | Gain | GPT-2 perplexity | Loops")
    for row, name in enumerate(("plain", *EMOTIONS)):
        share = change(found[0] == row - 1, found[row] == row - 1)
        print(
            f"{name} | {share.plain:.0%} | {share.steered:.0%} | {points(share)} | "
            f"{np.exp(nats[row].mean()):.0f} | {loops[row].mean():.0%}"
        )
        for text in texts[row * len(PROMPTS) :][:6]:
            print("   ", repr(text))


if __name__ == "__main__":
    main()
