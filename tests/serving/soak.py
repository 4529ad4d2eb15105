"""Many mixed requests at once, with bad ones and clients that leave, against the tiny model."""

import json
import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import openai

from tests.serving import shop
from tests.serving.running import client_of, fetch, sent, wait_for

CLIENTS = 16
BAD = [("gone", "a"), ("turn", "a", 7.0), ("turn", "a" * 2000), ("mood", "a"), ("model", "a", 1.0)]


def metric(url, name):
    text = fetch("GET", f"{url}/metrics").data.decode()
    return float(re.search(rf"^{name} (\S+)", text, re.MULTILINE)[1])


@cache
def _owed(without):
    return [(row, shop.owed(*row)) for row in shop.mixed(without)]


def soak(url, count, without=(), seed=0):
    """How each request ended. A hang raises."""
    client, owed = client_of(url), _owed(tuple(without))

    def one(number):
        chance = random.Random(f"{seed} {number}")
        kind = chance.choices(["answered", "refused", "left"], [7, 1.5, 1.5])[0]
        if kind == "answered":
            row, wanted = chance.choice(owed)
            return (
                kind if shop.ask(client, *row, stream=chance.random() < 0.5) == wanted else "wrong"
            )
        if kind == "left":
            _leave(url, chance)
            return kind
        try:
            shop.ask(client, *chance.choice(BAD))
        except (openai.BadRequestError, openai.NotFoundError):
            return kind
        return "wrong"

    with ThreadPoolExecutor(CLIENTS) as pool:
        outcomes = Counter(pool.map(one, range(count)))
    wait_for(lambda: metric(url, "steer_active_requests") == 0)
    return outcomes


def _leave(url, chance):
    """Half way through the body, straight after it, or once the answer has begun."""
    when = chance.randrange(3)
    body = {"model": "every", "prompt": "a", "max_tokens": 900, "ignore_eos": True}
    content = json.dumps(body | {"stream": when == 2})
    with sent(url, content if when else content[:9], len(content)) as raw:
        if when == 2:
            raw.recv(1)
