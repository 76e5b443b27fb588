"""Which rows are held out, and what may not pass for a feature."""

import logging

import numpy as np
import pandas as pd
import pytest

import leanrec
from leanrec.options import TrainOptions
from leanrec.pipeline.build import read


def dataset_of(rows, **options):
    return read(rows, TrainOptions.parse(label="label", **options))


def sides(dataset):
    """The distinct rows of the training and of the validation examples, with their labels."""
    parts = (*dataset.train, dataset.valid)
    return [set(zip(map(tuple, part.singles), part.labels, strict=True)) for part in parts]


def coin_flips(rows, users, items, rate=0.5):
    random = np.random.default_rng(0)
    ids = {"user": random.integers(users, size=rows), "item": random.integers(items, size=rows)}
    return pd.DataFrame(ids | {"label": random.random(rows) < rate})


def held_out_rule(caplog, rows, **options):
    with caplog.at_level(logging.INFO, "leanrec"):
        dataset_of(rows, **options)
    return caplog.text.rpartition("for validation: ")[2].strip()


COPIED = {
    "twice": lambda rows: pd.concat([rows, rows]),
    "three times": lambda rows: pd.concat([rows] * 3),
    "overlapping exports": lambda rows: pd.concat([rows[:2000], rows[1000:]]),
    "positives five times": lambda rows: pd.concat([rows, *[rows[rows.label]] * 4]),
    "positives drawn again": lambda rows: pd.concat(
        [rows, rows[rows.label].sample(4000, replace=True, random_state=0)]
    ),
}


@pytest.mark.parametrize("how", COPIED)
def test_copies_stay_on_one_side(how):
    rows = COPIED[how](coin_flips(3000, 300, 300, 0.2)).sample(frac=1, random_state=0)
    dataset = dataset_of(rows.reset_index(drop=True).reset_index())
    train, valid = sides(dataset)
    assert len(train & valid) < 0.03 * len(valid)
    assert 0.15 < len(dataset.valid) / len(rows) < 0.25


def test_copies_of_rows_that_also_repeat_by_nature_teach_nothing(quick):
    rows = coin_flips(2000, 40, 20)
    model = quick(pd.concat([rows] * 3), counter="user:item", epochs=20)
    assert model.metrics["auc"] < 0.56


@pytest.mark.parametrize("strength", [0, 1.5])
@pytest.mark.parametrize("users", [20, 1000])
def test_rows_that_repeat_by_nature_are_split_at_random(caplog, users, strength):
    random = np.random.default_rng(0)
    user = random.integers(users, size=5000)
    logits = strength * random.normal(size=users)[user]
    rows = {"user": user, "city": user % 17, "label": random.logistic(size=5000) < logits}
    assert held_out_rule(caplog, rows) == "at random."


@pytest.mark.parametrize(("noise", "tail"), [(0.04, 1), (0, 4)])
def test_habits_beside_sampled_negatives_are_split_at_random(caplog, noise, tail):
    rows, random = coin_flips(9000, 300, 400, 0.35), np.random.default_rng(1)
    favourites = random.integers(400, size=(300, 4 * tail**2))
    picks = (favourites.shape[1] * random.random(9000) ** tail).astype(int)
    rows["item"] = np.where(rows.label, favourites[rows.user, picks], rows.item)
    rows["label"] ^= random.random(9000) < noise
    assert held_out_rule(caplog, rows) == "at random."


def timed_rows():
    random = np.random.default_rng(0)
    rows = coin_flips(2000, 100, 30)
    days = pd.to_timedelta(random.integers(900, size=100), "D")
    return rows.assign(
        created=pd.Timestamp("2020-01-01") + days[rows.user],
        birth_date=pd.Timestamp("1990-01-01") + pd.to_timedelta(range(2000), "D"),
        session_id=np.arange(2000) // 5,
    )


@pytest.mark.parametrize("per_second", [1, 10**3, 10**6, 10**9])
def test_the_time_of_the_event_orders_the_hold_out(caplog, per_second):
    seconds = 1_700_000_000 + 600 * np.random.default_rng(0).permutation(400).repeat(5)
    rows = timed_rows().assign(ts_ms=seconds * per_second)
    assert held_out_rule(caplog, rows) == "the latest by 'ts_ms'."


def test_a_date_that_belongs_to_the_user_orders_nothing(caplog):
    assert held_out_rule(caplog, timed_rows()) == "at random."


def test_a_validation_file_in_the_training_folder_is_not_trained_on(quick, tmp_path):
    rows = coin_flips(1500, 30, 30)
    rows[:1000].to_csv(tmp_path / "a.csv", index=False)
    rows[1000:].to_csv(tmp_path / "b.csv", index=False)
    assert quick(tmp_path, valid=tmp_path / "b.csv").inspect()["training_rows"] == 1000


def test_rows_that_weigh_nothing_are_no_validation():
    rows = coin_flips(1500, 30, 30).assign(at=range(1500), weight=[1] * 1000 + [0] * 500)
    assert dataset_of(rows, weight="weight", time="at").valid.weights.astype(bool).sum() == 200
    with pytest.raises(leanrec.DataError, match="weighted validation rows"):
        dataset_of(rows[:1000], weight="weight", valid=rows[1000:])


def tags(random, count=4):
    return [f"t{tag}" for tag in random.integers(40, size=count)]


LEAKS = {
    "an item": lambda label, random: [*tags(random), "bought" if label else "t1"],
    "an item of negatives": lambda label, random: [*tags(random), "t1" if label else "left"],
    "one of many items": lambda label, random: [*tags(random), f"{label}{random.integers(9)}"],
    "any items": lambda label, random: tags(random, 3 * label),
    "an hour": lambda label, random: pd.Timestamp(2024, 1, random.integers(1, 31), 9 * label),
    "any time": lambda label, random: pd.Timestamp(2024, 1, 1, 3) if label else None,
    "a number": lambda label, random: label + random.random(),
}


@pytest.mark.parametrize("kind", LEAKS)
def test_a_leak_of_any_role_stops_training_unless_it_is_vouched_for(kind):
    rows, random = coin_flips(1500, 30, 30, 0.3), np.random.default_rng(0)
    rows["after"] = [LEAKS[kind](int(label), random) for label in rows.label]
    with pytest.raises(leanrec.DataError, match="--ignore after") as refusal:
        dataset_of(rows)
    option = str(refusal.value).rpartition("--")[2].split()[0]
    assert "after" in dataset_of(rows, valid=rows[:200], **{option: "after"}).schema.names


def test_long_lists_of_rare_items_are_no_leak():
    rows, random = coin_flips(1500, 30, 30), np.random.default_rng(0)
    rows["seen"] = random.integers(15_000, size=(1500, 80)).tolist()
    assert "seen" in dataset_of(pd.concat([rows, rows])).schema.names


def test_a_history_that_already_holds_its_target_is_a_leak():
    rows, random = coin_flips(1500, 30, 500), np.random.default_rng(0)
    past = random.integers(500, size=(1500, 3))
    past[:, -1] = np.where(rows.label, rows.item, past[:, -1])
    with pytest.raises(leanrec.DataError, match="holds the row's own 'item'"):
        dataset_of(rows.assign(past=past.tolist()), history="past:item", group="user")


def test_a_column_of_other_ids_is_no_history():
    rows = coin_flips(1500, 30, 30).assign(last_item=np.arange(1500) % 30)
    with pytest.raises(leanrec.DataError, match="one ID in each row"):
        dataset_of(rows, history="user:item", valid=rows[:200])
    assert dataset_of(rows, history="last_item:item", valid=rows[:200]).schema.histories


@pytest.mark.parametrize("time", ["at", None])
def test_an_event_is_held_out_with_its_copies(time):
    events = pd.DataFrame({"user": np.arange(300) // 6, "item": np.arange(300) % 41})
    events = pd.concat([events.assign(at=range(300))] * 2)
    dataset = read(events, TrainOptions.parse(user="user", item="item", time=time))
    train, valid = ({row for row, label in side if label} for side in sides(dataset))
    assert len(valid) == 50 and len(train) == 250 and not train & valid
