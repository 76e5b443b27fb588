import datetime as dt
import decimal

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from leanrec import DataError
from leanrec.features import cells, durations, ids, lists
from leanrec.features.schema import Column
from leanrec.kernels.ids.hashing import MISSING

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


@pytest.mark.parametrize(
    ("kind", "spellings"),
    [
        ({"holds": "boolean"}, [True, "TRUE", 1, "1", 1.0]),
        ({"holds": "boolean"}, [False, "False", 0, "0.0"]),
        ({"whole": True}, [1, True, "true", "1,0"]),
        ({"whole": True}, [1051, "1,051", "1.051", "1 051", "1051,00"]),
        ({"whole": True, "decimal": ","}, [7000, "7.000", 7000.0]),
        ({"whole": True, "decimal": ","}, [7, "7,000", decimal.Decimal("7.000")]),
        ({"holds": "text"}, [1, 1.0, "1.00", True]),
        ({"holds": "text"}, ["São Paulo", " São Paulo\u00a0", "Sa\u0303o Paulo"]),
        ({"holds": "number"}, [2.5, "2.50", "2,5", decimal.Decimal("2.500")]),
        ({"holds": "interval"}, ["(0, 3]", "(0.0, 3.0]"]),
        ({"holds": "duration"}, [dt.timedelta(seconds=90), "0:01:30", "PT1M30S"]),
    ],
)
def test_one_value_is_one_id(kind, spellings):
    column = Column(name="id", **kind)
    assert len({column.keys(pa.array([one]))[0][0] for one in spellings}) == 1


def test_versions_are_no_numbers():
    assert ids.held_by(pa.array(["1.1", "1.9", "1.10"]), np.ones(3)) == "text"
    assert ids.held_by(pa.array(["1.50", "2.00"]), np.ones(2)) == "number"


def test_spaces_count_only_where_they_tell_many_ids_apart():
    assert ids.held_by(pa.array(["a", "a "]), np.array([20, 1])) == "text"
    assert ids.held_by(pa.array(["a  ", "bc ", "e\u0301"]), np.array([50, 50, 50])) == "text"
    assert ids.held_by(pa.array(["a", "a "]), np.array([999, 1])) == "text"
    assert ids.held_by(pa.array(["a", "a "]), np.array([900, 100])) == "exact"
    assert len(set(Column(name="id", holds="exact").keys(pa.array(["a", "a "]))[0])) == 2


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
        (["1,234,567", "1,234", "12,34,567"], [1234567, 1234, 1234567]),
        (["$1,200", "-$3.50", "($1,000)", "US$ 7", "£1,000,000"], [1200, -3.5, -1000, 7, 1e6]),
        (["1.200,50 €", "3 EUR", "1.200\u00a0€", "1,5E-03"], [1200.5, 3, 1200, 0.0015]),
        (["12%", "0.5 %", "\u22122", "True", "false"], [0.12, 0.005, -2, 1, 0]),
    ],
)
def test_numbers_are_read_alone_as_their_column_settles(texts, values):
    mark = cells.settle_decimal(pa.array(texts))
    assert_array_equal(cells.numbers(pa.array(texts), mark), values)
    assert_array_equal([cells.numbers(pa.array([one]), mark)[0] for one in texts], values)


def test_a_neighbour_does_not_change_a_number(caplog):
    assert cells.numbers(pa.array(["1.234", "2.5"]), ",").tolist() == [1234, 2.5]
    assert cells.numbers(pa.array(["1,234", "2,5"]), ".").tolist() == [1234, 2.5]
    assert caplog.text.count("give --decimal") == 2
    assert cells.numbers(pa.array([1.234], pa.float32()), ",").tolist() == [1.234]


def test_a_number_that_is_unclear_is_named():
    with pytest.raises(DataError, match=r"'1,234'.*--decimal"):
        cells.numbers(pa.array(["1,234", "7,5"]))
    with pytest.raises(DataError, match=r"'1.250'.*--decimal"):
        cells.settle_decimal(pa.array(["980", "1.250", "12.400", "3.001"]))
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
        "('a', 'b c', 7)",
        '{a,"b c",7}',
        "[np.str_('a'), np.str_('b c'), np.int64(7)]",
        "array(['a', 'b c', '7'], dtype='<U3')",
    ],
)
def test_lists_as_people_write_them(cell):
    items, lengths = lists.split(pa.array([cell, "", "[]", None]), "|")
    assert (items.to_pylist(), lengths.tolist()) == (["a", "b c", "7"], [3, 0, 0, 0])


def test_list_items_keep_their_quotes_escapes_and_nulls():
    items, _ = lists.split(
        pa.array([r"""["Children's", "a,\"b", "\u00e9\ud83d\ude00", null]"""]), "|"
    )
    assert items.to_pylist() == ["Children's", 'a,"b', "é😀", ""]


def test_short_lists_and_what_only_looks_like_one():
    texts = ["(7,)", "{7}", "()", "set()", "(no genres listed)", "(a, b)|(c)"]
    items, lengths = lists.split(pa.array(texts), "|")
    assert items.to_pylist() == ["7", "7", "(no genres listed)", "(a, b)", "(c)"]
    assert lengths.tolist() == [1, 1, 0, 0, 1, 2]
    assert lists.split(pa.array(["[np.True_]"]), "|")[0].to_pylist() == ["True"]
    assert lists.separator_of(pa.array(['{"a": 1, "b": 2}'] * 9), False) is None
    assert lists.split(pa.array(["1,2", "1 2", "1; 2"]), "|", whole=True)[1].tolist() == [2] * 3


def test_tags_are_told_from_decimals_and_thousands():
    random = np.random.default_rng(0)

    def separator(texts, name="x", mark=None):
        return lists.separator_of(pa.array(texts), False, name, mark)

    pairs = [f"{a},{b}" for a, b in random.integers(1, 70, (300, 2))]
    assert separator(pairs) == separator(["3,5", "4"], "tag") == separator(["1,2,3", "4"]) == ","
    assert separator(pairs, mark=",") is None
    for form in ("{:.2f}", "{:.1f}", "{:g}"):
        prices = [form.format(round(x, 2)).replace(".", ",") for x in random.uniform(0, 99, 300)]
        assert separator(prices) is None
    assert separator([f"{n:,}" for n in random.integers(10**7, size=300)]) is None


@pytest.mark.parametrize(
    "value",
    [
        *(pa.scalar(90_061_500, pa.duration("ms")), dt.timedelta(seconds=90_061.5)),
        *("1 days 01:01:01.500000", "1 day, 1:01:01.500000", "25:01:01.5", "P1DT1H1M1.5S"),
        *("90061500 milliseconds", "1d 1h 1m 1s 500ms"),
    ],
)
def test_durations(value):
    assert durations.seconds(pa.array([value])).tolist() == [90_061.5]


def test_negative_and_missing_durations_and_bare_numbers():
    found = durations.seconds(
        pa.array(["-1 days +23:59:57", "-PT3S", "P-1DT23H59M57S", "NaT", None])
    )
    assert_array_equal(found, [-3, -3, -3, NAN, NAN])
    coded = pa.array([3000], pa.duration("ms")).dictionary_encode()
    assert durations.seconds(coded).tolist() == [3]
    with pytest.raises(DataError, match="'90' is not a duration"):
        durations.seconds(pa.array([90]))


def test_bars_in_titles_do_not_make_a_list():
    assert lists.separator_of(pa.array([f"Film {n}|Part {n}" for n in range(50)]), False) is None
    assert lists.separator_of(pa.array([f"g{n % 5}|g{n % 7}" for n in range(50)]), False) == "|"
