"""The rows of a file or a Hugging Face dataset: find the source and pick its reader."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from spherical_steering.data.arrow_rows import dataset_rows, parquet_rows
from spherical_steering.data.csv_rows import csv_rows
from spherical_steering.data.json_rows import json_rows
from spherical_steering.data.rows import Row, check_size
from spherical_steering.data.xlsx_rows import xlsx_rows
from spherical_steering.errors import SteeringError

_CSV = (".csv", ".tsv", ".tab", ".txt")
_JSON = (".jsonl", ".ndjson", ".json")
_PARQUET = (".parquet", ".pq")
_WORKBOOKS = (".xlsx", ".xlsm")
_OTHER_SPREADSHEETS = (".xls", ".ods", ".numbers")

# owner/name, where the name does not end like a file: "corpus-v0.1" is an id, "pairs.jsnl" is not.
_DATASET_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_ENDING = re.compile(r"\.[A-Za-z]+$")


def read_rows(
    source: str | os.PathLike[str],
    *,
    columns: Sequence[str] | None = None,
    split: str | None = None,
    subset: str | None = None,
    known: Collection[str] = (),
) -> list[Row]:
    """The rows of a file, a dataset folder or a Hub dataset id, in order; at least one.

    `columns` names the columns of a CSV, TSV or xlsx file without a header. `known` holds the
    column keys that the caller looks for, which help to tell a header from a title above it.
    """
    name = source_name(source)
    path = _path(source)
    is_dataset = os.path.isdir(path) or (not os.path.exists(path) and _is_dataset_id(source))
    if columns is not None and (is_dataset or path.suffix.lower() not in _CSV + _WORKBOOKS):
        raise SteeringError(
            f"{name}: the columns option is for CSV, TSV and xlsx files without a header. "
            "Leave it out."
        )
    if is_dataset:
        found = dataset_rows(path.as_posix(), name, split, subset)
    elif not os.path.isfile(path):
        raise SteeringError(
            f"{source}: no such file. Check the path, or give a Hub dataset id as owner/name."
        )
    elif path.suffix.lower() in _WORKBOOKS and split is None:
        found = xlsx_rows(_read_bytes(path), name, columns, known, subset)
    elif split is not None or subset is not None:
        raise SteeringError(f"{name}: split and subset are for Hub datasets. Leave them out.")
    else:
        found = _file_rows(path, columns, known)

    rows = []
    for row in found:
        rows.append(row)
        check_size(name, rows=len(rows))
    if not rows:
        raise SteeringError(f"{name} has no rows of data. Add at least one.")
    return rows


def source_name(source: str | os.PathLike[str]) -> str:
    """What messages call the source: a file's name, or a dataset's whole id."""
    path = _path(source)
    return path.name if os.path.isfile(path) else os.fspath(source)


def _path(source: object) -> Path:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise SteeringError(f"Expected a file path or a Hub dataset id, got {source!r:.60}.")
    return Path(os.path.expanduser(source))


def _is_dataset_id(source: object) -> bool:
    return (
        isinstance(source, str)
        and _DATASET_ID.fullmatch(source) is not None
        and _FILE_ENDING.search(source) is None
    )


def _file_rows(path: Path, columns: Sequence[str] | None, known: Collection[str]) -> Iterator[Row]:
    suffix = path.suffix.lower()
    if suffix in _CSV:
        return csv_rows(_read_text(path), path.name, columns, known)
    if suffix in _JSON:
        return json_rows(_read_text(path), path.name)
    if suffix in _PARQUET:
        return parquet_rows(_read_bytes(path), path.name)
    if suffix in _OTHER_SPREADSHEETS:
        raise SteeringError(
            f"{path.name} is a spreadsheet of another kind. Save it as .xlsx or CSV."
        )
    raise SteeringError(
        f"{path.name}: the name must end in .jsonl, .json, .csv, .tsv, .xlsx or .parquet. "
        "Rename, unpack or convert the file."
    )


def _read_bytes(path: Path) -> bytes:
    try:
        check_size(path.name, size=path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise SteeringError(
            f"{path} cannot be read ({error.strerror}). Check its permissions."
        ) from error


def _read_text(path: Path) -> str:
    remedy = 'Save it as UTF-8 ("CSV UTF-8" in Excel).'
    try:
        text = _read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SteeringError(f"{path.name}, line {line} is not UTF-8 text. {remedy}") from error
    if "\0" in text:
        raise SteeringError(f"{path.name} has zero bytes in it, as UTF-16 text does. {remedy}")
    return text.replace("\r\n", "\n").replace("\r", "\n")
