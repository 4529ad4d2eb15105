"""Each file format, saved as people save it."""

import contextlib
import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spherical_steering.data import rows
from spherical_steering.data.examples import Example
from spherical_steering.data.loading import load_examples
from spherical_steering.data.tables import read_rows
from spherical_steering.errors import SteeringError, SteeringWarning

HEADER = "prompt,chosen,rejected\n"
CSV = HEADER + 'Café?," Oui, 是",NA\n"Two\nlines",007,TRUE\n'
ROWS = [
    {"prompt": "Café?", "chosen": " Oui, 是", "rejected": "NA"},
    {"prompt": "Two\nlines", "chosen": "007", "rejected": "TRUE"},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
EXPECTED = [Example("Café?", [" Oui, 是"], ["NA"]), Example("Two\nlines", ["007"], ["TRUE"])]

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def write(name, content):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return folder / name

    return write


def parquet(records):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), buffer)
    return buffer.getvalue()


SAME_CONTENT = {
    "clean.csv": CSV,
    "UPPER.CSV": CSV,
    "bom-crlf.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": 'sep=;\nprompt;chosen;rejected\nCafé?; Oui, 是;NA\n"Two\nlines";007;TRUE',
    "tabs.tsv": 'prompt\tchosen\trejected\nCafé?\t Oui, 是\tNA\n"Two\nlines"\t007\tTRUE\n',
    "header-case.csv": CSV.replace(HEADER, " Prompt ,CHOSEN, Rejected\n"),
    "empty-rows.csv": "\n,,\n" + CSV.replace("NA\n", "NA\n\n , ,\n") + ",,\n",
    "title.csv": "My pairs,,\nSaved,in March\n\n" + CSV,
    "joined.csv": CSV.replace("NA\n", "NA\n" + HEADER),
    "unnamed.csv": ',prompt,chosen,rejected,\n0,Café?," Oui, 是",NA,\n1,"Two\nlines",007,TRUE,\n',
    "clean.jsonl": "\n".join(LINES),
    "joined.jsonl": "".join(f"\ufeff{line}\r\n\r\n" for line in LINES),
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "lines.json": "\n".join(LINES),
    "list.jsonl": json.dumps(ROWS),
    "key-case.json": json.dumps(ROWS).replace('"chosen"', '" Chosen"'),
    "clean.parquet": parquet(ROWS),
}


@pytest.mark.parametrize("name", SAME_CONTENT)
def test_loads_like_a_clean_file(write, name):
    assert load_examples(write(name, SAME_CONTENT[name])) == EXPECTED


@pytest.mark.parametrize(
    ("name", "places"),
    [
        ("title.csv", ["row 5", "row 6"]),
        ("joined.jsonl", ["line 1", "line 3"]),
        ("list.json", ["row 1", "row 2"]),
        ("clean.parquet", ["row 1", "row 2"]),
    ],
)
def test_source_is_where_an_editor_shows_the_row(write, name, places):
    examples = load_examples(str(write(name, SAME_CONTENT[name])))
    assert [example.source for example in examples] == [f"{name}, {place}" for place in places]


BROKEN = {
    "long-row.csv": (HEADER + "a,b,c\nd,e,f,g\n", "row 3 should have 3 cells.* has 4"),
    "short-row.csv": (HEADER + "a,b\n", "row 2 should have 3 cells.* has 2"),
    "unclosed.csv": (HEADER + 'a,b,c\nd,"e,f\ng,h,i\n', "row 3 has an unclosed or stray quote"),
    "stray.csv": (HEADER + 'a,"b" said,c\n', "row 2 has an unclosed or stray quote"),
    "twice.csv": ("prompt,chosen,Chosen ,rejected\na,b,c,d\n", "two columns are named 'chosen'"),
    "data-like-header.csv": ("q,a,b\nGreat?,positive,negative\nx,y,z\n", "columns 'q', 'a', 'b'"),
    "header-only.csv": (HEADER, "no rows"),
    "empty.csv": ("", "no rows"),
    "empty.json": ("[]", "no rows"),
    "latin.csv": ((HEADER + "Café,a,b\n").encode("cp1252"), "line 2 is not UTF-8"),
    "utf16.csv": (CSV.encode("utf-16"), "Save it as UTF-8"),
    "utf16le.csv": (HEADER.encode("utf-16-le"), "Save it as UTF-8"),
    "cut.jsonl": (f"{LINES[0]}\n{LINES[1][:-1]}\n{LINES[0]}", "line 2 is not valid JSON"),
    "twice.json": ('[{"a": 1}, {"b": {"c": 1, "c": 2}}]', "row 2 has the key 'c' twice"),
    "strings.json": ('["a"]', "row 1 is 'a'. Write each row as an object"),
    "half.jsonl": ('{"text": "\\ud83d"}', "half of a character"),
    "number.jsonl": ('{"a": ' + "1" * 5000 + "}", "number too long"),
    "deep.jsonl": ('{"a": ' + "[" * 40 + "]" * 40 + "}", "more than 32 levels"),
    "deeper.json": ("[" * 200_000, "more than 32 levels"),
    "cut.parquet": (parquet(ROWS)[:-20], "not a readable Parquet file"),
    "book.ods": (b"PK\x03\x04", "Save it as .xlsx or CSV"),
    "pairs.jsonl.gz": (b"\x1f\x8b", "must end in .jsonl"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_the_cause(write, name):
    content, cause = BROKEN[name]
    with pytest.raises(SteeringError, match=f"^{name}.*{cause}"):
        load_examples(write(name, content))


def test_spaces_after_separators_are_kept_with_a_warning(write):
    with pytest.warns(SteeringWarning, match="spaces after its separators"):
        examples = load_examples(write("spaced.csv", 'prompt, chosen, rejected\n2+2?, 4,"5"\n'))
    assert examples == [Example("2+2?", [" 4"], ["5"])]


def test_a_long_cell_loads_and_the_csv_limit_is_put_back(write):
    limit = csv.field_size_limit()
    answer = "x" * (limit + 1)
    assert load_examples(write("long.csv", f"{HEADER}a,{answer},c"))[0].positives == [answer]
    with pytest.raises(SteeringError):
        load_examples(write("long.csv", f'{HEADER}a,"{answer},c'))
    assert csv.field_size_limit() == limit


def test_columns_stand_in_for_a_header(write):
    path = write("bare.tsv", "So, so good\t4,27\nNo, no\t2\n")
    assert [row.cells for row in read_rows(path, columns=["Text", "label"])] == [
        {"text": "So, so good", "label": "4,27"},
        {"text": "No, no", "label": "2"},
    ]


@pytest.mark.parametrize("source", ["pairs.jsonl", "data/pairs.jsnl", "a/b/c", "pairs", "csv"])
def test_a_mistyped_path_is_not_sent_to_the_hub(source):
    with pytest.raises(SteeringError, match=f"^{source}: no such file. Check the path"):
        load_examples(source)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"split": "test"}, "for Hub datasets"),
        ({"columns": ["a"]}, "for CSV, TSV and xlsx files"),
        ({"columns": "a,b"}, "list of names"),
        ({"prompt": 0}, "prompt must be a name"),
    ],
)
def test_options_that_do_not_fit_are_refused(write, options, cause):
    with pytest.raises(SteeringError, match=cause):
        load_examples(write("list.json", json.dumps(ROWS)), **options)


@pytest.mark.parametrize("source", [None, "", ROWS])
def test_a_source_that_is_not_a_path_is_refused(source):
    with pytest.raises(SteeringError, match="Expected a file path"):
        load_examples(source)


def test_a_huge_file_is_refused_unread(write):
    path = write("huge.jsonl", "")
    with path.open("wb") as file:
        file.truncate(rows.MAX_BYTES + 1)
    with pytest.raises(SteeringError, match="limit of 512 MiB"):
        load_examples(path)


def test_a_parquet_file_is_measured_unpacked(write, monkeypatch):
    monkeypatch.setattr(rows, "MAX_BYTES", 2**20)
    with pytest.raises(SteeringError, match="limit of 1 MiB"):
        load_examples(write("packed.parquet", parquet([{"text": "x" * 2000}] * 1000)))


@pytest.mark.parametrize("name", ["clean.csv", "clean.jsonl", "clean.parquet"])
def test_too_many_rows_are_refused(write, monkeypatch, name):
    monkeypatch.setattr(rows, "MAX_ROWS", 1)
    with pytest.raises(SteeringError, match="limit of 1 rows"):
        load_examples(write(name, SAME_CONTENT[name]))


cells = st.text(" ,;|\t\"'\n\\aé是0\u2028", min_size=1, max_size=8).filter(str.strip)


@quick
@given(st.lists(st.tuples(cells, cells, cells), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_text_survives_csv_and_jsonl(write, table, delimiter):
    names = ["prompt", "chosen", "rejected"]
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([names, *table])
    lines = (json.dumps(dict(zip(names, row, strict=True)), ensure_ascii=False) for row in table)
    expected = [Example(prompt, [chosen], [rejected]) for prompt, chosen, rejected in table]
    assert load_examples(write("any.csv", buffer.getvalue())) == expected
    assert load_examples(write("any.jsonl", "\n".join(lines))) == expected


@quick
@given(
    st.sampled_from(["clean.csv", "clean.jsonl", "list.json", "clean.parquet"]),
    st.integers(0, 2000),
    st.binary(max_size=4),
)
def test_a_damaged_file_loads_or_raises_a_steering_error(write, name, at, noise):
    content = write(name, SAME_CONTENT[name]).read_bytes()
    at %= len(content)
    with contextlib.suppress(SteeringError):
        load_examples(write(name, content[:at] + noise + content[at + 2 :]))
