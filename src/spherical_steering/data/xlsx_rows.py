"""Rows from an Excel workbook, with each cell as the text that the sheet shows."""

import io
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any

from spherical_steering.data.grid import HEADER_WITHIN, Line, as_row, find_header, keys_and_body
from spherical_steering.data.rows import Row, Unclear, check_size, listing
from spherical_steering.errors import SteeringError

# Such as 000, under which a typed 007 is stored as 7, or 0.00.
_DIGITS = re.compile(r"0+(\.(0+))?")
_EXACT_DIGITS = 15


def xlsx_rows(
    data: bytes, name: str, columns: Sequence[str] | None, known: Collection[str], sheet: str | None
) -> Iterator[Row]:
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            check_size(name, size=sum(each.file_size for each in archive.infolist()))
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of lost styling.
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            lines = list(_lines(_chosen(book.worksheets, name, known, sheet), name))
    except SteeringError:
        raise
    except Exception as error:  # The zip, XML and cell readers each raise their own.
        raise SteeringError(
            f"{name} is not a readable workbook ({error!s:.100}). Save it again as .xlsx, with no "
            "password."
        ) from error
    if not lines:
        return
    # A sheet leaves out the empty cells at the end of a row.
    width = max(len(columns or ()), *(len(line.cells) for line in lines))
    if columns is not None and width > len(columns):
        raise SteeringError(f"{name} has {width} columns. Give the columns option a name for each.")
    for line in lines:
        line.cells.extend([""] * (width - len(line.cells)))
    keys, body = keys_and_body(lines, name, columns, known)
    yield from (as_row(line, keys, name) for line in body)


def _chosen(sheets: list[Any], name: str, known: Collection[str], title: str | None) -> Any:
    """The one named, or the only one with anything in it, or the only one with known columns."""
    found = [each for each in sheets if each.title == title]
    if title is None:
        shown = [each for each in sheets if each.sheet_state == "visible"]
        tops = {each: list(islice(_lines(each, name), HEADER_WITHIN)) for each in shown}
        filled = [each for each in shown if tops[each]]
        named = [each for each in filled if find_header(tops[each], known).known_names(known) > 1]
        found = named or filled or sheets[:1]
    if len(found) != 1:
        titles = listing(each.title for each in found or sheets)
        raise SteeringError(f"{name} has the sheets {titles}. Pick one with the subset option.")
    return found[0]


def _lines(sheet: Any, name: str) -> Iterator[Line]:
    """Those that are not empty."""
    sheet.reset_dimensions()  # Some programs declare fewer rows than they write.
    widest = 0
    for number, cells in enumerate(sheet.iter_rows(), start=1):
        widest = max(widest, len(cells))
        check_size(name, rows=number, columns=widest)
        if (line := Line(number, list(map(_shown, cells)))).filled:
            while line.cells[-1] == "":
                line.cells.pop()
            yield line


def _shown(cell: Any) -> str | Unclear:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return Unclear(f"the error {value}")
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return Unclear(f"the date or time {value}")
    if digits := _DIGITS.fullmatch(cell.number_format):
        return f"{value:0{len(digits[0]) + (value < 0)}.{len(digits[2] or '')}f}"
    if cell.number_format in ("General", "@") and "e" not in (text := f"{value:.{_EXACT_DIGITS}g}"):
        return text
    return Unclear(f"the number {value} in the format {cell.number_format!r:.30}")
