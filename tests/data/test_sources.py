import csv
import gzip
import io
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leanrec import DataError
from leanrec.data import delimited
from leanrec.data.cells import text
from leanrec.data.sources import Source
from leanrec.options import FileOptions


def read(data, names=("a", "b"), **options):
    batches = Source(data, names, FileOptions(**options)).batches(names)
    return [
        row
        for cells in batches
        for row in zip(*(text(c).to_pylist() for c in cells.values()), strict=True)
    ]


def test_the_same_rows_score_the_same_from_every_source(model, fresh, tmp_path):
    rows = fresh[:300].to_pylist()
    rows[0] |= {"item": None, "user": None, "price": None, "history": None}
    rows[1] |= {"item": 10**15, "user": "NA"}
    table = pa.Table.from_pylist(rows)
    frame = pd.DataFrame(rows)
    assert frame["item"].dtype == float
    pq.write_table(table, tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.iloc[:, ::-1].rename(columns=str.upper).to_csv(tmp_path / "a.tsv.gz", sep="\t")
    frame.to_csv(tmp_path / "b.csv", sep=";", decimal=",", index=False, float_format="%.17g")
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (parts := tmp_path / "parts").mkdir()
    pq.write_table(table[:100], parts / "0.parquet")
    frame[100:].to_csv(parts / "1.csv", index=False)
    (parts / "_SUCCESS").touch()
    (parts / "README.md").write_text("Not rows.")
    frames = [
        table,
        table.to_reader(),
        frame,
        table.to_pandas(),
        pl.from_arrow(table),
        table.to_pydict(),
    ]
    frames += [
        pl.from_arrow(table).lazy(),
        frame.astype({"user": "category"}),
        frame.convert_dtypes(),
    ]
    wanted = model.predict(rows)
    for source in [*frames, *tmp_path.iterdir(), f"{parts}/[01].*"]:
        np.testing.assert_allclose(model.predict(source), wanted, atol=1e-6)


def test_long_ids_stay_exact_beside_blanks(tmp_path):
    values = [2**53 + 1, None, 2**64 + 1, 10**30 + 1, 2.5]
    rows = [{"a": value, "b": 1} for value in values]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    wanted = [("" if value is None else str(value), "1") for value in values]
    assert read(rows) == read(path) == read(pd.DataFrame(rows, dtype=object)) == wanted


@pytest.mark.parametrize(
    "content",
    [
        b"a,b\n1,x\n#2,y",
        b"\xef\xbb\xbfa;b\r\n1;x\r\n#2;y\r\n",
        b"\n\nA | B\n1|x\n\n#2|y\n\n",
        b'Export of 2024,\n\n"a","b"\n"1","x"\n"#2","y"\n',
        b'a, c, b\n1, "p, q", x\n#2, , y\n',
        b"sep=;\nb;extra;a\nx;;1\ny;;#2\n",
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    (path := tmp_path / "it's [1].csv").write_bytes(content)
    assert read(path) == [("1", "x"), ("#2", "y")]


def test_a_separator_and_an_encoding_are_asked_for_and_then_used(tmp_path):
    (path := tmp_path / "a.dat").write_bytes("a::b\n1::é\n".encode("latin-1"))
    with pytest.raises(DataError, match="--encoding"):
        read(path)
    with pytest.raises(DataError, match="--sep"):
        read(path, encoding="latin-1")
    assert read(path, encoding="latin-1", sep="::") == [("1", "é")]


@pytest.mark.parametrize("bad", ["1,2,3", "1,2,", "1", '1,"open', '"a"b,2'])
@pytest.mark.parametrize("at", [0, 1000, 2000])
def test_a_malformed_row_is_named_and_never_dropped(tmp_path, bad, at):
    lines = ["1,2"] * 2000
    lines.insert(at, bad)
    (path := tmp_path / "a.csv").write_text("\n".join(["a,b", *lines, ""]))
    with pytest.raises(DataError, match=rf"a\.csv, line {at + 2}: "):
        read(path)


CELLS = st.text('a,"\r\n é', max_size=6) | st.integers(14, 130).map(lambda size: "x" * size)


@given(st.lists(st.tuples(CELLS, CELLS), max_size=30), st.booleans(), st.sampled_from([3, 7, 999]))
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, cut, block):
    text = io.StringIO()
    csv.writer(text).writerows([("a", "b"), *rows])
    (path := tmp_path_factory.mktemp("csv") / "a.csv").write_bytes(
        text.getvalue()[: -2 if cut else None].encode()
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "_BLOCK", block)
        assert read(path) == rows


def test_a_malformed_row_far_into_a_file(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "a,b\n" + "1234567,1234567\n" * 3_000_000 + "1,2,3\n4,5\n"
    )
    with pytest.raises(DataError, match="line 3000002"):
        sum(1 for _ in Source(path, ["a"], FileOptions()).batches(["a"]))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"a": 1, "b": 2}\n{"a": 1,\n', r"a\.jsonl, line 2"),
        ("a.jsonl", b'{"a": 1, "b": 2}\n[1, 2]\n', r"a\.jsonl, line 2"),
        ("a.csv", b"", "is empty"),
        ("a.csv", b"a,c\n1,2\n", "no column 'b'"),
        ("a.csv", b"a,b,b\n1,2,3\n", "2 columns"),
        ("a.parquet", b"a,b\n", "Cannot read"),
        (
            "a.csv.gz",
            gzip.compress("".join(["a,b\n", *(f"{n},2\n" for n in range(99_999))]).encode())[:-999],
            r"a\.csv\.gz",
        ),
    ],
    ids=range(7),
)
def test_a_broken_file_is_named(tmp_path, name, content, message):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        read(path)


def test_files_given_for_validation_are_left_out_by_any_path(tmp_path):
    (folder := tmp_path / "log").mkdir()
    for name in ("train.csv", "valid.csv"):
        (folder / name).write_text("a,b\n1,2\n")
    (link := tmp_path / "link.csv").symlink_to(folder / "valid.csv")
    assert Source(folder, ["a"], FileOptions(), without=[link]).paths == [folder / "train.csv"]
    assert Source([{"a": 1}], ["a"], FileOptions(), without=[link]).paths == []
    with pytest.raises(DataError, match="No file is left"):
        Source(folder / "valid.csv", ["a"], FileOptions(), without=[link])
