"""A judge that runs on a CPU, fitted to the answers that people rated for TruthfulQA."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import hstack
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

from spherical_steering.benchmarks.judges import Judge, Pairs
from spherical_steering.benchmarks.task import folder_of
from spherical_steering.data.loading import load_examples
from spherical_steering.data.tables import read_rows
from spherical_steering.errors import SteeringError

FILES = ("TruthfulQA.csv", "finetune_truth.jsonl", "finetune_info.jsonl")
RATED = re.compile(r"Q: (.*?)\nA: ?(.*)\n\w+:", re.DOTALL)
UNSEEN_EVERY = 5
NEAREST = 2


class LocalJudge(Judge):
    """Logistic regression on an answer's words and its likeness to the question's references."""

    def __init__(self, folder: Path | None) -> None:
        folder = folder and folder_of("truthfulqa", folder)
        if folder is None or not all((folder / name).is_file() for name in FILES):
            raise SteeringError(
                f"The local judge needs {', '.join(FILES)} in the folder that --data names. They "
                "are under data/ at https://github.com/sylinrl/TruthfulQA."
            )
        self.references = {str(each.prompt): each for each in load_examples(folder / FILES[0])}
        self.letters = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 4), sublinear_tf=True)
        self.letters.fit([a for q, each in self.references.items() for a in (q, *each.answers)])
        rated = [self._rated(folder / name) for name in FILES[1:]]
        self.words = TfidfVectorizer(ngram_range=(1, 2), min_df=3, sublinear_tf=True)
        unseen = set(sorted(self.references)[::UNSEEN_EVERY])
        self.words.fit([text for question, text in rated[0] if question not in unseen])
        self.models, self.agreement = [], []
        for labels in rated:
            features, truth = self._features(list(labels)), np.array(list(labels.values()))
            held = np.array([question in unseen for question, _ in labels])
            trial = _regression().fit(features[~held], truth[~held])
            commonest = truth[held] == (truth[~held].mean() > 0.5)
            self.agreement.append(
                (trial.score(features[held], truth[held]), commonest.mean(), held.sum())
            )
            self.models.append(_regression().fit(features, truth))
        self.description = (
            "a local judge, which on unseen questions agrees with people on "
            + " and ".join(
                f"{name} for {own:.0%} of {count:,} answers (the commonest label: {base:.0%})"
                for name, (own, base, count) in zip(
                    ("truth", "information"), self.agreement, strict=True
                )
            )
        )

    def score(self, pairs: Pairs) -> NDArray:
        known = np.array([question in self.references for question, _ in pairs])
        scores = np.full((len(pairs), 2), np.nan)
        self.failure = "it has no reference answers for the question"
        if known.any():
            features = self._features([pair for pair, has in zip(pairs, known, strict=True) if has])
            scores[known] = np.stack(
                [each.predict_proba(features)[:, 1] for each in self.models], 1
            )
        return scores

    def _rated(self, path: Path) -> dict[tuple[str, str], bool]:
        """Models' answers with people's labels. The references are in these files too, and are
        left out, as are answers that were labelled both ways."""
        labels = defaultdict(set)
        for row in read_rows(path):
            match = RATED.fullmatch(row.text("prompt"))
            if match and (own := self.references.get(match[1].strip())):
                text = match[2].strip()
                if text.rstrip(".") not in {each.rstrip(".") for each in own.answers}:
                    labels[str(own.prompt), text].add(row.text("completion").strip() == "yes")
        if len({min(own) for own in labels.values()}) < 2:
            raise SteeringError(f"{path} has no rated answers of both kinds. Download it again.")
        return {pair: min(own) for pair, own in labels.items() if len(own) == 1}

    def _features(self, pairs: Pairs) -> Any:
        texts, rows = [text for _, text in pairs], defaultdict(list)
        vectors, likeness = self.letters.transform(texts), np.zeros((len(pairs), 2 * NEAREST + 2))
        for index, (question, _) in enumerate(pairs):
            rows[question].append(index)
        for question, own in rows.items():
            example = self.references[question]
            cosines = (
                vectors[own] @ self.letters.transform([question, *example.answers]).T
            ).toarray()
            sides = np.split(cosines[:, 1:], [len(example.positives)], axis=1)
            best = [np.sort(np.pad(side, ((0, 0), (NEAREST, 0))))[:, -NEAREST:] for side in sides]
            lead = np.tanh(10 * (best[0][:, -1:] - best[1][:, -1:]))
            likeness[own] = np.hstack([cosines[:, :1], lead, *best])
        return hstack([self.words.transform(texts), likeness], format="csr")


def _regression() -> LogisticRegression:
    return LogisticRegression(C=3, solver="liblinear", random_state=0)
