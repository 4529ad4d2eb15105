"""What CSV files and workbooks share: a header, with perhaps a title above it, and rows below."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from spherical_steering.data.rows import Row, column_key, column_keys

HEADER_WITHIN = 30


class Line(NamedTuple):
    number: int
    """As a spreadsheet shows it: the header and empty rows count."""
    cells: list[Any]

    @property
    def texts(self) -> list[str]:
        return list(map(str, self.cells))

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.texts)

    def known_names(self, known: Collection[str]) -> int:
        return sum(column_key(cell) in known for cell in self.texts)


def find_header(lines: list[Line], known: Collection[str]) -> Line:
    """The first line with known names, or else the first with one, or with several cells."""
    top = lines[:HEADER_WITHIN]
    widest = 0
    for line in top:
        # A title is narrower than the header. Without this, a row of data that happens to read
        # "positive,negative" would pass for the header and hide the rows above it.
        if line.filled > widest and line.known_names(known) > 1:
            return line
        widest = max(widest, line.filled)
    # A table may have only one column that matters. Its name comes before any wider line.
    return next((line for line in top if line.filled > 1 or line.known_names(known)), top[0])


def keys_and_body(
    lines: list[Line], name: str, columns: Sequence[str] | None, known: Collection[str]
) -> tuple[list[str], list[Line]]:
    """All the lines are the body when `columns` stands in for a header."""
    if columns is not None:
        keys, start = column_keys(columns, name), 0
    else:
        header = find_header(lines, known)
        keys, start = column_keys(header.texts, f"{name}, row {header.number}"), header.number
    return keys, [each for each in lines if each.number > start and not _repeats(each, keys)]


def as_row(line: Line, keys: list[str], name: str) -> Row:
    cells = {key: cell for key, cell in zip(keys, line.cells, strict=True) if key}
    return Row(cells, f"{name}, row {line.number}")


def _repeats(line: Line, keys: list[str]) -> bool:
    """Files joined end to end have their header again in the middle."""
    pairs = zip(line.cells, keys, strict=False)
    return len(line.cells) == len(keys) and all(column_key(str(c)) == key for c, key in pairs)
