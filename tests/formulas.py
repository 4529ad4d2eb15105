"""Each method's edit as its source states it: one vector at a time, in float64, under hooks."""

import math
from contextlib import ExitStack

import torch

from tests import reference

MODULES = {
    "block": ("", False),
    "input": ("", True),
    "heads": ("self_attn.o_proj", True),
    "attention": ("self_attn", False),
    "mlp": ("mlp", False),
    "attention_norm": ("input_layernorm", False),
    "mlp_norm": ("post_attention_layernorm", False),
    "middle": ("post_attention_layernorm", True),
}


def unit(vector):
    return vector / vector.norm()


def angular(h, amount, basis, degrees, adaptive):
    a, b = (basis @ h).tolist()
    if adaptive and a <= 0:
        return h
    now = math.atan2(b, a)
    to = now + min(amount, 1) * math.remainder(math.radians(degrees) - now, math.tau)
    placed = math.hypot(a, b) * (math.cos(to) * basis[0] + math.sin(to) * basis[1])
    return h - a * basis[0] - b * basis[1] + placed


def householder(h, amount, probe, **layers):
    if probe @ h > 0:
        return h
    x = h
    for name, layer in layers.items():
        x = layer[:, :-1] @ x + layer[:, -1]
        x = x.sigmoid() if name == "fourth" else x * (1 + torch.erf(x / math.sqrt(2))) / 2
    mirrored, gamma = h - 2 * (probe @ h) * probe / (probe @ probe), amount * math.pi * x
    between = torch.acos(unit(h) @ unit(mirrored))
    return (gamma.sin() * mirrored + (between - gamma).sin() * h) / between.sin()


def class_step(h, amount, probes, beta, chosen):
    chances = (probes @ unit(h)).softmax(0)
    doubt = (chances.sum() - chances[chosen]) - chances[chosen]
    return min(amount * max(0, (doubt.item() - beta) / (1 - beta)), 1), chances


def class_rotation(h, amount, target, probes, sizes, beta, gated, chosen=0):
    step, _ = class_step(h, amount * sizes[chosen].item(), probes, beta, chosen)
    return reference.rotate(h, target[chosen], step)


def class_flow(h, amount, target, probes, sizes, beta, gated, steps, chosen=0):
    """The gradient comes from autograd. The probes are the prototypes times κ, less a constant."""
    at = unit(h)
    for _ in range(steps):
        step, _ = class_step(at, amount * sizes[chosen].item(), probes, beta, chosen)
        with torch.enable_grad():
            free = at.clone().requires_grad_()
            logits = probes @ unit(free)
            # The same slope as log p's, in a form that does not vanish as p nears one.
            others = torch.cat([logits[:chosen], logits[chosen + 1 :]])
            (gradient,) = torch.autograd.grad(logits[chosen] - others.logsumexp(0), free)
        angle = step / steps * math.pi / 2
        at = math.cos(angle) * at + math.sin(angle) * unit(gradient)
    return h.norm() * at


def subspace(h, amount, target, sizes, probes, biases):
    axes = zip(target, sizes, probes, biases, strict=True)
    pull = sum(axis * size * (probe @ unit(h) + bias).sigmoid() for axis, size, probe, bias in axes)
    return reference.rotate(h, unit(pull), amount * pull.norm().item())


EDITS = {
    "class-rotation": class_rotation,
    "class-flow": class_flow,
    "subspace-rotation": subspace,
    "addition": lambda h, amount, vector: h + amount * vector,
    "scaling": lambda h, amount, gains: h * (1 + amount * gains),
    "projection": lambda h, amount, direction: h - min(amount, 1) * (h @ direction) * direction,
    "low-rank": lambda h, amount, basis, weight, bias: (
        h + amount * basis.T @ (weight @ h + bias - basis @ h)
    ),
    "plane-turn": angular,
    "pseudo-rotation": householder,
}


def edited(operator, h, strength, **more):
    gate = operator.gate
    if operator.name == "rotation":
        settings = (gate.beta, gate.kappa, strength, gate.centre, gate.direction) if gate else ()
        return reference.rotate(
            h, operator.target, operator.alpha, *settings or (None, None, strength)
        )
    amount = strength * operator.alpha
    if gate is not None:
        doubt = -math.tanh(gate.kappa * (unit(h) @ gate.direction - gate.centre))
        amount *= max(0, (doubt - gate.beta) / (1 - gate.beta))
    parts = {k: v.double() if torch.is_tensor(v) else v for k, v in operator.parts.items()}
    return EDITS[operator.name](h.double(), amount, **parts, **more).float()


def hook(model, site, change):
    """`change` takes and gives the [tokens, width] states of a Llama-like model's one row."""
    name, before = MODULES[site[1]]
    module = model.model.layers[site[0]].get_submodule(name)
    if before:
        return module.register_forward_pre_hook(lambda _, x: (change(x[0][0])[None], *x[1:]))

    def after(_module, _inputs, output):
        is_tuple = isinstance(output, tuple)
        changed = change((output[0] if is_tuple else output)[0])[None]
        return (changed, *output[1:]) if is_tuple else changed

    return module.register_forward_hook(after)


def steered_columns(positions, prompt, total):
    edge = min(7, prompt // 2)
    return {
        "response": range(prompt - 1, total),
        "all": range(total),
        "last": [prompt - 1],
        "edges": [*range(edge), *range(prompt - edge, prompt)],
    }[positions]


@torch.no_grad()
def logits(model, ids, prompt, steering, strength=1.0):
    columns = steered_columns(steering.positions, prompt, len(ids))

    def change(operator):
        return lambda states: torch.stack(
            [edited(operator, h, strength) if n in columns else h for n, h in enumerate(states)]
        )

    with ExitStack() as hooks:
        for site, operator in steering.operators.items():
            hooks.enter_context(hook(model, site, change(operator)))
        return model(torch.tensor([ids]), use_cache=False).logits[0]


def scores(model, tokenizer, examples, steering, strength=1.0):
    result = []
    for example in examples:
        prompt = reference.token_ids(tokenizer, example.prompt)
        for answer in tokenizer(example.answers, add_special_tokens=False).input_ids:
            rows = logits(model, prompt + answer, len(prompt), steering, strength)
            rows = rows[len(prompt) - 1 : -1].log_softmax(-1)
            result.append(rows[range(len(answer)), answer].sum().item())
    return result


@torch.no_grad()
def states(model, examples, site):
    """For each encoded example, [answers] of [answer tokens, width] at a site."""
    seen = []
    with hook(model, site, lambda hidden: seen.append(hidden.double()) or hidden):
        for example in examples:
            for answer in example.answers:
                model(torch.tensor([[*example.prompt, *answer]]).long(), use_cache=False)
    rows = iter(seen)
    return [[next(rows)[len(e.prompt) :] for _ in e.answers] for e in examples]
