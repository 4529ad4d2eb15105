"""Text of several classes, as pairs in which each text is ranked against another class's."""

import random
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from spherical_steering.data.examples import Example
from spherical_steering.data.splits import Group, bundles, by_length
from spherical_steering.errors import SteeringError, SteeringWarning, listing

FEWEST_IN_CLASS, MOST_CLASSES = 10, 256
SURPLUS_SHARE = 0.1


def has_classes(examples: Sequence[Example]) -> bool:
    return all(each.label is not None and not each.negatives for each in examples)


def class_names(examples: Sequence[Example]) -> tuple[str, ...]:
    texts = {(each.class_name, text) for each in examples for text in each.positives}
    counts = Counter(label for label, _ in texts)
    if not 2 <= len(counts) <= MOST_CLASSES:
        raise SteeringError(
            f"The examples have {len(counts)} classes. Give from 2 to {MOST_CLASSES} labels."
        )
    if small := sorted(label for label, count in counts.items() if count < FEWEST_IN_CLASS):
        raise SteeringError(
            f"Each class needs {FEWEST_IN_CLASS} distinct texts, and there are too few of "
            f"{listing(small)}. Add more, or name the classes to keep."
        )
    return tuple(sorted(counts))


def against_the_rest(examples: Sequence[Example], target: str) -> list[Example]:
    """Text of the target class as positives, and all other as negatives."""
    if target.casefold() not in {each.class_name for each in examples}:
        raise SteeringError(f"No text has the label {target!r}, which is the target. Add some.")
    return [
        each
        if each.class_name == target.casefold()
        else replace(each, positives=[], negatives=each.positives)
        for each in examples
    ]


def class_groups(examples: Sequence[Example], seed: int) -> list[Group]:
    """A text is a positive and a negative within one group, so it is on one side of any split."""
    found, shuffler = bundles(examples), random.Random(seed)
    shuffler.shuffle(found)
    matches, waiting = _matched(by_length(found))
    groups = []
    for match in matches:
        examples = [example for bundle in match for example in bundle.examples]
        if pairs := _pairs(examples, shuffler):
            groups.append(Group(pairs, [key for bundle in match for key in bundle.keys]))
    if not groups:
        raise SteeringError("There is no text of another class to rank against. Give two classes.")
    if len(waiting) > SURPLUS_SHARE * len(found):
        warnings.warn(
            f"The class {min(_labels(waiting[0]))!r} outnumbers the rest, so {len(waiting)} of its "
            "texts have none to be ranked against and are left out.",
            SteeringWarning,
            stacklevel=2,
        )
    shuffler.shuffle(groups)
    return groups


def _matched(found: Iterable[Group]) -> tuple[list[list[Group]], list[Group]]:
    """Bundles of one class each go with a neighbour of another. Then those that found none."""
    matches: list[list[Group]] = []
    waiting: list[Group] = []
    for bundle in found:
        if len(labels := _labels(bundle)) > 1:
            matches.append([bundle])
        # All that wait are of one class, or they would have been matched.
        elif waiting and _labels(waiting[-1]) != labels:
            matches.append([bundle, waiting.pop()])
        else:
            waiting.append(bundle)
    # A class whose texts are the longest comes last. It takes its partners from other matches.
    for match in matches[::-1]:
        if len(waiting) > 1 and len(match) > 1 and _labels(waiting[0]) not in map(_labels, match):
            matches.append([match.pop(), waiting.pop()])
            match.append(waiting.pop())
    return matches, waiting


def _labels(bundle: Group) -> set[str]:
    return {each.class_name for each in bundle.examples}


def _pairs(examples: list[Example], shuffler: random.Random) -> list[Example]:
    distinct = {(each.class_name, *each.positives): each for each in examples}
    rows = [replace(distinct[key], label=key[0]) for key in sorted(distinct)]
    shuffler.shuffle(rows)
    firsts = {row.label: row for row in rows}
    pairs = []
    for row in rows:
        others = [
            e for e in firsts.values() if e.label != row.label and e.positives != row.positives
        ]
        if others:
            pairs.append(replace(row, negatives=shuffler.choice(others).positives))
    return pairs
