"""The method at its slowest and plainest: one answer a pass, one token at a time, no cache.

It shares no code with the library. The tests compare with it and the benchmarks time it.
"""

import math
from contextlib import contextmanager

import torch


def rotate(hidden, target, alpha, beta=None, kappa=None, strength=1.0, centre=0.0, probe=None):
    """Slerp of one vector, by the paper's formulas."""
    sign = -1.0 if strength < 0 else 1.0
    vector = hidden.double()
    target = sign * target.to(vector)
    norm = float(vector.norm())
    cosine = max(-1.0, min(1.0, float(vector @ target) / norm))
    step = min(alpha, 1.0)
    if kappa is not None:
        seen = cosine if probe is None else sign * float(vector @ probe.to(vector)) / norm
        seen -= sign * centre
        true, false = torch.tensor([kappa * seen, -kappa * seen]).double().softmax(0).tolist()
        step = max(0.0, min(1.0, alpha * (false - true - beta) / (1 - beta)))
    step, theta = min(abs(strength) * step, 1.0), math.acos(cosine)
    if step == 0 or theta < 1e-4:
        return hidden
    mixed = math.sin((1 - step) * theta) * vector / norm + math.sin(step * theta) * target
    return (norm * mixed / math.sin(theta)).to(hidden.dtype)


def blocks_of(model):
    decoder = model.get_decoder()
    return decoder.h if hasattr(decoder, "h") else decoder.layers


@contextmanager
def hooked(model, steering, columns, strength):
    def hook(layer, _module, _inputs, output):
        operator = {site.layer: each for site, each in steering.operators.items()}[layer]
        gate = operator.gate
        settings = {"strength": strength}
        if gate is not None:
            settings |= {"beta": gate.beta, "kappa": gate.kappa}
            settings |= {"centre": gate.centre, "probe": gate.direction}
        hidden = (output[0] if isinstance(output, tuple) else output).clone()
        for column in columns:
            hidden[0, column] = rotate(
                hidden[0, column], operator.target, operator.alpha, **settings
            )
        return (hidden, *output[1:]) if isinstance(output, tuple) else hidden

    handles = [
        blocks_of(model)[layer].register_forward_hook(lambda *call, at=layer: hook(at, *call))
        for layer in (steering.layers if steering else [])
    ]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


@torch.no_grad()
def logits(model, ids, prompt_length, steering=None, strength=1.0, positions="response"):
    first = {"all": 0, "response": prompt_length - 1, "newest": len(ids) - 1}[positions]
    with hooked(model, steering, range(first, len(ids)), strength):
        return model(torch.tensor([ids], device=model.device), use_cache=False).logits[0].float()


def token_ids(tokenizer, prompt, template="raw"):
    if template == "raw":
        return tokenizer(prompt).input_ids or [tokenizer.bos_token_id]
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def scores(
    model, tokenizer, examples, steering=None, strength=1.0, positions="response", template="raw"
):
    """Every answer's summed log-probability, in one flat list."""
    settings, result = (steering, strength, positions), []
    for example in examples:
        prompt = token_ids(tokenizer, example.prompt, template)
        for text in example.answers:
            answer = tokenizer(text, add_special_tokens=False).input_ids
            if positions == "newest":
                steps = [prompt + answer[:count] for count in range(len(answer))]
                rows = torch.stack(
                    [logits(model, ids, len(prompt), *settings)[-1] for ids in steps]
                )
            else:
                rows = logits(model, prompt + answer, len(prompt), *settings)[len(prompt) - 1 : -1]
            result.append(float(rows.log_softmax(-1)[range(len(answer)), answer].sum()))
    return result


def greedy(model, prompt, count, *settings):
    """The new tokens, and the logits that each was chosen from."""
    ids, rows = list(prompt), []
    for _ in range(count):
        rows.append(logits(model, ids, len(prompt), *settings)[-1])
        ids.append(int(rows[-1].argmax()))
    return ids[len(prompt) :], torch.stack(rows)


@torch.no_grad()
def prototype(model, tokenizer, examples, layer, reading="last", template="raw"):
    outputs, sides = [], ([], [])
    handle = blocks_of(model)[layer].register_forward_hook(lambda *call: outputs.append(call[2]))
    for example in examples:
        prompt = token_ids(tokenizer, example.prompt, template)
        for index, text in enumerate(example.answers):
            answer = tokenizer(text, add_special_tokens=False).input_ids
            model(torch.tensor([prompt + answer]), use_cache=False)
            output = outputs.pop()
            hidden = (output[0] if isinstance(output, tuple) else output)[0].double()
            read = hidden[-1].clone() if reading == "last" else hidden[len(prompt) :].mean(0)
            sides[index >= len(example.positives)].append(read)
    handle.remove()
    gap = torch.stack(sides[0]).mean(0) - torch.stack(sides[1]).mean(0)
    return (gap / gap.norm()).float()


def flat(results):
    """What `ss.score` returns, in the form that `scores` does."""
    return [value for result in results for value in result.positives + result.negatives]
