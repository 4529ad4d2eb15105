"""Finds answers that loop, are empty, ignore their prompt, are garbled or lose their content."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from spherical_steering.data.content import with_content
from spherical_steering.data.rendering import Encoded, Tokens
from spherical_steering.evaluation.ranking import change
from spherical_steering.evaluation.scoring import score_answers
from spherical_steering.evaluation.setting import Setting
from spherical_steering.steering.report import Fault

# An answer loops when more than this share of its runs of four tokens have come before.
REPEATED_SHARE = 0.3
# It ignores its prompt when the plain model finds it hardly likelier there than after another.
TOPIC_NATS = 2.0
# It is garbled when, for each token, it surprises the plain model this much more than nine in
# ten of the plain answers and the positives do.
GARBLED_NATS = 0.75
# A rise in the share of faulty answers that matters.
RISE = 0.15
# Among few long answers, only a large rise is worth a doubt.
LONG_RISE = 0.4
# A plain model often has less than half of the content to lose.
CONTENT_RISE = 0.1
# With fewer prompts whose two sides agree on something, content is not checked.
FEWEST_WITH_CONTENT = 10


def find_faults(
    setting: Setting, examples: Sequence[Encoded], texts: NDArray, room: int
) -> list[dict[str, Fault]]:
    """The faults of each row of [strengths, prompts] texts after the first, which is plain."""
    prompts, positives = [each.prompt for each in examples], [each.answers[0] for each in examples]
    rows = [positives, *(setting.renderer.texts(list(row)) for row in texts)]
    # Texts are cut to the room they were generated in, which a positive may exceed.
    tokens = [[each[:room] for each in row] for row in rows]
    own = _log_probs(setting, prompts, tokens)
    elsewhere = _log_probs(setting, [*prompts[1:], prompts[0]], tokens)
    empty = np.array([[not text.strip() for text in row] for row in texts])
    empty = np.vstack([np.zeros(len(examples), bool), empty])
    surprise = -own / np.array([[max(len(each), 1) for each in row] for row in tokens])
    flags = {
        "loops": np.array(
            [[repeated_share(each) > REPEATED_SHARE for each in row] for row in tokens]
        ),
        "empty": empty,
        "off-topic": (own - elsewhere < TOPIC_NATS) & ~empty,
        "garbled": (surprise > np.quantile(surprise[:2], 0.9) + GARBLED_NATS) & ~empty,
    }
    if (lost := _lost_content(examples, tokens)).shape[1] >= FEWEST_WITH_CONTENT:
        flags["lost content"] = lost
    return [
        {
            name: Fault(share=change(flag[1], flag[row]), in_positives=flag[0].mean())
            for name, flag in flags.items()
        }
        for row in range(2, len(rows))
    ]


def is_suspect(name: str, fault: Fault, long: bool = False) -> bool:
    rise = LONG_RISE if long else CONTENT_RISE if name == "lost content" else RISE
    return fault.share.steered > max(fault.share.plain, fault.in_positives) + rise


def is_proven(name: str, fault: Fault) -> bool:
    return is_suspect(name, fault) and fault.share.low > 0


def _log_probs(setting: Setting, prompts: Sequence[Tokens], tokens: list[list[Tokens]]) -> NDArray:
    filler = prompts[0][:1]
    examples = [
        Encoded(prompt, [each if len(each) else filler for each in answers], positives=1)
        for prompt, *answers in zip(prompts, *tokens, strict=True)
    ]
    return score_answers(setting.bench.runner, examples).view(len(prompts), -1).T.numpy()


def _lost_content(examples: Sequence[Encoded], tokens: list[list[Tokens]]) -> NDArray:
    """The share that each text lacks of what both sides say, where the positive has room to."""
    columns = [
        [1 - np.isin(wanted, text).mean() for text in texts]
        for example, *texts in zip(with_content(examples), *tokens, strict=True)
        if (wanted := list(example.content.intersection(texts[0].tolist())))
    ]
    return np.array(columns).reshape(-1, len(tokens)).T


def repeated_share(tokens: Tokens) -> float:
    runs = [tokens[start : start + 4].tobytes() for start in range(len(tokens) - 3)]
    # One repeat in a very short answer is no loop.
    return (len(runs) - len(set(runs))) / max(len(runs), 12)
