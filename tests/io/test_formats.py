"""Files as people download them. The rows are generated, in each format's layout."""

import numpy as np
import pandas as pd
import pytest

import leanrec
from leanrec import DataError
from leanrec.dataset.synthetic import click_log
from leanrec.io.sources import Source
from leanrec.options import FileOptions

FAST = {"model": "lr", "dim": None, "hidden": None, "epochs": 2}


def columns(path, *hints):
    source = Source(path, hints or ["label"], FileOptions(), "label")
    batch = next(source.batches(source.names), {})
    return {name: cells.to_pylist() for name, cells in batch.items()}


def test_headerless_criteo_trains_and_scores_a_file_without_labels(quick, tmp_path):
    rows = next(click_log(1500))[0].to_pandas().rename(columns={"click": "label"})
    rows.to_csv(tmp_path / "train.tsv", sep="\t", header=False, index=False)
    rows.iloc[:, 1:].to_csv(tmp_path / "test.txt", sep="\t", header=False, index=False)
    wanted = quick(rows, **FAST).predict(rows)
    for label in ("label", "click", "0"):
        model = quick(tmp_path / "train.tsv", label, **FAST)
        for source in (tmp_path / "test.txt", tmp_path / "train.tsv", rows):
            assert np.array_equal(model.predict(source), wanted)


def test_other_headerless_files_get_numbered_or_given_names(quick, log, tmp_path):
    rows = log.select(["user", "label", "item"]).to_pandas().astype({"label": int})[:900]
    (path := tmp_path / "a.dat").write_text(
        "\ufeff" + "".join(f"{a}::{b}::{c}\n" for a, b, c in rows.values)
    )
    with pytest.raises(DataError, match="--sep ::"):
        quick(path)
    with pytest.raises(DataError, match=r"no header: --names.*column1, column2, column3"):
        quick(path, sep="::")
    wanted = quick(rows, **FAST).predict(rows)
    for options in ({"label": "column2"}, {"names": "user,label,item"}):
        assert np.array_equal(
            quick(path, sep="::", **options, **FAST).predict(path, sep="::"), wanted
        )


def test_libfm_fields_are_found_from_their_ranges(quick, log, tmp_path):
    rows = log.select(["label", "user", "item"]).to_pandas()[:2000]
    lines = [f"{2 * a - 1} {100 + c}:1 {b[1:]}:1" for a, b, c in rows.values]
    (path := tmp_path / "a.txt").write_text("\r\n".join(lines))
    model = quick(path, "y")
    assert (
        list(model.roles) == ["field1of2_id", "field2of2_id"] and model.evaluate(path)["auc"] > 0.82
    )
    path.write_text("# a note\n" + lines[0].partition(" ")[2] + "\n\n1 5:1 6:1 101:1\n")
    with pytest.raises(DataError, match="line 4: the row does not have 2 features"):
        model.predict(path)


@pytest.mark.parametrize("end", ["\r", "\r\n"])
def test_a_libfm_comment_ends_with_its_line(tmp_path, end):
    (path := tmp_path / "a.libfm").write_bytes(f"1 3:1 9:1 # why{end}0 4:1 8:1{end}".encode())
    assert columns(path) == {"label": ["1", "0"], "field1of2_id": [3, 4], "field2of2_id": [9, 8]}


def test_libfm_and_libffm_lose_no_feature_and_no_value(tmp_path):
    (path := tmp_path / "a.libfm").write_text(
        "1 qid:7 9:1 2:0.5 # why\n0 qid:8\n-1 qid:8 4:1 2:-3e1 5:0\n"
    )
    assert columns(path) == {
        "label": ["1", "0", "-1"],
        "feature_ids": [[2, 9], [], [2, 4]],
        "value2": [0.5, 0, -30],
        "value5": [0, 0, 0],
        "qid": ["7", "8", "8"],
    }
    (path := tmp_path / "a.libffm").write_text("1 0:3:1 1:7:1 1:8:1\n0 2:5:0.25\n")
    assert columns(path) == {
        "label": ["1", "0"],
        "field0_id": [3, None],
        "field1_ids": [[7, 8], []],
        "field2_id": [None, 5],
        "value2": [0, 0.25],
    }
    path.write_text("1 0:3:1\n0 0:4:1\n1 0:x:1\n")
    with pytest.raises(DataError, match=r"a\.libffm, line 3: .*field:index:value"):
        columns(path)


def test_a_recbole_header_gives_names_and_roles(quick, tmp_path):
    random = np.random.default_rng(0)
    numbers = random.integers(1, 90, (600, 3))
    lines = [
        f"{a % 3 % 2}\t{b}\t{c}\tg{b % 5} g{c % 7}\t{10**9 + 999 * a * b}" for a, b, c in numbers
    ]
    header = "label:float\tage:token\tzone:float\tkinds:token_seq\ttimestamp:float"
    (path := tmp_path / "a.inter").write_text("\n".join([header, *lines]))
    model = quick(path, "label:float", **FAST)
    assert model.roles == {
        "age": "categorical",
        "zone": "numeric",
        "kinds": "list",
        "timestamp": "time",
    }


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("hour", "%y%m%d%H"),
        ("date", "%Y%m%d"),
        ("at", "%d/%m/%Y %H:%M"),
        ("at", "%d %b %Y %H:%M:%S.000"),
    ],
)
def test_times_in_any_spelling_teach_the_day_of_the_week(quick, name, form):
    random = np.random.default_rng(0)
    moments = pd.Timestamp("2014-10-01") + pd.to_timedelta(random.integers(2000, size=3000), "h")
    rows = {
        "label": random.random(3000) < np.where(moments.day_of_week > 4, 0.8, 0.2),
        name: moments.strftime(form),
    }
    model = quick(rows, **FAST)
    assert model.roles == {name: "time"} and model.metrics["auc"] > 0.7


@pytest.mark.parametrize("kind", ["set after a click", "a score", "the label again", "sorted rows"])
def test_a_column_that_gives_the_label_away_stops_training(cli, kind):
    random = np.random.default_rng(0)
    labels = np.sort(random.random(2000) < 0.02)
    leaks = {
        "set after a click": np.where(
            labels, [f"2017-11-08 2:{n % 60:02}" for n in range(2000)], ""
        ),
        "a score": labels + random.random(2000),
        "the label again": np.where(labels, "sold", "open"),
        "sorted rows": np.arange(2000) * 7.5,
    }
    pd.DataFrame({"y": labels, "a": random.integers(9, size=2000), "b": leaks[kind]}).to_csv(
        "a.csv"
    )
    line = "train a.csv --label y --out m --model lr --l2 0.01 --epochs 1"
    result = cli(line)
    assert (
        result.code == 2
        and "'b': it predicts the label" in result.err
        and "--ignore b" in result.err
    )
    assert cli(f"{line} --ignore b").code == cli(f"{line} --categorical b").code == 0


def test_strong_columns_and_rare_ids_are_no_leaks(quick):
    random = np.random.default_rng(0)
    labels = random.random(400) < 0.03
    rows = {
        "label": labels,
        "id": random.integers(150, size=400),
        "x": 2 * labels + random.normal(size=400),
    }
    assert len(quick(rows, **FAST).roles) == 2


def test_libfm_corruptions_are_read_or_refused(tmp_path, corruptions):
    model_columns = ["field1of3_id", "field3of3_id", "value7"]
    texts = (
        "1 3:1 7:0.5 20:1\n-1 4:1 9:1 21:1\n0 qid:2 2:1 7:1 22:1\n",
        "1 0:3:1 1:7:0.5\n0 1:9:1 1:4:1\n",
    )
    random, path, refused = np.random.default_rng(0), tmp_path / "a.libfm", 0
    for turn in range(corruptions):
        data = bytearray(texts[turn % 2].encode())
        for _ in range(random.integers(1, 4)):
            at, mark = (
                random.integers(len(data)),
                random.choice(list(b"0123456789: \n\r\t-.e#\0\xff")),
            )
            data[at : at + random.integers(3)] = bytes([mark]) * random.choice([0, 1, 1, 1, 25])
        path.write_bytes(data)
        try:
            found = columns(path, *model_columns * (turn % 4 == 0))
        except leanrec.DataError:
            refused += 1
            continue
        lines = [line.partition("#")[0].split() for line in data.decode().splitlines()]
        firsts = [words[0] if ":" not in words[0] else "" for words in lines if words]
        assert found.get("label", []) == firsts, bytes(data)
    assert 0.2 < refused / corruptions < 0.95
