"""A score depends on its row alone: not on its batch, its source or the types that hold it."""

import datetime as dt
import json
import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import leanrec

FAST = {"model": "lr", "dim": None, "hidden": None, "epochs": 2, "l2": 1e-5}
START = dt.datetime(2024, 3, 1)
BINS = pd.interval_range(0, 30, 3)


def typed_rows(count, seed):
    """Each row's values, in the type that leaves no doubt."""
    random = np.random.default_rng(seed)
    return [
        {
            "user": int(random.integers(1001, 1021)),
            "city": str(random.choice(["São Paulo", "Łódź", "Rome"])),
            "member": bool(random.integers(2)),
            "flag": int(random.integers(2)),
            "size_code": float(random.choice([1, 2, 2.5, 1.125])),
            "price": float(random.choice([random.integers(3000), random.integers(9000) / 1000])),
            "when": START + dt.timedelta(minutes=int(random.integers(90 * 1440))),
            "wait": dt.timedelta(milliseconds=int(random.integers(10**8))),
            "tags": random.integers(1, 12, random.integers(4)).tolist(),
            "band": BINS[random.integers(3)],
        }
        for _ in range(count)
    ]


def german(number):
    return f"{number:,.3f}".translate({44: ".", 46: ","}).rstrip("0").rstrip(",")


def joined(mark):
    return lambda items: mark.join(map(str, items))


def same(value):
    return value


SPELLINGS = {  # the first is that of the training file
    "user": [str, same, float, np.int32, german, "{:.1f}".format],
    "city": [str, " {}".format, "{} ".format, lambda city: unicodedata.normalize("NFD", city)],
    "member": [str, same, int, float, np.bool_, lambda truth: str(int(truth))],
    "flag": [str, same, bool, float, lambda number: str(bool(number)).upper()],
    "size_code": [german, same, lambda size: int(size) if size % 1 == 0 else np.float32(size)],
    "price": [german, same, np.float64, lambda price: german(price) + " €", "{:.4f}".format],
    "when": [
        "{:%d/%m/%Y %H:%M}".format,
        same,
        pd.Timestamp,
        "{:%d.%m.%y %H:%M}".format,
        "{:%Y%m%d%H%M%S}".format,
        lambda moment: f"{moment + dt.timedelta(hours=2)} CEST",
        lambda moment: int(moment.replace(tzinfo=dt.UTC).timestamp()),
        lambda moment: int(moment.replace(tzinfo=dt.UTC).timestamp()) * 1000 + 999,
    ],
    "wait": [str, same, pd.Timedelta, np.timedelta64, lambda span: pd.Timedelta(span).isoformat()],
    "tags": [
        joined("|"),
        same,
        tuple,
        str,
        np.array,
        joined(" "),
        lambda items: str(tuple(items)),
        lambda items: str(list(np.array(items))),
        lambda items: "{" + joined(",")(items) + "}",
    ],
    "band": [str, same, lambda band: pd.Interval(float(band.left), float(band.right))],
}


def as_trained(rows):
    return pd.DataFrame([{name: SPELLINGS[name][0](row[name]) for name in row} for row in rows])


@pytest.fixture(scope="module")
def models(quick, tmp_path_factory):
    """One of all the columns, and one of those that plain rows take a short cut for."""
    path = tmp_path_factory.mktemp("one") / "train.csv"
    frame = as_trained(typed_rows(900, 0))
    frame.assign(label=np.random.default_rng(0).integers(2, size=900)).to_csv(path, sep=";")
    return quick(path, **FAST), quick(path, **FAST, ignore="wait,band")


def test_the_roles_that_the_property_rests_on(models):
    roles = dict.fromkeys(SPELLINGS, "categorical")
    roles |= {"price": "numeric", "wait": "numeric", "when": "time", "tags": "list"}
    assert models[0].roles == roles


@settings(max_examples=16)
@given(st.integers(0, 2**32), st.integers(2, 5), st.booleans())
def test_a_row_scores_the_same_alone_in_any_batch_and_from_every_source(
    models, tmp_path_factory, seed, count, short_cut
):
    model, rows = models[short_cut], typed_rows(count, seed)
    random = np.random.default_rng(seed)
    wanted = model.predict(as_trained(rows))
    spelled = [
        {name: random.choice(SPELLINGS[name])(value) for name, value in row.items()} for row in rows
    ]
    plain = [row | {"when": SPELLINGS["when"][-1](row["when"])} for row in rows]
    one_odd = [
        row | {name: odd[name]} for row, odd in zip(plain, spelled, strict=True) for name in row
    ]
    for batch, copies in ((spelled, 1), (plain, 1), (one_odd, len(SPELLINGS))):
        assert [model.predict([row])[0] for row in batch] == wanted.repeat(copies).tolist()
    frame = pd.DataFrame(rows)
    frame["band"] = pd.cut([row["band"].mid for row in rows], BINS)
    frame["wait"] = frame["wait"].dt.as_unit(random.choice(["ms", "us", "ns"]))
    frame["when"] = frame["when"].dt.as_unit(random.choice(["s", "ms", "ns"]))
    table = pa.Table.from_pandas(frame.astype({"band": str}))
    folder = tmp_path_factory.mktemp("sources")
    frame.to_csv(folder / "a.csv", sep=";", decimal=",")
    as_trained(rows).to_csv(folder / "a.tsv.gz", sep="\t")
    frame.astype({"band": str}).to_parquet(folder / "a.parquet")
    (folder / "a.json").write_text(json.dumps(rows, default=str))
    as_trained(rows).to_json(folder / "a.jsonl", orient="records", lines=True)
    sources = [spelled, plain, pd.DataFrame(spelled, dtype=object), frame, frame.set_index("user")]
    sources += [table, pl.from_arrow(table), *folder.iterdir()]
    for source in sources:
        assert model.predict(source).tolist() == wanted.tolist(), source


def test_typed_columns_train_the_model_that_their_text_does(quick, models):
    frame = pd.DataFrame(typed_rows(900, 0))
    frame["band"] = frame["band"].astype("category")
    frame["label"] = np.random.default_rng(0).integers(2, size=900)
    for options in ({}, {"decimal": ","}):
        model = quick(frame, **FAST, **options)
        np.testing.assert_allclose(model.predict(frame), models[0].predict(frame), atol=1e-6)


def test_an_explicit_option_reaches_every_column(models):
    rows = typed_rows(200, 1)
    labels = np.arange(200) % 2
    weights = np.arange(1001, 1201) / 1000
    typed = pd.DataFrame(rows).assign(label=labels, w=weights, g=np.arange(200) % 7 + 0.5)
    wanted = models[0].evaluate(typed, "g", weight="w")
    written = as_trained(rows).assign(label=labels, w=list(map(german, weights)))
    written["g"] = [german(group) if at % 3 else group for at, group in enumerate(typed["g"])]
    assert models[0].evaluate(written, "g", weight="w", decimal=",") == wanted
    american = typed.assign(
        price=typed["price"].map("{:,g}".format),
        when=typed["when"].dt.strftime("%m/%d/%Y %H:%M"),
        w=list(map(str, weights)),
    )
    options = {"decimal": ".", "date_order": "month-first"}
    assert models[0].evaluate(american, "g", weight="w", **options) == wanted


def test_a_duration_is_never_taken_for_a_number_of_unknown_unit(models):
    row = typed_rows(1, 0)[0]
    with pytest.raises(leanrec.DataError, match="'wait': '90' is not a duration"):
        models[0].predict([row | {"wait": 90}])
    with pytest.raises(leanrec.DataError, match="'price': it holds durations"):
        models[0].predict(pd.DataFrame([row | {"price": row["wait"]}]))


def test_money_is_a_number(quick):
    random = np.random.default_rng(0)
    amounts = random.integers(10, 3000, 1500)
    labels = random.random(1500) < np.where(amounts > 1200, 0.8, 0.2)
    model = quick({"label": labels, "paid": [f"${one:,}" for one in amounts]}, **FAST)
    assert model.roles == {"paid": "numeric"}
    assert model.evaluate({"label": labels, "paid": amounts})["auc"] > 0.75


def test_a_point_among_counts_is_not_guessed_at(quick):
    counts = np.random.default_rng(0).integers(3000, size=600)
    model = quick(
        {"label": counts % 1000 < counts / 3, "view_count": counts}, **FAST, numeric="view_count"
    )
    with pytest.raises(leanrec.DataError, match=r"'2\.169'.*--decimal"):
        model.predict([{"view_count": "2.169"}])
    wanted = model.predict([{"view_count": 2169}, {"view_count": 2.169}])
    rows = [{"view_count": "2.169"}, {"view_count": 2.169}]
    assert model.predict(rows, decimal=",").tolist() == wanted.tolist()
    assert model.predict({"view_count": [2169, 2.169]}).tolist() == wanted.tolist()
