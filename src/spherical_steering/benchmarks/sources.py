"""Reads the five benchmarks besides TruthfulQA, from a folder or from the Hub."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from spherical_steering.benchmarks.mmlu_subjects import CATEGORIES, category
from spherical_steering.benchmarks.task import folder_of
from spherical_steering.data.rows import Row
from spherical_steering.data.tables import read_rows
from spherical_steering.errors import SteeringError

PAPER_SEED, PAPER_TRAINING, MMLU_ROWS = 42, 2000, 500
COPA_TRAINING, STORY_TRAINING = 400, 360
KINDS, MMLU_SUBJECTS = ("cause", "effect"), 57
HOMES = {
    "copa": "aps/super_glue",
    "storycloze": "juletxara/xstory_cloze",
    "mmlu": "cais/mmlu",
    "winogrande": "allenai/winogrande",
    "boolq": "aps/super_glue",
}


@dataclass(frozen=True)
class Item:
    slots: dict[str, str]
    options: list[str]
    right: int
    where: str


@dataclass(frozen=True)
class Source:
    training: list[Item]
    test: list[Item]
    differences: list[str] = field(default_factory=list)


def read_source(name: str, folder: Path | None) -> Source:
    folder = folder and folder_of(name, folder)
    try:
        return READERS[name](folder)
    except SteeringError as error:
        raise SteeringError(
            f"{error} The data of {name} is {HOMES[name]} on the Hub, which is read without "
            "--data. docs/benchmarks.md lists the files that a folder needs."
        ) from error


def _copa(folder: Path | None) -> Source:
    def item(row: Row) -> Item:
        slots = {
            "premise": row.text("premise"),
            "cause|effect": KINDS[_right(row, "question", KINDS)],
        }
        right = _right(row, "label", ("0", "1"), ("choice1", "choice2"))
        return Item(slots, [row.text("choice1"), row.text("choice2")], right, row.where)

    if folder is None:
        training, test = (_hub("copa", "copa", split) for split in ("train", "validation"))
        return Source([*map(item, training)], [*map(item, test)])
    try:
        nodes = list(ElementTree.parse(folder / "copa-dev.xml").iter("item"))
    except (OSError, ElementTree.ParseError) as error:
        raise SteeringError(f"Cannot read {folder / 'copa-dev.xml'}: {error}.") from error
    items = []
    for node in nodes:
        cells = {"premise": "p", "choice1": "a1", "choice2": "a2"}
        own: dict = {key: node.findtext(tag) for key, tag in cells.items()}
        own["question"] = node.get("asks-for")
        own["label"] = f"choice{node.get('most-plausible-alternative')}"
        items.append(item(Row(own, f"copa-dev.xml, item {node.get('id')}")))
    # SuperGLUE's training and validation sets are the two ends of this one file.
    return Source(items[:COPA_TRAINING], items[COPA_TRAINING:])


def _storycloze(folder: Path | None) -> Source:
    def item(row: Row, sentence: str, ending: str, answer: str) -> Item:
        story = " ".join(row.text(f"{sentence}{number}") for number in range(1, 5))
        endings = [row.text(f"{ending}{number}") for number in (1, 2)]
        right = _right(row, answer, ("1", "2"))
        return Item({"four space-joined sentences": story}, endings, right, row.where)

    if folder is None:
        keys = "input_sentence_", "sentence_quiz", "answer_right_ending"
        training, test = (_hub("storycloze", "en", split) for split in ("train", "eval"))
        return Source([item(row, *keys) for row in training], [item(row, *keys) for row in test])
    keys = "inputsentence", "randomfifthsentencequiz", "answerrightending"
    items = [item(row, *keys) for row in read_rows(folder / "spring2016_val.csv")]
    note = (
        f"fitted on the first {STORY_TRAINING} stories, which may not be XStoryCloze's training set"
    )
    return Source(items[:STORY_TRAINING], items[STORY_TRAINING:], [note])


def _mmlu(folder: Path | None) -> Source:
    by_subject: dict[str, list[Item]] = {}
    if folder is None:
        for row in _hub("mmlu", "all", "test"):
            right = _right(row, "answer", "0123", "abcd")
            item = Item(
                {"question": row.text("question")}, row.require("choices"), right, row.where
            )
            by_subject.setdefault(row.text("subject"), []).append(item)
    else:
        for path in sorted(folder.glob("test/*_test.csv")):
            by_subject[path.name.removesuffix("_test.csv")] = [
                Item(
                    {"question": r.text("question")},
                    [*map(r.text, "abcd")],
                    _right(r, "answer", "abcd"),
                    r.where,
                )
                for r in read_rows(path, columns=["question", *"abcd", "answer"])
            ]
    if not by_subject:
        raise SteeringError(f"{folder} has no test/SUBJECT_test.csv.")
    ranked: list[tuple[int, Item]] = []
    for name in CATEGORIES:
        own = [item for s in sorted(by_subject) if category(s) == name for item in by_subject[s]]
        ranked += enumerate(shuffled(own)[: 2 * MMLU_ROWS])
    # The categories take turns, so that any first few questions are a fair sample.
    ranked.sort(key=lambda pair: pair[0])
    training = [item for rank, item in ranked if rank < MMLU_ROWS]
    notes = [f"{len(by_subject)} subjects, where the paper has {MMLU_SUBJECTS}"]
    test = [item for rank, item in ranked if rank >= MMLU_ROWS]
    return Source(training, test, notes * (len(by_subject) != MMLU_SUBJECTS))


def _winogrande(folder: Path | None) -> Source:
    def item(row: Row) -> Item:
        options, right = [row.text("option1"), row.text("option2")], _right(row, "answer", "12")
        return Item({"sentence": row.text("sentence")}, options, right, row.where)

    if folder is None:
        rows, test = (_hub("winogrande", "winogrande_xl", s) for s in ("train", "validation"))
        return _sampled(item, rows, test)
    files = ["train_xl.jsonl", "train_l.jsonl", "train_m.jsonl", "train_s.jsonl"]
    training = next((file for file in files if (folder / file).is_file()), files[0])
    notes = [f"fitted on {training}, where the paper has {files[0]}"] * (training != files[0])
    return _sampled(item, read_rows(folder / training), read_rows(folder / "dev.jsonl"), notes)


def _boolq(folder: Path | None) -> Source:
    def item(row: Row) -> Item:
        slots = {"passage": row.text("passage"), "question": row.text("question")}
        return Item(slots, ["no", "yes"], _right(row, "label", ("false", "true"), "01"), row.where)

    if folder is None:
        rows, test = (_hub("boolq", "boolq", split) for split in ("train", "validation"))
        return _sampled(item, rows, test)
    test = read_rows(folder / "val.jsonl")
    if (folder / "train.jsonl").is_file():
        return _sampled(item, read_rows(folder / "train.jsonl"), test)
    rows = [row for name in ("train32", "dev32") for row in read_rows(folder / f"{name}.jsonl")]
    return _sampled(
        item, rows, test, [f"fitted on {len(rows)} questions, where the paper has 2,000"]
    )


def _sampled(
    item: Callable[[Row], Item], training: list[Row], test: list[Row], notes: Sequence[str] = ()
) -> Source:
    return Source([*map(item, shuffled(training)[:PAPER_TRAINING])], [*map(item, test)], [*notes])


def shuffled(rows: list) -> list:
    """As `datasets` shuffles them with the paper's seed."""
    return [rows[index] for index in np.random.default_rng(PAPER_SEED).permutation(len(rows))]


def _hub(name: str, subset: str, split: str) -> list[Row]:
    return read_rows(HOMES[name], subset=subset, split=split)


def _right(row: Row, column: str, *spellings: Sequence[str]) -> int:
    label = str(row.require(column)).strip().casefold()
    for names in map(list, spellings):
        if label in names:
            return names.index(label)
    raise SteeringError(f"{row.where}: {label!r:.20} is not one of {', '.join(spellings[0])}.")


READERS: dict[str, Callable[[Path | None], Source]] = {
    "copa": _copa,
    "storycloze": _storycloze,
    "mmlu": _mmlu,
    "winogrande": _winogrande,
    "boolq": _boolq,
}
