import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import leanrec

DAY = 86_400
START = 1_709_251_200  # 1 March 2024


def days(rows, seed, first, count):
    random = np.random.default_rng(seed)
    users = np.exp(random.random(rows) * np.log(3000)).astype(int)
    price = random.lognormal(size=rows)
    shop = random.choice(["<b>north</b>", "south", "west"], rows)
    raw = np.sin(users) + np.log(price) + (shop == "west")
    seconds = START + DAY * first + random.integers(DAY * count, size=rows)
    columns = {"user": [f"u{user}" for user in users], "price": price, "shop": shop}
    return pd.DataFrame(
        {**columns, "time_ms": 1000 * seconds, "label": random.random(rows) < expit(raw)}
    )


LOG, LATER = days(12_000, 0, 0, 10), days(3000, 1, 10, 3)


@pytest.fixture(scope="module")
def small(quick):
    """Its budget prunes many of the users."""
    model = quick(LOG, budget="2800", model="lr", dim=None, hidden=None)
    assert model.pruned[0] > 0.2
    return model


def test_the_training_rows_have_not_drifted(small):
    found = small.evaluate(LOG)
    assert max(found["unseen"].values()) < 0.01 and max(found["shift"].values()) < 0.02


@pytest.mark.parametrize(
    ("column", "change", "unseen", "shift"),
    [
        ("price", lambda price: price * 1000, 0.99, 0.99),
        ("price", lambda price: price * 2, 0, 0.27),
        ("price", lambda price: price.where(price.index % 2 == 0), 0, 0.5),
        ("user", lambda user: user.where(user.index % 2 == 0, "new" + user), 0.52, 0.52),
        ("shop", lambda shop: "south", 0, 0.67),
        ("time_ms", lambda time: time // (1000 * DAY) * (1000 * DAY), 0, 0.83),
    ],
)
def test_drift_shows_in_its_own_column(small, column, change, unseen, shift):
    found = small.evaluate(LATER.assign(**{column: change(LATER[column])}))
    assert found["unseen"][column] == pytest.approx(unseen, abs=0.06)
    assert found["shift"].pop(column) == pytest.approx(shift, abs=0.07)
    assert max(found["shift"].values()) < 0.1


def test_plain_rows_count_numbers_out_of_range(small):
    rows = LATER[:40].assign(price=[1e9, None, 1.0, -1.0] * 10)
    counts = np.zeros((2, 2, len(small.fields)), np.int64)
    small.predict(rows, unseen=counts[0])
    small.predict(rows.to_dict("records"), unseen=counts[1])
    assert counts[0, :, small.fields.index("price")].tolist() == [20, 30]
    assert np.array_equal(*counts)


@pytest.mark.parametrize("name", ["time_ms", "seen_at", "date"])
def test_a_time_goes_by_day_whether_or_not_the_model_reads_it(small, name):
    moments = pd.to_datetime(LATER["time_ms"], unit="ms")
    rows = LATER.assign(seen_at=LATER["time_ms"] // 1000, date=moments.astype(str))
    slices = small.evaluate(rows, by=name)["by"]
    assert list(slices) == ["2024-03-11", "2024-03-12", "2024-03-13"]
    alone = small.evaluate(rows[moments.dt.day == 12])
    assert slices["2024-03-12"] == pytest.approx({key: alone[key] for key in slices["2024-03-12"]})


def test_other_columns_go_by_value_or_by_range(small):
    rows = LATER.assign(tab=np.resize([10, 2, np.nan], len(LATER)), number=np.arange(len(LATER)))
    assert list(small.evaluate(rows, by="Tab")["by"]) == ["2", "10", "(missing)"]
    ranges = small.evaluate(rows, by="price")["by"]
    assert 5 < len(ranges) < 12 and sum(one["rows"] for one in ranges.values()) == len(rows)
    with pytest.raises(leanrec.DataError, match="limit for --by"):
        small.evaluate(pd.concat([rows, rows.assign(number=-rows["number"])]), by="number")


def test_the_page_has_every_part_and_keeps_text_as_text(small, cli, tmp_path):
    small.save("model")
    LATER.assign(price=LATER["price"] * 1000).to_csv("rows.csv", index=False)
    assert cli("evaluate model rows.csv --out page.html").code == 0
    page = (tmp_path / "page.html").read_text()
    for part in ("Calibration", "Quality over time", "2024-03-12", "Importance", "<strong>price<"):
        assert part in page
    assert "<b>north" in cli("evaluate model rows.csv --by shop --out page.html").out
    assert "<b>" not in (tmp_path / "page.html").read_text()
    assert cli("evaluate model rows.csv --out rows.csv").code == 2
    assert cli("evaluate model rows.csv --out model").code == 2
