import datetime as dt

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from leanrec import DataError
from leanrec.data import cells, times
from leanrec.data.labels import Label
from leanrec.data.schema import Column
from leanrec.kernels.hashing import MISSING

NAN = np.nan


def key(value, kind=None, whole=False):
    return Column(name="id", whole=whole).keys(pa.array([value], kind))[0][0]


def test_an_id_has_one_key_whatever_its_type():
    assert {
        key(7),
        key("7"),
        key(7, pa.uint8()),
        key(b"7"),
        key(7.0, whole=True),
        key("7.00", whole=True),
    } == {7}
    assert key(2**64 - 1, pa.uint64()) == key(str(2**64 - 1))
    assert key(-(2**63)) == key(str(-(2**63))) > MISSING
    assert key(True) == key("TRUE") == key("true") != key(1)
    assert key(2.5) == key("2.5") and key(7.0) == key("7.0") != 7


def test_only_an_empty_cell_or_a_null_is_missing():
    assert {key(""), key(None, pa.int64()), key(None), key(NAN)} == {MISSING}
    assert len({key(text) for text in ("", "NA", "null", "nan", " ", "7", "007")}) == 7


@pytest.mark.parametrize(
    "value", [2.0**53, "9007199254740994.0", 1.2e19, "1.2345678901234567e+18", np.float32(2**24)]
)
def test_a_float_id_that_lost_digits_is_refused(value):
    with pytest.raises(DataError, match="lost digits"):
        key(value, whole=True)


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        (["1", "", "-2.5", "1e3"], [1, NAN, -2.5, 1000]),
        ([" 3 ", "NA", "null", "+4", "inf"], [3, NAN, NAN, 4, np.inf]),
        (["1,5", "1,234", "2"], [1.5, 1.234, 2]),
        (["1,234.5", "1,234"], [1234.5, 1234]),
        (["1.234,5", "1.234"], [1234.5, 1234]),
        (["1 234,5", "12\u00a0000"], [1234.5, 12000]),
        (["1,234,567", "1,234"], [1234567, 1234]),
    ],
)
def test_numbers(texts, values):
    assert_array_equal(cells.numbers(pa.array(texts)), values)


def test_a_number_that_is_unclear_is_named():
    with pytest.raises(DataError, match=r"'1,234'.*--decimal"):
        cells.numbers(pa.array(["1,234", "7"]))
    with pytest.raises(DataError, match="'12 kg' is not a number"):
        cells.numbers(pa.array(["3", "12 kg"]))


@pytest.mark.parametrize(
    "cell",
    [
        "a|b c|7",
        "a | b c | 7",
        '["a", "b c", 7]',
        "['a', 'b c', '7']",
        "['a' 'b c'\n '7']",
        "[a, b c, 7]",
    ],
)
def test_lists_as_people_write_them(cell):
    items, lengths = cells.lists(pa.array([cell, "", "[]", None]), "|")
    assert (items.to_pylist(), lengths.tolist()) == (["a", "b c", "7"], [3, 0, 0, 0])


def test_list_items_keep_their_quotes_escapes_and_nulls():
    items, _ = cells.lists(
        pa.array([r"""["Children's", "a,\"b", "\u00e9\ud83d\ude00", null]"""]), "|"
    )
    assert items.to_pylist() == ["Children's", 'a,"b', "é😀", ""]


def test_bars_in_titles_do_not_make_a_list():
    assert cells.list_separator(pa.array([f"Film {n}|Part {n}" for n in range(50)]), False) is None
    assert cells.list_separator(pa.array([f"g{n % 5}|g{n % 7}" for n in range(50)]), False) == "|"


MOMENT = dt.datetime(2024, 3, 31, 17, 45, tzinfo=dt.UTC)


@pytest.mark.parametrize(
    "value",
    [
        *(MOMENT, int(MOMENT.timestamp()), str(int(MOMENT.timestamp()) * 1000)),
        *(
            "2024-03-31 17:45",
            "2024/3/31 17:45:00",
            "2024-03-31T19:45:00+02:00",
            "2024-03-31T17:45:00Z",
        ),
        *("31.03.2024 17:45", "3/31/2024 5:45 PM", "31 Mar 2024 17:45", "March 31, 2024 17:45:00"),
    ],
)
def test_times(value):
    assert_array_equal(times.seconds(pa.array([value, None]), None), [MOMENT.timestamp(), NAN])


def test_a_date_that_is_unclear_is_named():
    with pytest.raises(DataError, match="--date-order"):
        times.seconds(pa.array(["03/04/2024"]), None)
    with pytest.raises(DataError, match="45382 looks like a spreadsheet"):
        times.seconds(pa.array(["45382"]), None)
    assert times.seconds(pa.array(["03.01.1970"]), True) == 2 * 86_400


@pytest.mark.parametrize("pair", [(0, 1), (-1, 1), (False, True), ("No", " yes"), ("0.0", "1.0")])
def test_labels_that_need_no_option(pair):
    assert Label.infer("y", pa.array(pair), None).read(pa.array(pair)).tolist() == [0, 1]


def test_other_labels_need_their_positive_class():
    values = pa.array(["click", "skip"])
    with pytest.raises(DataError, match="--positive"):
        Label.infer("y", values, None)
    assert Label.infer("y", values, "Skip").read(values).tolist() == [0, 1]
    assert Label.infer("y", pa.array([0, 1]), "0").read(pa.array([0, 1])).tolist() == [1, 0]
