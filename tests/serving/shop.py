"""A tiny model with steerings of several kinds, and the answers that a server owes for them."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import torch

import spherical_steering as ss
from spherical_steering.geometry.classes import ClassRotation
from spherical_steering.geometry.linear import Scaling
from spherical_steering.geometry.sphere import unit
from tests.tiny import fit_paper, make_model, make_tokenizer

TOKENIZER = make_tokenizer(chat=True)
# Longer than a block of either engine's cache.
LONG = "".join(random.Random(0).choices("abcdefgh ", k=300))
NEW_TOKENS = 12


@cache
def stock(family="llama"):
    """vLLM's CPU attention has no kernel for heads narrower than 32."""
    model = make_model(family, hidden_size=128, head_dim=32)
    draw = torch.Generator().manual_seed(0)
    targets = unit(torch.randn(3, 128, generator=draw))
    raw, chat = (
        {"tokenizer": TOKENIZER, "template": name, "beta": -3.0} for name in ("raw", "chat")
    )
    turn = fit_paper(model, **raw, layers=[1, 2])

    def like(operators, **origin):
        return ss.Steering(operators, turn.origin.model_copy(update=origin))

    return model, {
        "turn": turn,
        "every": fit_paper(model, **raw, positions="all"),
        "talk": fit_paper(model, **chat, layers=[2]),
        "add": ss.from_vector(model, targets[0], layer=1, scale=12, positions="response"),
        "edges": like({ss.Site(0): ss.Addition(12 * targets[1])}, positions="edges"),
        "mood": like(
            {ss.Site(2): ClassRotation(targets, 2 * targets, torch.ones(3), -1.0, True, alpha=0.5)},
            classes=["calm", "glad", "sad"],
        ),
        "heads": like({ss.Site(1, "heads"): Scaling(30 * targets[2].sign())}, positions="last"),
    }


def write(folder, family="llama", without=()):
    """The model in `folder`/model, and the files."""
    model, steerings = stock(family)
    for part in (model, TOKENIZER):
        part.save_pretrained(folder / "model")
    for name, steering in steerings.items():
        identity = steering.origin.model.model_copy(update={"name": str(folder / "model")})
        moved = replace(steering, origin=steering.origin.model_copy(update={"model": identity}))
        moved.save(folder / f"{name}.safetensors")
    return [str(folder / f"{name}.safetensors") for name in steerings if name not in without]


def owed(name, prompt, strength=1.0, target=None, family="llama", tokens=NEW_TOKENS, **options):
    model, steerings = stock(family)
    chosen = [steerings[each] for each in name.split("+") if each != "model"] or None
    template = "raw" if isinstance(prompt, str) else "chat"
    options |= {"template": template, "max_new_tokens": tokens, "do_sample": False}
    return ss.generate(model, TOKENIZER, [prompt], chosen, strength, target=target, **options)[0]


def ask(client, name, prompt, strength=None, target=None, stream=False, **options):
    extra = {"strength": strength, "target": target} | options.pop("extra", {})
    options = {"temperature": 0, "max_tokens": NEW_TOKENS, "stream": stream} | options
    if isinstance(prompt, str):
        reply = client.completions.create(model=name, prompt=prompt, extra_body=extra, **options)
        return "".join(each.choices[0].text for each in (reply if stream else [reply]))
    reply = client.chat.completions.create(model=name, messages=prompt, extra_body=extra, **options)
    if stream:
        return "".join(each.choices[0].delta.content for each in reply)
    return reply.choices[0].message.content


def mixed(without=()):
    """Requests for one batch, each as the arguments of `ask` and of `owed`."""
    chat = [{"role": "user", "content": "Is ice hot?"}]
    rows = [("model", "Is ice hot?"), ("model", chat), ("talk", chat), ("talk", chat, 0.5)]
    rows += [(name, "Is ice hot?") for name in ("turn", "every", "add", "edges", "heads")]
    rows += [(name, LONG) for name in ("model", "turn", "every", "edges")]
    rows += [("turn", "", 1.0), ("turn", "Is ice hot?", 0.0), ("turn", "Is ice hot?", -1.0)]
    rows += [("mood", "Is ice hot?", 1.0, target) for target in ("glad", "sad")]
    rows += [("turn+every+add", "Is ice hot?", [0.5, 1.0, 0.25]), ("add+mood", LONG, 1.0, "calm")]
    return [row for row in rows if row[0] not in without]


def check_mixed_batch(client, without=(), family="llama"):
    rows = mixed(without)
    wanted = [owed(*row, family=family) for row in rows]
    for (name, prompt, *rest), text in zip(rows, wanted, strict=True):
        is_plain = name == "model" or rest[:1] == [0]
        assert (text == owed("model", prompt, family=family)) == is_plain, (name, prompt, rest)
    with ThreadPoolExecutor(len(rows)) as pool:
        for stream in (False, True):
            assert list(pool.map(lambda row, s=stream: ask(client, *row, stream=s), rows)) == wanted


def check_nothing_leaks(client, family="llama"):
    """One after another, so that a prefix cache has its chance."""
    prompt = f"Leak? {LONG}"
    for name, strength in (("every", 1.0), ("model", 0), ("every", 0.5), ("turn", 1.0)):
        assert ask(client, name, prompt, strength) == owed(name, prompt, strength, family=family)
    # An answer that was steered while it was written is plain once it is part of a prompt.
    model, steerings = stock(family)
    # On this prompt no two tokens come within 0.005 of a tie, which rounding could break.
    ids = TOKENIZER("Why?", return_tensors="pt").input_ids
    options = {"do_sample": False, "eos_token_id": -1, "pad_token_id": 0}
    with ss.steer(model, steerings["turn"]):
        longer = model.generate(ids, max_new_tokens=300, **options)
    request = {"temperature": 0, "extra_body": {"ignore_eos": True}}
    first = client.completions.create(model="turn", prompt="Why?", max_tokens=300, **request)
    assert first.choices[0].text == TOKENIZER.decode(longer[0, ids.shape[1] :], True)
    for name, strength in (("turn", 1), ("model", 0)):
        with ss.steer(model, steerings["turn"], strength):
            wanted = model.generate(longer, max_new_tokens=NEW_TOKENS, **options)[0, -NEW_TOKENS:]
        later = client.completions.create(
            model=name, prompt=longer[0].tolist(), max_tokens=NEW_TOKENS, **request
        )
        assert later.choices[0].text == TOKENIZER.decode(wanted, True)
