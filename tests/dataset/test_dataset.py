import numpy as np
import pyarrow as pa
import pytest

from leanrec import DataError, OptionError
from leanrec.dataset.synthetic import click_log
from leanrec.objectives import Binary
from leanrec.options import TrainOptions
from leanrec.pipeline.build import read as read_log

ROWS = 30_000


def dataset(data, valid=None, label="y", **options):
    return read_log(data, TrainOptions(label=label, valid=valid, **options))


def roles(*arguments, **options):
    return {column.name: column.role for column in dataset(*arguments, **options).schema.columns}


def clicks(random, logit):
    return random.random(len(logit)) < Binary().predict(logit)


@pytest.mark.parametrize("order", ["shuffled", "sorted"])
def test_integers_are_told_apart_without_help_from_their_names(order):
    random = np.random.default_rng(0)
    effects = random.normal(size=5000)
    ids = {
        "a": random.integers(1, 500, ROWS),  # evenly used, each with its own effect
        "b": np.exp(random.random(ROWS) * np.log(3000)).astype(int),  # numbered by popularity
        "c": random.choice(400, ROWS, p=random.dirichlet(np.full(400, 0.3))),  # no effect alone
        "d": random.integers(0, 300, ROWS),  # neither skew nor effect
    }
    counts = {
        "e": random.lognormal(3, 1.5, ROWS).astype(int),
        "f": random.integers(1, 100_000, ROWS),
        "g": random.geometric(0.02, ROWS),  # no effect
        "h": random.poisson(0.8, ROWS),
    }
    logit = (
        effects[ids["a"]] + effects[ids["b"]] + 0.4 * np.log1p(counts["e"]) - counts["f"] / 40_000
    )
    table = pa.table({"y": clicks(random, logit), **ids, **counts})
    table = table.sort_by("a") if order == "sorted" else table
    assert roles(table) == dict.fromkeys(ids, "categorical") | dict.fromkeys(counts, "numeric")


def test_text_columns():
    numbers = np.random.default_rng(0).integers(200, size=2000).tolist()
    columns = {
        "y": [row % 2 for row in range(2000)],
        "padded": [f"{number:04}" for number in numbers],
        "decimal": [f"{number / 8}" if number else "NA" for number in numbers],
        "address": [f"10.0.0.{number}" for number in numbers],
        "tags": [f"t{number % 9}|t{number % 5}" for number in numbers],
        "day": [f"2024-01-{1 + number % 28:02}" for number in numbers],
        "row": list(range(2000)),
        "request": [f"r{row}" for row in range(2000)],
        "constant": ["x"] * 2000,
    }
    wanted = {
        "padded": "categorical",
        "decimal": "numeric",
        "address": "categorical",
        "tags": "list",
    }
    assert roles(columns) == wanted | {"day": "time"}
    overridden = roles(
        columns, categorical="decimal,tags", numeric="padded,row", ignore="day,address"
    )
    assert overridden == {
        "padded": "numeric",
        "decimal": "categorical",
        "tags": "categorical",
        "row": "numeric",
    }


def test_a_column_that_turns_to_text_late_keeps_its_ids(tmp_path):
    lines = [f"{row % 3 % 2},{row % 50}" for row in range(150_000)] + ["1,x9", "0,007"]
    (path := tmp_path / "a.csv").write_text("\n".join(["y,a", *lines]))
    assert len(dataset(path).vocabulary.entries()[0][0]) == 52


def test_training_and_prediction_make_the_same_keys(log, fresh):
    read = dataset(log, fresh, label="label", history="history:item", cross="user:price")
    trained, raw = (
        read.valid.translate(read.vocabulary.keys),
        read.schema.encode(
            read.schema.read({n: fresh[n].combine_chunks() for n in fresh.column_names}), None
        ),
    )
    assert np.array_equal(trained.singles, raw.singles)
    assert all(map(np.array_equal, trained.lists[0], raw.lists[0]))
    assert read.vocabulary.counts.sum() == 4 * len(log) + sum(map(len, log["history"].to_pylist()))


@pytest.fixture
def visits():
    random = np.random.default_rng(0)
    return {
        "y": random.integers(2, size=3000),
        "user": random.integers(100, size=3000),
        "at": 1_700_000_000 + 3600 * random.integers(15, size=3000),
        "past": [[1, 2]] * 3000,
    }


def values(read, name):
    field = [field.name for field in read.schema.fields].index(name)
    return (read.vocabulary.keys[part.field(field)] for part in (*read.train, read.valid))


def test_groups_are_held_out_whole(visits):
    train, valid = values(dataset(visits, group="user"), "user")
    assert 400 < len(valid) < 800
    assert not set(train) & set(valid)


def test_the_latest_rows_are_held_out_when_there_is_a_time(visits):
    train, valid = values(dataset(visits), "at")
    assert train.max() < valid.min()


def test_a_history_is_never_split_at_random(visits):
    del visits["at"]
    with pytest.raises(OptionError, match=r"--valid, --group.* or --time"):
        dataset(visits, history="past:user")


def test_empty_rows_are_passed_over_but_a_row_without_a_label_is_not(tmp_path):
    lines = ["y,a", *(f"{row % 2},v{row % 7}" for row in range(100)), ",", ""]
    (path := tmp_path / "a.csv").write_text("\n".join(lines))
    read = dataset(path)
    assert len(read.train) + len(read.valid) == 100
    path.write_text("\n".join([*lines[:5], ",v1", *lines[5:]]))
    with pytest.raises(DataError, match=r"'y': row 5 of .*a\.csv has no value"):
        dataset(path)


def test_generated_logs_are_seeded_streamed_and_true_to_their_probabilities():
    batches, truths = zip(*click_log(100_000, seed=3), strict=True)
    table, truth = pa.Table.from_batches(batches), np.concatenate(truths)
    assert len(batches) > 1 and table.shape == (100_000, 40)
    assert next(click_log(10**12, seed=3))[0].equals(batches[0])
    assert not next(click_log(10**12, seed=4))[0].equals(batches[0])
    for part in np.array_split(np.argsort(truth), 5):
        assert table["click"].to_numpy()[part].mean() == pytest.approx(
            truth[part].mean(), abs=0.012
        )
    counts = np.sort(table["C1"].value_counts().field("counts"))[::-1]
    assert counts[0] > 50 * counts[100] and np.median(counts) == 1
    assert list(roles(table, label="click").values()) == ["numeric"] * 13 + ["categorical"] * 26


def test_stray_text_among_decimals_is_named():
    prices = [f"{row / 8}" for row in range(300)] + ["ca. 12.5"]
    with pytest.raises(DataError, match=r"'price': 'ca\. 12\.5' is not a number"):
        dataset({"y": [row % 2 for row in range(301)], "price": prices})
