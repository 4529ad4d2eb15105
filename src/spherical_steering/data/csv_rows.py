"""Rows from CSV and TSV text, as spreadsheets save it. Every cell stays text."""

import csv
import io
import threading
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice

from spherical_steering.data.grid import HEADER_WITHIN, Line, as_row, find_header, keys_and_body
from spherical_steering.data.rows import MAX_BYTES, Row, check_size
from spherical_steering.errors import SteeringError, SteeringWarning

_DELIMITERS = "\t,;|"  # A tie goes to the first: tabs are rarer inside text than commas.
_CELL_LIMIT_LOCK = threading.Lock()


def csv_rows(
    text: str, name: str, columns: Sequence[str] | None, known: Collection[str]
) -> Iterator[Row]:
    """The rows below the header, or all rows when `columns` stands in for a header."""
    with _long_cells():
        delimiter = max(_DELIMITERS, key=lambda mark: _fit(text, mark, columns, known))
        lines = list(_lines(text, name, delimiter))
    if not lines:
        return
    keys, body = keys_and_body(lines, name, columns, known)
    if columns is None:
        _warn_if_spaced([find_header(lines, known), *body], name)
    for line in body:
        if len(line.cells) != len(keys):
            raise SteeringError(
                f"{name}, row {line.number} should have {len(keys)} cells, one per column, but has "
                f"{len(line.cells)}. Add what is missing, or put double quotes around text "
                f"that holds {delimiter!r}."
            )
        yield as_row(line, keys, name)


@contextmanager
def _long_cells() -> Iterator[None]:
    """The csv module's cap on a cell is global, so lift it only while reading."""
    with _CELL_LIMIT_LOCK:
        before = csv.field_size_limit(MAX_BYTES)
        try:
            yield
        finally:
            csv.field_size_limit(before)


def _lines(text: str, name: str, delimiter: str) -> Iterator[Line]:
    """The lines that are not empty."""
    number = 0
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    try:
        for number, cells in enumerate(reader, start=1):
            check_size(name, rows=number)
            if any(cell.strip() for cell in cells):
                yield Line(number, cells)
    except csv.Error as error:
        raise SteeringError(
            f"{name}, row {number + 1} has an unclosed or stray quote. Put the whole cell in "
            'double quotes, and write a quote inside it as "".'
        ) from error


def _fit(
    text: str, delimiter: str, columns: Sequence[str] | None, known: Collection[str]
) -> tuple[int, int]:
    """How well a delimiter explains the top of the file; more is better."""
    top: list[Line] = []
    with suppress(SteeringError):  # Quotes look broken under the wrong delimiter.
        top.extend(islice(_lines(text, "", delimiter), HEADER_WITHIN))
    if not top:
        return 0, 0
    if columns is None:
        header = find_header(top, known)
        width, names = len(header.cells), header.known_names(known)
    else:
        width, names = len(columns), 0
    return names, sum(len(line.cells) == width > 1 for line in top)


def _warn_if_spaced(lines: list[Line], name: str) -> None:
    """In "a, b, c" the spaces may be for the eye, or may be meant to start the answers."""
    if all(any(cell.startswith(" ") for cell in line.cells[1:]) for line in lines):
        message = (
            f"{name} has spaces after its separators. They, and any quotes after them, "
            "are kept as part of the text; remove them if that is not meant."
        )
        warnings.warn(message, SteeringWarning, stacklevel=2)
