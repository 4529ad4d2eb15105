"""Read examples from a file or a Hugging Face dataset."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from spherical_steering.data.chats import read_prompt
from spherical_steering.data.examples import Example, Prompt
from spherical_steering.data.layouts import USUAL_COLUMNS, to_examples
from spherical_steering.data.rows import column_key
from spherical_steering.data.tables import read_rows, source_name
from spherical_steering.errors import SteeringError


def load_examples(
    source: str | os.PathLike[str],
    *,
    prompt: str | None = None,
    chosen: str | None = None,
    rejected: str | None = None,
    text: str | None = None,
    label: str | None = None,
    image: str | None = None,
    classes: Sequence[str] | Mapping[str, Any] | None = None,
    positive: str | Sequence[str] | None = None,
    negative: str | Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    split: str | None = None,
    subset: str | None = None,
) -> list[Example]:
    """One example per row of a JSONL, JSON, CSV, TSV, xlsx or Parquet file, or of a Hub dataset.

    Args:
        source: A file, a dataset folder, or a Hub dataset id such as "owner/name".
        prompt, chosen, rejected, text, label: The column that plays each part, where its name
            is unusual. `prompt=""` means that there is no prompt column.
        image: The column of image files, which are found from the table's own folder.
        classes: The labels to keep as classes, or a mapping from new names to labels.
        positive, negative: The label values on each side. Given one, all other labels are on
            the other side. Given both, the remaining rows are left out with a warning.
        columns: The column names of a CSV, TSV or xlsx file that has no header.
        split: The split of a dataset; by default "train", or the only one.
        subset: The subset (configuration) of a dataset, or the sheet of a workbook.
    """
    options = {
        "prompt": prompt,
        "chosen": chosen,
        "rejected": rejected,
        "text": text,
        "label": label,
        "image": image,
    }
    for option, value in {**options, "split": split, "subset": subset}.items():
        if not isinstance(value, str | None):
            raise SteeringError(f"{option} must be a name, as text; got {value!r:.60}.")
    if columns is not None and not _is_names(columns):
        raise SteeringError(
            f"columns must be a list of names, such as ['text', 'label']; got {columns!r:.60}."
        )

    named = {part: column_key(name) for part, name in options.items() if name is not None}
    known = set(filter(None, named.values())).union(*USUAL_COLUMNS.values())
    rows = read_rows(source, columns=columns, split=split, subset=subset, known=known)
    examples = to_examples(rows, named, positive, negative, classes, source_name(source))
    path = Path(source).expanduser().absolute()
    folder = path if path.is_dir() else path.parent
    return [replace(e, image=folder / e.image) if e.image else e for e in examples]


def load_prompts(source: str | os.PathLike[str]) -> list[Prompt]:
    """The prompt column of a table that need have no answers."""
    usual = (*USUAL_COLUMNS["prompt"], "text")
    rows = read_rows(source, known=usual)
    if (column := next((key for key in usual if key in rows[0].cells), None)) is None:
        raise SteeringError(f"{source_name(source)} has no column of prompts. Name one 'prompt'.")
    return [read_prompt(row.require(column), row.where) for row in rows]


def _is_names(columns: object) -> bool:
    return isinstance(columns, list | tuple) and all(isinstance(name, str) for name in columns)
