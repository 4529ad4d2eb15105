"""Trains a small top-k SAE in sparsify's format, for models that have no published one at hand.

python -m benchmarks.small_sae TEXT_FILE FOLDER --model MODEL --module transformer.h.6
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file

import spherical_steering as ss
from spherical_steering.models.loading import load_model

WINDOWS, WINDOW, FEATURES, K, STEPS, BATCH = 768, 64, 2048, 32, 500, 512


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="its lines' first tab-separated cells are read")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--module", required=True)
    options = parser.parse_args()
    torch.manual_seed(0)
    model, tokenizer = load_model(options.model)
    text = " ".join(line.split("\t")[0] for line in options.text.read_text().splitlines())
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0, : WINDOWS * WINDOW]
    with torch.no_grad(), ss.record(model, options.module) as outputs:
        for batch in ids.view(-1, WINDOW).split(16):
            model.base_model(batch)
    # A window's first token has a huge norm.
    states = torch.cat(outputs)[:, 1:].flatten(0, 1)
    decoder = torch.nn.functional.normalize(torch.randn(FEATURES, states.shape[1]))
    parts = {"encoder.weight": decoder.clone(), "encoder.bias": torch.zeros(FEATURES)}
    parts |= {"W_dec": decoder, "b_dec": states.mean(0)}
    optimiser = torch.optim.Adam([part.requires_grad_() for part in parts.values()], 3e-3)
    for _ in range(STEPS):
        batch = states[torch.randint(len(states), [BATCH])] - parts["b_dec"]
        top = (batch @ parts["encoder.weight"].T + parts["encoder.bias"]).relu().topk(K)
        rebuilt = torch.nn.functional.embedding_bag(
            top.indices, decoder, per_sample_weights=top.values, mode="sum"
        )
        loss = (rebuilt - batch).square().sum() / batch.square().sum()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    folder = options.folder / options.module
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: part.detach() for name, part in parts.items()}, folder / "sae.safetensors")
    config = {"d_in": states.shape[1], "k": K, "num_latents": FEATURES, "activation": "topk"}
    (folder / "cfg.json").write_text(json.dumps(config))
    print(f"{folder}: {1 - loss.item():.0%} of the variance explained on the last batch")


if __name__ == "__main__":
    main()
