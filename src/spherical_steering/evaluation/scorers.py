"""Says how much a generated text is like the positives, without looking inside the model."""

from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spherical_steering.data.examples import Example, Prompt
from spherical_steering.errors import check_number
from spherical_steering.evaluation.setting import Judge, Trial

# A classifier must win this share of the held-out pairs before it is trusted with new text.
TRUSTED_ACCURACY = 0.7
TRAINING_ANSWERS = 4000
COMPARED_CHARACTERS = 200

Scorer = Callable[[Sequence[Example], Sequence[str]], NDArray]


class Scorers(NamedTuple):
    description: str
    by_trial: list[Scorer]


def choose_scorers(trials: Sequence[Trial], judge: Judge | None, by_class: bool = False) -> Scorers:
    """The user's judge, else a classifier, else the nearest of the prompt's own answers.

    The last serves data such as "(A)" against "(B)", where no answer is good in itself.
    """
    if judge is not None:

        def judged(examples: Sequence[Example], texts: Sequence[str]) -> NDArray:
            pairs = zip(examples, texts, strict=True)
            return np.array([ask_judge(judge, each.prompt, text) for each, text in pairs])

        return Scorers("your judge", [judged] * len(trials))
    classifiers = [(_by_class if by_class else _classifier)(trial.others) for trial in trials]
    wins = [
        _pair_accuracy(classifier, group.examples[0])
        for classifier, trial in zip(classifiers, trials, strict=True)
        for group in trial.held_out[:200]
    ]
    if (accuracy := np.mean(wins)) >= TRUSTED_ACCURACY or by_class:
        return Scorers(f"a text classifier ({accuracy:.0%} on held-out pairs)", classifiers)
    return Scorers("the nearest of each prompt's own answers", [_nearest] * len(trials))


def ask_judge(judge: Judge, prompt: Prompt, text: str) -> float:
    value: Any = judge(prompt, text)
    return check_number("The judge's score", value.item() if hasattr(value, "item") else value)


def _pipeline(solver: str) -> Any:
    # A second to import, which a fit with given settings need not spend.
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    return make_pipeline(
        TfidfVectorizer(analyzer="char_wb", ngram_range=(1, 4), lowercase=False, sublinear_tf=True),
        LogisticRegression(C=10, class_weight="balanced", solver=solver, random_state=0),
    )


def _classifier(examples: Sequence[Example]) -> Scorer:
    sides = [
        [text for each in examples for text in getattr(each, side)][: TRAINING_ANSWERS // 2]
        for side in ("negatives", "positives")
    ]
    pipeline = _pipeline("liblinear")
    pipeline.fit(sides[0] + sides[1], [0] * len(sides[0]) + [1] * len(sides[1]))
    return lambda _, texts: pipeline.predict_proba(list(texts))[:, 1]


def _by_class(examples: Sequence[Example]) -> Scorer:
    """The chance that a text is of its example's class."""
    rows = [(text, each.label) for each in examples for text in each.positives][:TRAINING_ANSWERS]
    pipeline = _pipeline("lbfgs").fit(*zip(*rows, strict=True))

    def chances(asked: Sequence[Example], texts: Sequence[str]) -> NDArray:
        own = np.array([[each.label] for each in asked]) == pipeline.classes_
        return (pipeline.predict_proba(list(texts)) * own).sum(-1)

    return chances


def _pair_accuracy(classifier: Scorer, example: Example) -> float:
    scores, wanted = (
        classifier([example] * len(example.answers), example.answers),
        len(example.positives),
    )
    return (scores[:wanted, None] > scores[None, wanted:]).mean()


def _nearest(examples: Sequence[Example], texts: Sequence[str]) -> NDArray:
    """One where the text starts most like a positive, zero like a negative, a half on a tie."""

    def likeness(text: str, answers: Sequence[str]) -> float:
        starts = [answer.strip()[:COMPARED_CHARACTERS] for answer in answers]
        return max(SequenceMatcher(None, text.strip()[: len(s)], s).ratio() for s in starts)

    leads = [
        likeness(text, each.positives) - likeness(text, each.negatives)
        for each, text in zip(examples, texts, strict=True)
    ]
    return (np.sign(leads) + 1) / 2
