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
        own = model(flowers).logits
        model(fitted)
    wanted, unwanted = (each.flatten(0, 1) for each in outputs)
    steerings = {
        "fitted": ss.from_activations(model, wanted, unwanted, module=name, alpha=1, gate=False),
        "random": ss.from_vector(model, torch.randn(wanted.shape[-1]), module=name, alpha=1),
    }

    def labels(logits):
        return Counter(model.config.id2label[n].split(",")[0] for n in logits.argmax(-1).tolist())

    print(f"The flower's own crops: {labels(own)}")
    for kind, step in [("fitted", 0), ("fitted", 0.4), ("fitted", 0.6), ("random", 0.6)]:
        with ss.steer(model, steerings[kind], step):
            print(f"{kind} direction at {name}, step {step}: {labels(model(unseen).logits)}")


if __name__ == "__main__":
    main()
