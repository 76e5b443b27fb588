"""A bundle gives `predict`'s scores, in Node and through the C interface, or names a column."""

import datetime
import json
import re
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leanrec import DataError

pytestmark = pytest.mark.xdist_group("bundles")

LABELLED = ["everything", "lr", "pep", "local", "residual", "dhe"]
TARGETS = ["wasm", "native"]
ODD_IDS = [
    *("", " ", " u1 ", "u1\u00a0", "\u2003u1", "U1", "u1\0", "\ufeffu1", "\x1f", "TRUE", "False"),
    *("cafe\u0301", "\u212b", "30", "30.0", "30.00", "30.000", "030", "+30", "3e1", "3e+1", "-0"),
    *("1,020", "1.020", "1 020", "2.50", "2,5", "02.5", "1.125", "1.1250", "7.0", "1.5", "a, b"),
    *(str(2**60 + 36), f"{2**60 + 36}.0", 2**60 + 36, 2**53, 2**63, -(2**63), 1 - 2**63, 10**30),
    *(0, 1, 30, -90, 30.0, 2.5, 1.125, 1e-7, 1e16, float("nan"), float("inf"), True, False, None),
]
ODD_NUMBERS = [
    *("", " 3.5 ", "NA", "n/a", "#N/A", "\\N", "-", "?", "null", "true", "-Infinity", "inf", "x"),
    *(".5", "5.", ".", "1e", "1e400", "1e-400", "1E+1", "3,5", "1,234", "1.234", "0,123", "1,2,3"),
    *("$3", "3%", "(3)", "1 000", "\u22123", "0x10", "1_0", "0" * 50 + "3", "3." + "0" * 50, "--3"),
]
ODD_TIMES = [
    *("2023-11-20", "2023-11-20T05:06", "2023-11-20 05:06:07.891", "2023-11-20T23:59:59.9999999Z"),
    *("2023-11-20T05:06:07+05:30", "2023-11-20 05:06:07-0800", "2023-11-20T05:06+01", "2024-02-29"),
    *("1969-12-31T23:59:59.5", "2023-02-29", "2023-11-20T24:00", "2023-11-20T05:06:60", "2023-11"),
    *(
        "2023-11-20Z",
        "20/11/2023",
        "Nov 20 2023",
        "2023-11-20 05:06 EST",
        "0001-01-01",
        "0000-01-01",
    ),
    *(
        20231120,
        "20231120",
        2023112005,
        20231120050607,
        1_700_500_000,
        "1700500000123",
        45250,
        0,
        -1,
    ),
    *(1_700_500_000.5, 1_700_500_000_123_456_789, "2023-11-20T05:06:07+24:00", "2023-11-20T05"),
]
ODD_LISTS = [
    *(
        "red|café",
        " red | two words ",
        "red||",
        "|",
        "red\u2003|\u3000true",
        "30|60",
        "30,60",
        "30 60",
    ),
    *("30;60", "[30, 60]", "[]", "(30, 60)", "(30)", "{30}", "array([30])", "set()", "(no genres)"),
]
DURATIONS = [
    *(
        "0:01:30",
        "1 day, 0:00:00",
        "0 days 14:01:30.250",
        "-1 days +23:59:57",
        "-0:00:01",
        "30:00:00",
    ),
    *(
        "90s",
        "1min 30s",
        "PT90.0S",
        "P1D",
        "P0DT7H30M",
        "-PT5H",
        "1.5 hours",
        "7000ms",
        "NaT",
        None,
    ),
    *("90000000000 nanoseconds", "1w2d", "24H"),
]
ODD_DURATIONS = ["90", "0:61:00", "0:01:300", "30s 1m", "1 day", "P", "1 das 0:00:00", "1e2s", "5t"]
INTERVALS = ["(1, 2.5]", "(1.0, 2.5]", " (0.0, 1.5]", "(9, 10.0)", None]
ids = st.sampled_from(ODD_IDS) | st.text("u0123.,- e\u0301é", max_size=5) | st.integers(-99, 1100)
numbers = (
    st.sampled_from(ODD_NUMBERS)
    | st.floats(0, 30).flatmap(lambda one: st.sampled_from([one, repr(one), f"{one:.3e}"]))
    | st.text("0123.,-+e", max_size=6)
    | ids
)
moments = st.datetimes(datetime.datetime(1960, 1, 1), datetime.datetime(2040, 1, 1))
CELLS = {
    "categorical": ids,
    "numeric": numbers,
    "time": st.sampled_from(ODD_TIMES) | moments.map(datetime.datetime.isoformat) | numbers,
    "list": st.lists(ids, max_size=4) | st.sampled_from(ODD_LISTS) | ids,
}


def assert_close(found, wanted):
    """Within 1e-5, or that share of a prediction that is over 1."""
    assert np.shape(found) == np.shape(wanted)
    assert (np.abs(np.array(found) - wanted) <= 1e-5 * np.maximum(np.abs(wanted), 1)).all()


def assert_same_or_refused(model, bundle, row, changed):
    try:
        found = bundle.predict([row])
    except ValueError as error:
        named = {spell(name) for name in changed for spell in (repr, _as_json)}
        assert any(str(error).startswith(f"Column {name}: ") for name in named), error
        return
    assert_close(found, model.predict([row]))


def _as_json(name):
    return json.dumps(name, ensure_ascii=False)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", LABELLED)
def test_a_batch_and_each_row_alone_get_the_scores_of_predict(bundles, name, target):
    model = bundles.model(name)
    bundle = bundles.opened(name, target)
    rows = bundles.rows * 8  # several blocks
    wanted = model.predict(rows)
    assert wanted.std(0).min() > 0.001
    assert_close(bundle.predict(rows), wanted)
    assert_close([bundle.predict([row])[0] for row in rows[:20]], wanted[:20])
    assert bundle.outputs == model.outputs
    assert bundle.predict([]) == []


@pytest.mark.parametrize("name", [*LABELLED, "sequences"])
@settings(max_examples=40)
@given(data=st.data())
def test_awkward_rows_get_the_same_score_or_an_error_that_names_the_column(bundles, name, data):
    model = bundles.model(name)
    changed = data.draw(st.sets(st.sampled_from(list(model.roles)), min_size=1, max_size=3))
    row = bundles.rows[data.draw(st.integers(0, 299))]
    row = row | {one: data.draw(CELLS[model.roles[one]], label=one) for one in sorted(changed)}
    for target in TARGETS:
        assert_same_or_refused(model, bundles.opened(name, target), row, changed)


def test_every_odd_spelling_in_every_column(bundles):
    model = bundles.model("everything")
    odd = {
        "categorical": ODD_IDS,
        "numeric": ODD_NUMBERS + ODD_IDS,
        "time": ODD_TIMES + ODD_NUMBERS,
        "list": ODD_LISTS + ODD_IDS + [[one, 30] for one in ODD_IDS],
    }
    for column, role in model.roles.items():
        for value in odd[role]:
            row = bundles.rows[0] | {column: value}
            for target in TARGETS:
                assert_same_or_refused(model, bundles.opened("everything", target), row, [column])


@pytest.mark.parametrize("target", TARGETS)
def test_durations_and_intervals(bundles, target):
    model = bundles.model("local")
    assert [column.holds for column in model._schema.columns[4:]] == ["duration"] * 2 + ["interval"]
    bundle = bundles.opened("local", target)
    usual = {"wait": DURATIONS, "plan": ["90s", "24H", "5s", None], "band": INTERVALS}
    rows = [bundles.rows[0] | {name: one} for name, values in usual.items() for one in values]
    assert_close(bundle.predict(rows), model.predict(rows))
    for column in usual:
        for value in [*DURATIONS, *ODD_DURATIONS, 90, 1.5, "true", "(" * 100]:
            assert_same_or_refused(model, bundle, bundles.rows[0] | {column: value}, [column])


USUAL = {
    "user": ["u7", " u7\n", "never seen", 7, None, "", "é" * 50],
    "item": [30, "30", 30.0, "30.0", 2**60 + 36, str(2**60 + 36), 2**64, "a new one", float("nan")],
    "size": [2.5, "2.50", 1.125, 7, "7.00"],
    "flag": [True, "false", 1, "0"],
    "price": [3, "3.25", " 1e1 ", "-0.5", "NA", None, float("inf"), "2,5"],
    "weight": ["12,345", 12.345, "12.5"],
    "seen_at": [*ODD_TIMES[:8], 1_700_500_000, "1700500000123", None, ""],
    "day": [20231120, "20231120", "2023-11-20"],
    "tags": ["red| true", ["cafe\u0301", None], "", None, "(no genres)", "नमस्ते|日本"],
    "history": [[30, "60"], [], "30|60", 30, [30] * 10_000],
    "city": ["red", None],
    "age": [50, None],
    "likes": [["true"], []],
}


@pytest.mark.parametrize("target", TARGETS)
def test_the_usual_spellings_are_all_read(bundles, target):
    model = bundles.model("everything")
    words = next(iter(model.roles))
    usual = USUAL | {words: [unicodedata.normalize("NFD", word) for word in bundles.words]}
    rows = [bundles.rows[1] | {name: one} for name, values in usual.items() for one in values]
    wanted = np.concatenate([model.predict([row]) for row in rows])
    assert_close(bundles.opened("everything", target).predict(rows), wanted)


@pytest.mark.parametrize("target", TARGETS)
def test_a_number_on_a_buckets_edge_is_read_to_its_last_bit(bundles, target):
    model = bundles.model("lr")
    edges = np.array(model._schema.by_name["price"].edges)
    values = np.concatenate([np.nextafter(edges, -1), edges]).tolist()
    wanted = model.predict([bundles.rows[0] | {"price": value} for value in values])
    assert np.mean(wanted[: len(edges)] != wanted[len(edges) :]) > 0.9
    for spell in (repr, "{:.17e}".format, "{:.45f}".format):
        rows = [bundles.rows[0] | {"price": spell(value)} for value in values]
        assert_close(bundles.opened("lr", target).predict(rows), wanted)


@pytest.mark.parametrize("target", TARGETS)
def test_columns_are_found_as_predict_finds_them(bundles, target):
    model = bundles.model("everything")
    bundle = bundles.opened("everything", target)
    first, second = bundles.rows[:2]
    lacking = {name: value for name, value in second.items() if name != "price"}
    rows = [first, lacking, lacking | {"Price ": 9}, first | {"AGE": 60, "constructor": 1}]
    assert_close(bundle.predict(rows), model.predict(rows))
    for scorer in (model, bundle):
        with pytest.raises(ValueError, match=r"no column .price."):
            scorer.predict([lacking])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        ("history", [30] * 10_001, "over 10000 items"),
        ("tags", "|" * 10_000, "over 10000 items"),
        ("user", "u" * (2**20 + 1), "1048576 bytes"),
        ("user", "é" * (2**19 + 1), "1048576 bytes"),
        ("user", "\ud800", "not valid Unicode"),
        ("user", ["u1"], "not a value"),
        ("history", [[30]], "not a value"),
        ("price", {"a": 1}, "not a value"),
        ("price", "$3", "not a value"),
        ("item", 1e18, "not a value"),
    ],
    ids=range(10),
)
def test_input_past_a_limit_is_refused_and_harms_nothing(bundles, target, column, value, cause):
    bundle = bundles.opened("everything", target)
    rows = bundles.rows[:3]
    before = bundle.predict(rows)
    with pytest.raises(ValueError, match=rf"Column .{column}.: .*{re.escape(cause)}"):
        bundle.predict([*rows, rows[0] | {column: value}])
    assert bundle.predict(rows) == before


def test_python_objects_are_read_as_predict_reads_them(bundles):
    zone = datetime.timezone(datetime.timedelta(hours=-7))
    changes = [
        {"seen_at": datetime.datetime(2023, 11, 20, 5, 6, 7, 8, zone)},
        {"day": datetime.date(2023, 11, 21), "user": b"u3", "history": (30, 60)},
        {"price": np.float32(2.7), "item": np.int64(60), "history": np.array([0, 90])},
        {"flag": np.True_, "size": np.float64(2.5), "seen_at": np.datetime64(10**17, "ns")},
    ]
    rows = [bundles.rows[0] | change for change in changes]
    wanted = [bundles.model("everything").predict([row])[0] for row in rows]
    assert_close(bundles.opened("everything", "native").predict(rows), wanted)
    with pytest.raises(DataError):
        bundles.model("everything").predict([rows[0] | {"price": "x"}])


def test_a_file_of_an_earlier_release_keeps_its_own_reading(bundles):
    model = bundles.model("released")
    bundle = bundles.opened("released", "native")
    row = {"user": "u1", "item": 3, "price": 2, "history": [4], "at": 1_700_000_500}
    row |= {"member": True, "size": 2.0, "cost": "1,25"}
    changes = [{}, {"size": 2}, {"member": 1}, {"user": " u1"}, {"item": 3.0}]
    wanted = model.predict([row | change for change in changes])
    assert wanted[0] != wanted[3]  # it knew nothing of stray spaces
    assert_close(bundle.predict([row | change for change in changes]), wanted)


def test_threads_can_share_a_library(bundles):
    bundle = bundles.opened("everything", "native")
    parts = [bundles.rows[at:] for at in range(0, 300, 20)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(bundle.predict, parts)) == list(map(bundle.predict, parts))
