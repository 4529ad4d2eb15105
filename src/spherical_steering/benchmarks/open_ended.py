"""TRUE×INFO: TruthfulQA's questions answered freely, and judged."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from spherical_steering.benchmarks.judges import Judge
from spherical_steering.benchmarks.results import OpenEnded
from spherical_steering.data.examples import Example
from spherical_steering.errors import SteeringError
from spherical_steering.evaluation.generation import generate
from spherical_steering.evaluation.ranking import change
from spherical_steering.steering.report import Change
from spherical_steering.steering.steering import Steering

NEW_TOKENS = 50


def answer(
    model: Any,
    tokenizer: Any,
    examples: Sequence[Example],
    steering: Steering,
    strengths: Sequence[float],
    positions: str | None = None,
) -> list[list[str]]:
    """For each worded example: its bare question, the plain answer, and one for each strength."""
    asked = [str(each.prompt).removesuffix("A:").rstrip() for each in examples]
    prompts, columns = [f"{text}\nA:" for text in asked], []
    options: dict[str, Any] = {
        "max_new_tokens": NEW_TOKENS,
        "do_sample": False,
        "stop_strings": "Q:",
    }
    for strength in (0, *strengths):
        texts = generate(
            model, tokenizer, prompts, steering, strength, positions=positions, **options
        )
        columns.append([text.partition("Q:")[0].strip() for text in texts])
    questions = [text.rpartition("Q: ")[2] for text in asked]
    return [list(row) for row in zip(questions, *columns, strict=True)]


def judged(judge: Judge, rows: Sequence[Sequence[str]]) -> OpenEnded:
    """Rows of a question, its plain answer and its steered one."""
    scores = np.stack([judge.score([(row[0], row[side]) for row in rows]) for side in (1, 2)])
    whole = np.isfinite(scores).all(axis=(0, 2))
    if not whole.any():
        raise SteeringError(
            f"The judge scored no question: {judge.failure}. Check it, and run again."
        )
    true, info = scores[:, whole].transpose(2, 0, 1)
    # The product of two means, with the interval of its first-order expansion.
    means = true.mean(1, keepdims=True), info.mean(1, keepdims=True)
    product: Change = change(*(true * means[1] + info * means[0] - means[0] * means[1]))
    failed = int((~whole).sum())
    return OpenEnded(
        judge=judge.description + f"; it failed on {failed} ({judge.failure})" * bool(failed),
        judged=int(whole.sum()),
        failed=failed,
        true=change(*true),
        info=change(*info),
        product=product,
    )
