"""What an example's answers say whichever side they are on, and a steering should leave alone."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from spherical_steering.data.rendering import Encoded

# A token that turns up in more of the examples than this is grammar or style.
COMMON_SHARE, FEWEST_COMMON = 0.1, 3


def with_content(examples: Sequence[Encoded]) -> list[Encoded]:
    """Marks the uncommon tokens that every answer has and the prompt lacks, such as "Paris"."""
    answers = [[set(answer.tolist()) for answer in each.answers] for each in examples]
    counts = Counter(token for own in answers for token in set().union(*own))
    most = max(COMMON_SHARE * len(examples), FEWEST_COMMON)
    common = {token for token, count in counts.items() if count > most}
    return [
        replace(
            each, content=frozenset(set.intersection(*own) - common - set(each.prompt.tolist()))
        )
        for each, own in zip(examples, answers, strict=True)
    ]
