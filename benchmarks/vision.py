"""The path for any module, on real weights: a ViT is made to see flowers in a temple.

python -m benchmarks.vision
"""

from collections import Counter

import torch
from sklearn.datasets import load_sample_image
from transformers import ViTForImageClassification

import spherical_steering as ss

MODEL, LAYER, CROPS, SIZE = "google/vit-base-patch16-224", 8, 16, 224


def photograph(name):
    """One of scikit-learn's two, scaled as the model expects."""
    return torch.tensor(load_sample_image(name)).permute(2, 0, 1) / 127.5 - 1


def crops(pixels):
    tops, lefts = (torch.randint(length - SIZE, [CROPS]) for length in pixels.shape[1:])
    return torch.stack(
        [pixels[:, y : y + SIZE, x : x + SIZE] for y, x in zip(tops, lefts, strict=True)]
    )


@torch.no_grad()
def main():
    torch.manual_seed(0)
    model = ViTForImageClassification.from_pretrained(MODEL)
    name = [n for n, part in model.named_modules() if type(part).__name__ == "ViTLayer"][LAYER]
    # The flower fills only the middle of its photograph.
    flowers = crops(photograph("flower.jpg")[:, 90:340, 180:440])
    unseen, fitted = map(crops, photograph("china.jpg").chunk(2, -1))
    with ss.record(model, name) as outputs:
        flower = model(flowers).logits.softmax(-1).mean(0).argmax()
        model(fitted)
    wanted, unwanted = (each.flatten(0, 1) for each in outputs)
    steerings = {
        "fitted": ss.from_activations(model, wanted, unwanted, module=name, alpha=1, gate=False),
        "random": ss.from_vector(model, torch.randn(wanted.shape[-1]), module=name, alpha=1),
    }
    labels = model.config.id2label
    print(f"{name}. The flower is taken for: {labels[flower.item()]}")
    for kind, step in [("fitted", 0), ("fitted", 0.4), ("fitted", 0.6), ("random", 0.6)]:
        with ss.steer(model, steerings[kind], step):
            seen = model(unseen).logits.argmax(-1)
        commonest = Counter(labels[label].split(",")[0] for label in seen.tolist()).most_common(2)
        print(f"{kind}, step {step}: {int((seen == flower).sum())} of {CROPS} flowers; {commonest}")


if __name__ == "__main__":
    main()
