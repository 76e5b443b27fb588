"""Which columns are times, and which moments their cells are."""

import datetime as dt

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from leanrec import DataError
from leanrec.features import times

FAST = {"model": "lr", "dim": None, "hidden": None, "epochs": 1}


def test_times_are_known_by_name_and_values_in_any_epoch_unit(quick):
    random = np.random.default_rng(0)
    seconds = 1_650_000_000 + random.choice(random.integers(3_000_000, size=200), 900)
    spans = random.choice(random.exponential(20_000, 200).astype(int), 900)
    moments = {
        "time_ms": seconds * 1000,
        "event_time_ms": seconds * 1000 + 7,
        "ts_us": seconds * 10**6,
        "timestampNanos": seconds * 10**9,
        "unixtime": seconds,
        "created": seconds + 0.5,
    }
    others = {
        "play_time_ms": spans,
        "watch_time_ns": (spans + 900) * 10**6,
        "time_id": seconds,
        "account": seconds,
        "candidate": 40_000 + spans % 999,
    }
    roles = quick({"label": random.random(900) < 0.5} | moments | others, **FAST).roles
    assert {name for name, role in roles.items() if role == "time"} == set(moments)


MOMENT = dt.datetime(2024, 3, 31, 17, 45, tzinfo=dt.UTC)
SPELLINGS = [
    *(str(int(MOMENT.timestamp()) * 10**digits) for digits in (0, 3, 6, 9)),
    *("202403311745", "20240331174500", "20240331174500123", "20240331T174500Z"),
    *("45382.7395833", "45382,7395833"),
    *("2024-03-31 17:45", "2024/3/31 17:45:00", "2024-03-31T17:45:00.25Z"),
    *("2024-03-31T19:45:00+02:00", "2024-03-31 12:15:00 -0530", "2024-03-31 19:45 +02:00"),
    *("2024-03-31 18:45:00 BST", "2024-03-31 19:45 CEST", "2024-03-31 12:45:00 EST"),
    *("2024-03-31 19:45:00 Europe/Paris", "2024-03-31 18:45 GMT+1", "3/31/2024 1:45 PM EDT"),
    *("31.03.2024 17:45", "3/31/2024 5:45 PM", "3/31/24 17:45", "3/31/2024, 5:45:00pm"),
    *("31 Mar 2024 17:45", "March 31, 2024 17:45:00", "31-Mar-24 17:45"),
    "Sun, 31 Mar 2024 17:45:00 GMT",
    *("31/Mar/2024:19:45:00 +0200", "[31/Mar/2024:17:45:00 +0000]", "Sun Mar 31 17:45:00 2024"),
    *("Sun Mar 31 19:45:00 CEST 2024", "Sun Mar 31 17:45:00 +0000 2024"),
    "Sun Mar 31 2024 23:15:00 GMT+0530 (India Standard Time)",
    *("2024-03-31 23:15:00.25 +0530 IST", "2024-03-31 21:45:00 +0400 +04"),
    *("2024-03-31T19:45+02:00[Europe/Paris]", "2024-03-31T17:45:00Z[UTC]"),
]


@pytest.mark.parametrize("value", [MOMENT, int(MOMENT.timestamp()), 20240331174500, *SPELLINGS])
def test_a_time_alone(value):
    assert_array_equal(times.seconds(pa.array([value, None]), None), [MOMENT.timestamp(), np.nan])


def test_times_of_all_spellings_together():
    assert times.look_like_dates(pa.array(SPELLINGS[10:]))
    assert set(times.seconds(pa.array(SPELLINGS), None)) == {MOMENT.timestamp()}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("03/04/2024", "day or the month first: give --date-order"),
        ("01/03/24", "day or the month first: give --date-order"),
        ("24/03/01", "day or the year first"),
        ("2024-03-31 17:45 IST", "IST' is unknown or stands for several"),
        ("2024033117", "epoch seconds, or a date and an hour"),
        ("240331174500", "a date written as yymmddhhmmss"),
        ("1-2-3", "is not a time"),
    ],
)
def test_a_time_that_is_unclear_is_named_whatever_its_neighbours(text, cause):
    with pytest.raises(DataError, match=cause):
        times.seconds(pa.array(["31/03/2024", text]), None)


def test_the_settled_order_holds_beside_a_date_in_the_other(caplog):
    found = times.seconds(pa.array(["03.01.1970", "01/31/1970", "03/01/70"]), True)
    assert found.tolist() == [2 * 86_400, 30 * 86_400, 2 * 86_400]
    assert "'01/31/1970' is written the other way" in caplog.text


@pytest.mark.parametrize(
    "form",
    ["%Y%m%d%H", "%Y%m%d%H%M%S", "%y%m%d%H%M", "%y%m%d%H%M%S", "%d/%m/%y %H:%M", "days", "ms"],
)
def test_the_form_of_training_is_kept(quick, form):
    random = np.random.default_rng(0)
    start = pd.Timestamp("1971-03-01" if form == "ms" else "2024-03-01")
    span = 400_000 if form == "ms" else 900
    moments = start + pd.to_timedelta(random.integers(span, size=600), "h")
    if form == "days":
        written = (moments - pd.Timestamp("1899-12-30")) / pd.Timedelta("1D")
    else:
        written = moments.as_unit("ms").astype(int) if form == "ms" else moments.strftime(form)
    rows = pd.DataFrame({"label": random.random(600) < moments.hour / 24, "when": written})
    model = quick(rows, **FAST, time="when" if form == "ms" else None)
    wanted = model.predict({"when": moments})
    assert model.roles == {"when": "time"} and len(set(wanted)) > 50
    assert_array_equal(model.predict(rows), wanted)
    assert_array_equal(
        [model.predict([row])[0] for row in rows[:40].to_dict("records")], wanted[:40]
    )
