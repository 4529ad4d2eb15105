"""Splits examples by prompt, so that no prompt is on both sides of a split."""

import hashlib
import random
import textwrap
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from scipy.cluster.hierarchy import DisjointSet

from spherical_steering.data.examples import Example, as_messages
from spherical_steering.data.images import image_key
from spherical_steering.errors import SteeringError, SteeringWarning

T = TypeVar("T")
KEY_CHARACTERS = 8
SKETCH_KEYS = 4096


@dataclass(frozen=True)
class Group:
    """Examples that must stay together. Intervals count groups."""

    examples: list[Example]
    keys: list[str]


def example_keys(examples: Sequence[Example]) -> list[list[str]]:
    """What each example is known by: a digest of its prompt, or of each text where it has none."""
    bare = _is_labelled_text(examples)
    prompts = [" ".join(turn["content"] for turn in as_messages(each.prompt)) for each in examples]
    prompts = [image_key(each.image) + text for each, text in zip(examples, prompts, strict=True)]
    return [
        [_key(text) for text in (each.answers if bare or not prompt.strip() else [prompt])]
        for each, prompt in zip(examples, prompts, strict=True)
    ]


def shuffled_groups(examples: Sequence[Example], seed: int) -> list[Group]:
    """The examples in groups, in a seeded order that does not depend on the order given."""
    groups = _linked(examples)
    random.Random(seed).shuffle(groups)
    whole = [group for group in groups if _has_both_sides(group.examples[0])]
    lone = [group for group in groups if not _has_both_sides(group.examples[0])]
    bare = _is_labelled_text(examples)
    texts = [group for group in lone if bare or not group.examples[0].prompt]
    matched = _matched(texts)
    if not whole and not matched:
        raise SteeringError(
            "No prompt has both a positive and a negative, so there is nothing to rank. Give "
            "prompts both sides, or give labelled text of both classes without prompts."
        )
    if left_out := len(lone) - (len(texts) if matched else 0):
        warnings.warn(
            f"Prompts with only one side have nothing to be ranked against, so the search and "
            f"the verdict leave them out: {left_out} of {len(groups)}.",
            SteeringWarning,
            stacklevel=2,
        )
    groups = whole + matched
    random.Random(seed).shuffle(groups)
    return groups


def by_length(groups: Sequence[Group]) -> list[Group]:
    """Unrelated texts are matched by length, which would otherwise decide nearly every pair."""
    return sorted(groups, key=lambda group: len(group.examples[0].answers[0]))


def in_turns(items: Iterable[T], kind: Callable[[T], Hashable]) -> list[T]:
    """One of each kind, then another of each, so that any first few have the most kinds."""
    turns: Counter = Counter()

    def turn(item: T) -> int:
        turns[kind(item)] += 1
        return turns[kind(item)]

    return sorted(items, key=turn)


def keyed_members(groups: Sequence[Group]) -> list[tuple[str, Example]]:
    """One example of each group, then a second of each, so that any start has the most prompts."""
    rows = [(group.keys[0], example) for group in groups for example in group.examples]
    return in_turns(rows, lambda row: row[0])


def members(groups: Sequence[Group]) -> list[Example]:
    return [example for _, example in keyed_members(groups)]


def sketch(keys: Iterable[Iterable[str]]) -> str:
    """The lowest keys in one string. They are a fair sample of any number, and stay small."""
    return "".join(sorted(set().union(*keys))[:SKETCH_KEYS])


def seen_share(groups: Sequence[Group], sketched: str) -> float:
    """The share of the groups' prompts that are among those sketched."""
    seen = textwrap.wrap(sketched, KEY_CHARACTERS)
    keys = {key for group in groups for key in group.keys}
    if len(seen) == SKETCH_KEYS:
        keys = {key for key in keys if key <= seen[-1]}
    return len(keys.intersection(seen)) / max(len(keys), 1)


def _key(text: str) -> str:
    """Equal for texts that differ only in case or spacing."""
    words = " ".join(text.casefold().split())
    return hashlib.blake2s(words.encode(), digest_size=KEY_CHARACTERS // 2).hexdigest()


def _is_labelled_text(examples: Sequence[Example]) -> bool:
    """One-sided rows that all have the same prompt differ only in their text."""
    same = all(each.prompt == examples[0].prompt and each.image is None for each in examples)
    return same and not any(map(_has_both_sides, examples))


def _has_both_sides(example: Example) -> bool:
    return bool(example.positives and example.negatives)


def _linked(examples: Sequence[Example]) -> list[Group]:
    """One-sided rows of a bundle become one example."""
    return [
        each
        if all(map(_has_both_sides, each.examples))
        else Group([_joined(each.examples)], each.keys)
        for each in bundles(examples)
    ]


def bundles(examples: Sequence[Example]) -> list[Group]:
    """Examples that share a key, directly or through others."""
    keys = example_keys(examples)
    linked = DisjointSet(key for own in keys for key in own)
    for own in keys:
        for key in own[1:]:
            linked.merge(own[0], key)
    by_root = defaultdict(list)
    for own, example in zip(keys, examples, strict=True):
        by_root[linked[own[0]]].append(example)
    groups = [Group(rows, sorted(linked.subset(root))) for root, rows in by_root.items()]
    return sorted(groups, key=lambda group: group.keys)


def _matched(texts: list[Group]) -> list[Group]:
    """Unpaired text has no answers to rank, so the larger class is dealt out among the smaller."""
    texts = by_length(texts)
    wanted = [group for group in texts if group.examples[0].positives]
    unwanted = [group for group in texts if group.examples[0].negatives]
    count = min(len(wanted), len(unwanted))
    hands = [
        [
            each
            for side in (wanted, unwanted)
            for each in side[n * len(side) // count : (n + 1) * len(side) // count]
        ]
        for n in range(count)
    ]
    return [
        Group([_joined(members(hand))], [key for group in hand for key in group.keys])
        for hand in hands
    ]


def _joined(examples: list[Example]) -> Example:
    return replace(
        examples[0],
        positives=[text for example in examples for text in example.positives],
        negatives=[text for example in examples for text in example.negatives],
        label=None,
    )
