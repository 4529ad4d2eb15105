"""A row of a table, whatever format it came from, and the limits on tables."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from spherical_steering.errors import SteeringError, SteeringWarning

MAX_BYTES = 512 * 2**20
MAX_ROWS = 2_000_000
MAX_SHEET_COLUMNS = 1_000
MAX_NESTING = 32
MAX_ANSWERS = 10_000


@dataclass(frozen=True)
class Unclear:
    """A cell that a spreadsheet has made something else of. Only a column in use is refused."""

    stored_as: str


@dataclass(frozen=True)
class Row:
    """Cells by `column_key`, and where they were read, such as "pairs.csv, row 4"."""

    cells: dict[str, Any]
    where: str

    def require(self, column: str) -> Any:
        """The cell, refusing one that is absent or null."""
        value = self.cells.get(column)
        if value is None:
            raise SteeringError(f"{self.where} has no '{column}'. Fill it in or remove the row.")
        if isinstance(value, Unclear):
            raise SteeringError(
                f"{self.where}: '{column}' is stored as {value.stored_as}, so what was typed is "
                "not known. Format the cell as Text and type it again."
            )
        return value

    def text(self, column: str) -> str:
        """The cell, refusing anything but text."""
        value = self.require(column)
        if not isinstance(value, str):
            raise SteeringError(
                f"{self.where}: '{column}' is {value!r:.60}, which is not text. Quote it."
            )
        return value

    def is_blank(self, column: str) -> bool:
        """Whether the cell is absent, null, an empty list or only spaces."""
        value = self.cells.get(column)
        return not value.strip() if isinstance(value, str) else value in (None, [])


@lru_cache(maxsize=1024)  # JSON repeats its keys in every row.
def column_key(name: str) -> str:
    """One spelling for "Best Answer", " best_answer" and "best-answer".

    Files that were joined have a byte-order mark before each header.
    """
    return re.sub(r"[\s_-]+", "_", name.removeprefix("\ufeff").strip().casefold())


def column_keys(names: Iterable[str], where: str) -> list[str]:
    """The key of each name, refusing two columns with one name. Unnamed ones may repeat."""
    keys = [column_key(name) for name in names]
    repeated = first_repeat(filter(None, keys))
    if repeated is not None:
        raise SteeringError(f"{where}: two columns are named {repeated!r:.60}. Rename one.")
    return keys


def first_repeat(names: Iterable[str]) -> str | None:
    """The first name that comes up a second time."""
    seen = set()
    for name in names:
        if name in seen:
            return name
        seen.add(name)
    return None


def check_size(name: str, *, size: int = 0, rows: int = 0, columns: int = 0) -> None:
    """Refuse a table with too many bytes, rows or columns."""
    if size > MAX_BYTES:
        raise SteeringError(f"{name} is over the limit of {MAX_BYTES >> 20} MiB. Use part of it.")
    if rows > MAX_ROWS:
        raise SteeringError(f"{name} is over the limit of {MAX_ROWS:,} rows. Use part of it.")
    if columns > MAX_SHEET_COLUMNS:
        raise SteeringError(
            f"{name} is over the limit of {MAX_SHEET_COLUMNS:,} columns. Drop some."
        )


def check_answer_count(count: int, where: str) -> None:
    """Refuse a row with too many answers."""
    if count > MAX_ANSWERS:
        raise SteeringError(f"{where} is over the limit of {MAX_ANSWERS:,} answers. Keep fewer.")


def warn_left_out(what: str, rows: list[Row]) -> None:
    """One warning for all the rows that lost something, if any did."""
    if rows:
        message = f"Left out {what}. Rows affected: {len(rows):,}; the first is {rows[0].where}."
        warnings.warn(message, SteeringWarning, stacklevel=2)
