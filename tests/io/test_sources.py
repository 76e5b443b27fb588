import csv
import gzip
import io
import json
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leanrec import DataError, OptionError
from leanrec.features.cells import text
from leanrec.io import delimited
from leanrec.io.scores import write_scores
from leanrec.io.sources import Source
from leanrec.options import FileOptions


def read(data, **options):
    batches = Source(data, ["a", "b"], FileOptions(**options)).batches(["a", "b"])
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


JSON_LINES = b'{"a": 1, "b": "x"}\n{"a": 2, "b": "y"}\n'


@pytest.mark.parametrize(("ending", "codec"), [("gz", "gzip"), ("bz2", "bz2"), ("zst", "zstd")])
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a"])
def test_compressed_text(tmp_path, name, ending, codec):
    with pa.output_stream(tmp_path / f"{name}.{ending}", codec) as stream:
        stream.write(b"a,b\n1,x\n2,y\n" if name == "a.csv" else JSON_LINES)
    assert read(tmp_path) == [("1", "x"), ("2", "y")]


def test_rows_are_not_written_plain_under_a_compressed_name(tmp_path):
    with pytest.raises(OptionError, match=r"not written as \.zst"):
        write_scores(iter([]), ["score"], tmp_path / "a.csv.zst")


def test_a_format_that_no_ending_names_is_known_by_its_start(tmp_path):
    pq.write_table(pa.table({"a": [1, 2], "b": ["x", "y"]}), tmp_path / "000000_0")
    (tmp_path / "events.log").write_bytes(JSON_LINES)
    (tmp_path / "part.txt").write_text("PAR1,a,b\n,1,x\n,2,y\n")
    assert read(tmp_path) == [("1", "x"), ("2", "y")] * 3


def test_indented_objects_are_rows(tmp_path):
    (path := tmp_path / "a.json").write_bytes(JSON_LINES.replace(b"{", b"{\r\n  "))
    assert read(path) == [("1", "x"), ("2", "y")]


def test_nested_objects_are_warned_of(quick, tmp_path, caplog):
    rows = [{"label": n % 2, "user": f"u{n % 7}", "device": {"os": n % 3}} for n in range(100)]
    (path := tmp_path / "a.json").write_text(json.dumps(rows))
    quick(path, epochs=1)
    assert "'device' holds JSON objects" in caplog.text and "'user' holds" not in caplog.text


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
        ("a.json", b'[{"a": 1, "b": 2}, 3]', "not one JSON array of objects"),
        ("a.json", b'[{"a": 1, "b": 2}, {"a": 1', "not one JSON array of objects"),
        ("a.json", b'{"a": {"0": 1}, "b": {"0": 2}}', "an object for each column"),
        ("a.json", b'{\n "a": 1, "b": 2}\n{\n "a": 1', "not JSON objects"),
        ("a.xlsx", b"PK\3\4\x14\0\xa7", "save a spreadsheet"),
        ("a.jsonl", b"{}\n{}\n", "no column 'a'"),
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
    ids=range(13),
)
def test_a_broken_file_is_named(tmp_path, name, content, message):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        read(path)


def test_files_given_for_validation_are_left_out_by_any_path(tmp_path):
    (folder := tmp_path / "log").mkdir()
    for name in ("train", "valid"):
        (folder / f"{name}.csv").write_text(f"a,b\n{name},2\n")
    (link := tmp_path / "link.csv").symlink_to(folder / "valid.csv")
    for data in (folder, [{"a": "train"}]):
        source = Source(data, ["a"], FileOptions(), without=[link])
        assert [cells["a"].to_pylist() for cells in source.batches(["a"])] == [["train"]]
    with pytest.raises(DataError, match="No file is left"):
        Source(folder / "valid.csv", ["a"], FileOptions(), without=[link])


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_rows(tmp_path, indent):
    rows = [{"a": 2**64 + 1, "b": "x"}, {}, {"b": "y"}]
    (path := tmp_path / "a.json").write_text(json.dumps(rows, indent=indent))
    assert read(path) == [(str(2**64 + 1), "x"), ("", ""), ("", "y")]


@pytest.mark.parametrize("separator", ["::", "¦", "<|>"])
def test_a_long_separator_within_quotes_is_text(tmp_path, separator):
    path = tmp_path / "a.dat"
    path.write_text('a::b\n"1::2"::x\n'.replace("::", separator), encoding="utf-8")
    assert read(path, sep=separator) == [(f"1{separator}2", "x")]


@pytest.mark.parametrize(
    ("content", "options", "wanted"),
    [
        ("1,x\n2,a\n", {"names": "a,b"}, [("1", "x"), ("2", "a")]),
        ("x,y\nz,a\n", {"names": "a,b"}, [("x", "y"), ("z", "a")]),
        ("old,b\nx,y\n", {"names": "a,b"}, [("x", "y")]),
        ("p,q\n1,y\n", {"names": "a,b"}, [("1", "y")]),
        ("b,a\ny,x\n", {"names": "a,b"}, [("x", "y")]),
        ("1;x,y,z\n", {"names": "a,b"}, [("1", "x,y,z")]),
        ("10:30 11:45\n", {"names": "a,b", "sep": " "}, [("10:30", "11:45")]),
    ],
)
def test_given_names_and_separators_come_before_all_that_is_sniffed(
    tmp_path, content, options, wanted
):
    (path := tmp_path / "a.txt").write_text(content)
    assert read(path, **options) == wanted


@pytest.mark.parametrize("block", [5, 999])
@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        ("a\r\n1\r\n\r\n\r\n2\r\n\r\n", ["1", "", "", "2"]),
        ('a\n\n1\n""\n', ["", "1", ""]),
        ("a,y\n1,0\n,\n2,1\n,\n,\n", ["1", "", "2"]),
        ("a,y\n1,\n,\n2,\n,\n", ["1", "", "2", ""]),
        ("n,a,y\n1,1,0\n2,,\n", ["1", ""]),
        ("a,b\n1,0\n,\n", ["1", ""]),
    ],
)
def test_a_row_of_blanks_keeps_its_place(tmp_path, monkeypatch, content, wanted, block):
    monkeypatch.setattr(delimited, "_BLOCK", block)
    (path := tmp_path / "a.csv").write_bytes(content.encode())
    batches = Source(path, ["a"], FileOptions(), "y").batches(["a"])
    assert [cell for cells in batches for cell in cells["a"].to_pylist()] == wanted


def test_partitions_and_named_indexes_are_columns(tmp_path):
    frame = pd.DataFrame({"a": [1, 2, 3], "b": ["New York", "a/b", None]})
    wanted = [("1", "New York"), ("2", "a/b"), ("3", "")]
    frame.to_parquet(folder := tmp_path / "seed=1", partition_cols=["b"])
    assert Source(folder, [], FileOptions()).names == ["a", "b"]
    assert sorted(read(folder)) == sorted(read(f"{folder}/*/*")) == wanted
    assert read(folder / "b=New%20York") == wanted[:1]
    ranged = frame[["b"]].set_axis(pd.RangeIndex(1, 4, name="a"))
    ranged.to_parquet(tmp_path / "a.parquet")
    for source in (frame.set_index("b"), frame.set_index(["a", "b"]), ranged):
        assert read(source) == wanted
    assert read(tmp_path / "a.parquet") == wanted


def test_a_column_that_only_later_files_have_is_learned(quick, log, tmp_path, caplog):
    pq.write_table(log[:200].drop_columns("history"), tmp_path / "1.parquet")
    log[200:900].to_pandas().to_csv(tmp_path / "2.csv", index=False)
    model = quick(tmp_path, epochs=1)
    assert model.roles["history"] == "list" and "no column 'history' in" in caplog.text
    rows = [row | {"history": None} for row in log[:200].to_pylist()] + log[200:900].to_pylist()
    np.testing.assert_allclose(model.predict(tmp_path), model.predict(rows), atol=1e-6)
    (tmp_path / "3.csv").write_text("other,columns\nx,y\n")
    with pytest.raises(DataError, match=r"no column .*3\.csv"):
        model.predict(tmp_path)


def test_polars_text_and_128_bit_integers(quick):
    numbers = np.random.default_rng(0).integers(9, size=400)
    rows = [
        {"label": int(n > 3 + at % 3), "a": 2**100 + int(n), "b": [f"x{at % 7}"], "c": f"c{at % 5}"}
        for at, n in enumerate(numbers)
    ]
    rows.append(dict.fromkeys(rows[0]))
    frame = pl.DataFrame(rows, schema_overrides={"a": pl.Int128})
    model = quick(frame, epochs=1, model="lr", dim=None, hidden=None)
    assert np.array_equal(model.predict(frame), model.predict(rows))
    assert model.evaluate(frame, "c") == model.evaluate(rows, "c")


def test_a_series_is_a_row(model, fresh):
    frame = fresh[:3].to_pandas()
    wanted = model.predict(frame)
    assert model.predict(frame.iloc[1]).tolist() == [wanted[1]]
    assert np.array_equal(model.predict([row for _, row in frame.iterrows()]), wanted)
    for column in (frame["price"], pl.Series([1, 2])):
        with pytest.raises(DataError):
            model.predict(column)


def test_unused_keys_cost_memory_in_proportion_to_their_number():
    rows = [{"a": n, "B" if n % 2 else "b": 1, f"seen{n}": 1} for n in range(3000)]
    tracemalloc.start()
    found = read(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == [(str(n), "1") for n in range(3000)] and peak < 10_000_000


def test_kept_cells_stay_as_they_are(model, fresh, tmp_path):
    (folder := tmp_path / "rows").mkdir()
    first = fresh[:1].append_column("tag", [[7]]).append_column("x", [[np.nan]])
    pq.write_table(first, folder / "a.parquet")
    fresh[1:2].to_pandas().assign(tag="007").to_csv(folder / "b.csv")
    for name in ("out.parquet", "out.jsonl"):
        write_scores(model.score_batches(folder, "tag,x"), ["tag", "x", "score"], tmp_path / name)
    assert pq.read_table(tmp_path / "out.parquet")["tag"].to_pylist() == ["7", "007"]
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [(row["tag"], row["x"]) for row in map(json.loads, lines)] == [
        ("7", None),
        ("007", None),
    ]


@pytest.mark.parametrize("size", [150, 1500])
def test_a_wholly_new_column_is_named(model, fresh, caplog, size):
    rows = fresh[:size].to_pandas()
    model.predict(rows)
    model.predict(rows.assign(user=["new"] * (size - 9) + list(rows["user"][:9])))
    assert not caplog.records
    rows["user"] = rows["user"].str.upper()
    model.predict(rows)
    model.predict(
        fresh[:size]
        .set_column(fresh.column_names.index("user"), "user", [rows["user"]])
        .to_pylist()
    )
    model.evaluate(rows)
    assert caplog.text.count(f"Column 'user': all {size:,} of its IDs are unseen") == 3


def test_a_model_that_keeps_no_keys_warns_of_no_new_column(quick, log, caplog):
    model = quick(log[:1000], embedding="hash", epochs=1)
    model.predict(log[:1000])
    model.evaluate(log[:1000])
    assert "unseen" not in caplog.text
