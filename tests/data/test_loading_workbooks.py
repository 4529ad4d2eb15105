"""Examples typed in a spreadsheet and saved as xlsx."""

import datetime
import io
import re
import zipfile

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import spherical_steering as ss
from spherical_steering.data.loading import load_prompts

HEADER = ["prompt", "chosen", "rejected"]
ROWS = [["Größe? 世界", "NA", "None"], ["Two\nlines", " 007", "007"]]
CLEAN = [ss.Example(prompt, [chosen], [rejected]) for prompt, chosen, rejected in ROWS]


def workbook(**sheets):
    """A cell is a value, or a value and its number format."""
    book, content = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for number, row in enumerate(rows, 1):
            for column, cell in enumerate(row, 1):
                value, form = cell if isinstance(cell, tuple) else (cell, None)
                made = sheet.cell(number, column, value)
                made.number_format = form or made.number_format
    book.save(content)
    return content.getvalue()


def rewritten(content, change):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(result, "w", 8) as new:
        for name in old.namelist():
            # Without the time in it, a fuzzed workbook is the same on every run.
            part = re.sub(rb"\d{4}-[\d-]+T[\d:]+Z", b"2026-01-02T00:00:00Z", old.read(name))
            new.writestr(zipfile.ZipInfo(name), change(part) if "sheet2" in name else part, 8)
    return result.getvalue()


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def read(content, **options):
        (path := tmp_path_factory.getbasetemp() / "pairs.xlsx").write_bytes(content)
        return ss.load_examples(path, **options)

    return read


PLAIN = rewritten(workbook(Pairs=[HEADER, *ROWS]), bytes)
TODAY = datetime.date(2026, 1, 2)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        workbook(
            Pairs=[["My pairs"], [], [" Prompt", "CHOSEN ", "Rejected"], ROWS[0], [], ROWS[1]]
        ),
        workbook(Pairs=[[None, *row, None, " "] for row in (HEADER, *ROWS)]),
        workbook(Notes=[["Read me"]], Pairs=[HEADER, *ROWS]),
        workbook(Pairs=[[*HEADER, "added"], [*ROWS[0], TODAY], ROWS[1]]),
        workbook(Pairs=[HEADER, ROWS[0], ["Two_x000D_\nlines", " 007", (7, "000")]]),
        rewritten(PLAIN, lambda xml: xml.replace(b'ref="A1:C3"', b'ref="A1:A1"')),
    ],
    ids=["clean", "title", "margins", "notes", "dates", "formats", "wrong size"],
)
def test_loads_like_a_clean_file(load, content):
    assert load(content) == CLEAN


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        (True, "TRUE"),
        ("true", "true"),
        (4, "4"),
        (0.1 + 0.2, "0.3"),
        ((-1.5, "00.00"), "-01.50"),
        ((0.125, "0.00"), "0.13"),
    ],
)
def test_a_cell_is_what_the_sheet_shows(load, cell, text):
    assert load(workbook(Pairs=[HEADER, ["a", cell, "b"]]))[0].positives == [text]


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        (TODAY, "stored as the date"),
        ((0.5, "0%"), "in the format '0%'"),
        (12345678901234567890, "stored as the number"),
        ("#N/A", "the error #N/A"),
        ("=A1", "formula with no saved result"),
        ((1234567890123456789, "0"), "stored as the number"),
    ],
)
@pytest.mark.parametrize("column", [0, 1])
def test_a_cell_that_no_longer_says_what_was_typed_is_named(load, cell, words, column):
    row = ["a", "b", "c"]
    row[column] = cell
    with pytest.raises(ss.SteeringError, match=f"pairs.xlsx, row 3.*{words}"):
        load(workbook(Pairs=[HEADER, ROWS[0], row]))


def test_a_formula_is_its_saved_result(load):
    def saved(xml):
        for formula, result in ((b"1", b"NA"), (b"2", b"")):
            cell = rb"><f>%s</f><v ?(/|></v)>" % formula
            xml = re.sub(cell, b' t="str"><f>1</f><v>%s</v>' % result, xml)
        return xml

    content = workbook(Pairs=[HEADER, [ROWS[0][0], "=1", "None"], ["=2"] * 3, ROWS[1]])
    assert load(rewritten(content, saved)) == CLEAN


def test_joined_csv_files_and_a_single_column_keep_their_headers(tmp_path):
    (path := tmp_path / "joined.csv").write_text(
        "\ufeffprompt,chosen,rejected\na,b,c\n" * 2, "utf-8"
    )
    assert ss.load_examples(path) == [ss.Example("a", ["b"], ["c"])] * 2
    (path := tmp_path / "one.xlsx").write_bytes(
        workbook(A=[["Mine"], ["prompt"], ["a"], ["b", "note"]])
    )
    assert load_prompts(path) == ["a", "b"]


def test_labels_sheets_and_missing_headers(load):
    two = workbook(Old=[HEADER, ROWS[0]], New=[HEADER, *ROWS])
    with pytest.raises(ss.SteeringError, match="sheets 'Old', 'New'"):
        load(two)
    assert load(two, subset="New") == load(workbook(Pairs=ROWS), columns=HEADER) == CLEAN
    first, second = load(workbook(Texts=[["text", "label"], ["a", 1], ["b", 0]]))
    assert (first.positives, second.negatives) == (["a"], ["b"])


def test_what_is_too_large_or_no_workbook_is_refused(load, monkeypatch):
    with pytest.raises(ss.SteeringError, match="not a readable workbook"):
        load(b"prompt,chosen,rejected")
    with pytest.raises(ss.SteeringError, match="1,000 columns"):
        load(workbook(Pairs=[[None] * 1000 + ["a"]]))
    monkeypatch.setattr("spherical_steering.data.rows.MAX_BYTES", 2**20)
    with pytest.raises(ss.SteeringError, match="over the limit"):
        load(rewritten(PLAIN, lambda xml: xml + b" " * 2**20))


@given(st.integers(0, 2000), st.integers(0, 9), st.binary(max_size=4), st.booleans())
def test_a_damaged_workbook_loads_or_raises_a_steering_error(load, at, cut, added, inside):
    def spoil(content):
        start = at * len(content) // 2000
        return content[:start] + added + content[start + cut :]

    try:
        examples = load(rewritten(PLAIN, spoil) if inside else spoil(PLAIN))
    except ss.SteeringError:
        return
    assert 0 < len(examples) <= len(CLEAN)
