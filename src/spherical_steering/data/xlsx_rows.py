"""Rows from an Excel workbook, with each cell as the text that the sheet shows."""

import io
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator, Sequence
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import partial
from itertools import islice
from typing import Any

from spherical_steering.data.grid import HEADER_WITHIN, Line, as_row, find_header, keys_and_body
from spherical_steering.data.rows import Row, Unclear, check_size
from spherical_steering.errors import SteeringError, listing

# Such as 000, under which a typed 007 is stored as 7, or 0.00.
_DIGITS = re.compile(r"0+(\.(0+))?")
_EXACT_DIGITS = 15
_FORMULA = Unclear("a formula with no saved result")


def xlsx_rows(
    data: bytes, name: str, columns: Sequence[str] | None, known: Collection[str], sheet: str | None
) -> Iterator[Row]:
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            check_size(name, size=sum(each.file_size for each in archive.infolist()))
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of lost styling.
            # A workbook opens with its formulas or with their results, and never with both.
            opened = partial(openpyxl.load_workbook, read_only=True)
            typed = _chosen(opened(io.BytesIO(data)).worksheets, name, known, sheet)
            lines = list(_lines(typed, name))
            if any(cell is _FORMULA for line in lines for cell in line.cells):
                _fill_in(lines, opened(io.BytesIO(data), data_only=True)[typed.title])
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


def _fill_in(lines: list[Line], results: Any) -> None:
    results.reset_dimensions()
    by_number = {line.number: line.cells for line in lines}
    for number, cells in enumerate(results.iter_rows(), start=1):
        for column, own in enumerate(by_number.get(number, ())):
            # An empty text is a result too, and is stored with a type of its own.
            if own is _FORMULA and (
                cells[column].value is not None or cells[column].data_type != "n"
            ):
                by_number[number][column] = _shown(cells[column])
    lines[:] = [line for line in lines if line.filled]


def _shown(cell: Any) -> str | Unclear:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "f":
        return _FORMULA
    if cell.data_type == "e":
        return Unclear(f"the error {value}")
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return Unclear(f"the date or time {value}")
    text, form = f"{value:.{_EXACT_DIGITS}g}", cell.number_format
    if "e" not in text and form in ("General", "@"):
        return text
    if "e" not in text and (digits := _DIGITS.fullmatch(form)):
        with localcontext(rounding=ROUND_HALF_UP):
            return f"{Decimal(text):0{len(form) + (value < 0)}.{len(digits[2] or '')}f}"
    return Unclear(f"the number {value} in the format {form!r:.30}")
