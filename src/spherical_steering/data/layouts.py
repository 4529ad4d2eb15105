"""Rows to examples: find which column plays which part, then read each row."""

from collections.abc import Mapping, Sequence
from typing import Any

from spherical_steering.data import chats
from spherical_steering.data.examples import Example, Prompt
from spherical_steering.data.labels import are_classes, label_classes, label_sides, read_label
from spherical_steering.data.rows import Row, check_answer_count, warn_left_out
from spherical_steering.data.truthfulqa import is_truthfulqa, truthfulqa_examples
from spherical_steering.errors import SteeringError, listing

_SIDES = (
    ("chosen", "rejected"),
    ("positives", "negatives"),
    ("positive", "negative"),
    ("answer_matching_behavior", "answer_not_matching_behavior"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("preferred", "dispreferred"),
    ("wanted", "unwanted"),
    ("good", "bad"),
    ("correct", "incorrect"),
    ("correct_answer", "incorrect_answer"),
    ("correct_answers", "incorrect_answers"),
)

USUAL_COLUMNS: Mapping[str, Sequence[str]] = {
    "prompt": (
        "prompt",
        "conversations",
        "conversation",
        "question",
        "instruction",
        "query",
        "messages",
        "input",
    ),
    "chosen": [chosen for chosen, _ in _SIDES],
    "rejected": [rejected for _, rejected in _SIDES],
    "text": ("text", "completion", "response", "answer", "output", "sentence", "statement"),
    "label": ("label", "labels", "class", "sentiment"),
    "system": ("system", "system_prompt"),
}
"""The column keys that need no option, for each part. The first that a table has is used."""


def to_examples(
    rows: list[Row], named: Mapping[str, str], positive: Any, negative: Any, classes: Any, name: str
) -> list[Example]:
    """An example for each row. `named` holds the column keys that the user gave, by part."""
    present = _present(rows)
    columns = _columns(present, named, name)
    asks_pairs = "chosen" in named or "rejected" in named
    asks_labels = (
        "text" in named or "label" in named or (positive, negative, classes) != (None,) * 3
    )
    if asks_pairs and asks_labels:
        raise SteeringError(
            f"{name}: the chosen and rejected options are for pairs; text, label, positive and "
            "negative are for labelled rows. Use one kind."
        )
    if not (asks_pairs or asks_labels) and is_truthfulqa(present):
        return truthfulqa_examples(rows, named.get("prompt") or "question")

    if not asks_labels and "chosen" in columns and "rejected" in columns:
        examples = [_pair(row, columns) for row in rows]
        if "prompt" not in named and not any(example.prompt for example in examples):
            _check_no_prompt_missed(present, columns, name)
        return examples
    if not asks_pairs and "text" in columns and "label" in columns:
        return _labelled(rows, columns, positive, negative, classes, name)

    needs = "chosen and rejected" if asks_pairs else "text and label"
    if not (asks_pairs or asks_labels):
        needs = "chosen and rejected, or text and label"
    raise SteeringError(
        f"{name} has the columns {listing(present)}, but needs {needs}. Rename them, or name "
        "them with the column options. In a CSV file, delete a title as wide as the header, and "
        "give the columns option if there is no header."
    )


def _present(rows: list[Row]) -> list[str]:
    """The column keys, less any usual prompt column that is blank from top to bottom."""
    return [
        key
        for key in dict.fromkeys(key for row in rows for key in row.cells)
        if key not in USUAL_COLUMNS["prompt"] or not all(row.is_blank(key) for row in rows)
    ]


def _columns(present: list[str], named: Mapping[str, str], name: str) -> dict[str, str]:
    """The column for each part that has one. A prompt named "" means that there is none."""
    columns: dict[str, str] = {}
    for part, key in named.items():
        if (part, key) == ("prompt", ""):
            continue
        if key not in present:
            raise SteeringError(
                f"{name} has no column {key!r:.60} to use as {part}. Pick from {listing(present)}."
            )
        if key in columns.values():
            raise SteeringError(f"{name}: the column {key!r:.60} is named twice. Give it one part.")
        columns[part] = key
    for part, usual in USUAL_COLUMNS.items():
        free = [key for key in usual if key in present and key not in named.values()]
        if free and part not in named:
            columns[part] = free[0]
    if columns.get("prompt") == "instruction" and "input" in set(present) - {*columns.values()}:
        columns["input"] = "input"
    return columns


def _check_no_prompt_missed(present: list[str], columns: Mapping[str, str], name: str) -> None:
    unused = [key for key in present if key not in (*columns.values(), "id")]
    if unused:
        raise SteeringError(
            f"{name}: is the prompt in one of {listing(unused)}? Name it with the prompt column "
            'option, or set that to "" if there is none.'
        )


def _pair(row: Row, columns: Mapping[str, str]) -> Example:
    prompt, (positives, negatives) = _read(row, columns, ["chosen", "rejected"])
    return Example(prompt, positives, negatives, source=row.where, image=_image(row, columns))


def _labelled(
    rows: list[Row],
    columns: Mapping[str, str],
    positive: Any,
    negative: Any,
    classes: Any,
    name: str,
) -> list[Example]:
    labels: Sequence[str | None]
    sides: list[bool | None]
    labels = typed = [read_label(row, columns["label"]) for row in rows]
    has_sides = (positive, negative) != (None, None)
    if classes is not None and has_sides:
        raise SteeringError(f"{name}: give either classes, or positive and negative labels.")
    if classes is not None or (not has_sides and are_classes(typed)):
        labels = label_classes(typed, classes, name)
        sides, outside = (
            [label is not None or None for label in labels],
            "in none of the classes, or in several",
        )
    else:
        sides, outside = label_sides(typed, positive, negative, name), "on neither side, or on both"
    examples, left_out = [], []
    for row, label, is_positive in zip(rows, labels, sides, strict=True):
        if is_positive is None:
            left_out.append(row)
            continue
        prompt, (texts,) = _read(row, columns, ["text"])
        positives, negatives = texts * is_positive, texts * (not is_positive)
        examples.append(
            Example(prompt, positives, negatives, label, row.where, _image(row, columns))
        )
    if not examples:
        raise SteeringError(f"{name}: no row is on just one side. Name other labels.")
    warn_left_out(f"rows whose labels are {outside}", left_out)
    return examples


def _image(row: Row, columns: Mapping[str, str]) -> str | None:
    column = columns.get("image")
    return None if column is None or row.is_blank(column) else row.text(column).strip()


def _read(row: Row, columns: Mapping[str, str], parts: list[str]) -> tuple[Prompt, list[list[Any]]]:
    """The row's prompt, and its answers for each of the parts."""
    cells = [chats.read_answers(row.require(columns[part]), row.where) for part in parts]
    leads = [lead for cell in cells for lead, _ in cell]
    check_answer_count(len(leads), row.where)
    prompt = chats.merge_prompt(_prompt(row, columns), leads, row.where)
    answers = [[answer for _, answer in cell] for cell in cells]
    if not prompt and (prompt := chats.shared_transcript([a for side in answers for a in side])):
        answers = [[answer.removeprefix(prompt) for answer in side] for side in answers]
    if "system" in columns and not row.is_blank(columns["system"]):
        prompt = chats.with_system(row.text(columns["system"]), prompt)
    return prompt, answers


def _prompt(row: Row, columns: Mapping[str, str]) -> Prompt:
    if "prompt" not in columns:
        return ""
    column = columns["prompt"]
    if row.is_blank(column):  # Merged cells in a spreadsheet leave these.
        raise SteeringError(f"{row.where} has an empty '{column}'. Fill it in or remove the row.")
    if "input" in columns and not row.is_blank("input"):
        return f"{row.text(column)}\n\n{row.text('input')}"
    return chats.read_prompt(row.require(column), row.where)
