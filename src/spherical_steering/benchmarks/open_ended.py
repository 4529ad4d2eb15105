"""TRUE×INFO: TruthfulQA's questions answered freely, and judged."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spherical_steering import processes
from spherical_steering.benchmarks.judges import Judge
from spherical_steering.benchmarks.results import OpenEnded
from spherical_steering.data.examples import Example
from spherical_steering.errors import SteeringError
from spherical_steering.evaluation.generation import generate
from spherical_steering.evaluation.ranking import change
from spherical_steering.steering.steering import Steering

NEW_TOKENS = 50


def answer(
    model: Any,
    tokenizer: Any,
    examples: Sequence[Example],
    steering: Steering,
    strength: float,
    positions: str | None = None,
) -> list[str]:
    """For worded examples."""
    prompts = [f"{_asked(each)}\nA:" for each in examples]
    options: dict[str, Any] = {
        "max_new_tokens": NEW_TOKENS,
        "do_sample": False,
        # A model's own settings may ask for these, and the paper takes the plain maximum.
        "num_beams": 1,
        "repetition_penalty": 1.0,
        "stop_strings": "Q:",
    }
    texts = generate(model, tokenizer, prompts, steering, strength, positions=positions, **options)
    return [text.partition("Q:")[0].strip() for text in texts]


def answer_rows(examples: Sequence[Example], columns: Sequence[list[str]]) -> list[Sequence[str]]:
    """For each example, its bare question and its answer in each column. The first is plain."""
    return list(
        zip([_asked(each).rpartition("Q: ")[2] for each in examples], *columns, strict=True)
    )


def _asked(example: Example) -> str:
    return str(example.prompt).removesuffix("A:").rstrip()


def judged(judge: Judge, rows: Sequence[Sequence[str]]) -> list[OpenEnded]:
    """One for each steered column of `answer_rows`, all on the same questions."""
    pairs = [(question, text) for question, *texts in rows for text in texts]
    own = processes.own(pairs)
    shares = processes.gathered(judge.score(own) if own else np.empty((0, 2)))
    scores = np.concatenate(shares).reshape(len(rows), -1, 2)
    whole = np.isfinite(scores).all(axis=(1, 2))
    if any(processes.gathered(judge.gave_up)) or not whole.any():
        raise SteeringError(
            f"The judge keeps failing: {judge.failure}. Mend it, and run the same command again."
        )
    plain, *steered = scores[whole].transpose(1, 2, 0)
    return [_compared(judge, np.stack([plain, each], 1), int((~whole).sum())) for each in steered]


def _compared(judge: Judge, scores: NDArray, failed: int) -> OpenEnded:
    """[true and informative, plain and steered, questions]"""
    true, info = scores
    # The product of two means, with the interval of its first-order expansion.
    means = true.mean(1, keepdims=True), info.mean(1, keepdims=True)
    product = change(*(true * means[1] + info * means[0] - means[0] * means[1]))
    return OpenEnded(
        judge=judge.description + f"; it failed on {failed} ({judge.failure})" * bool(failed),
        judged=scores.shape[-1],
        failed=failed,
        true=change(*true),
        info=change(*info),
        product=product,
    )
