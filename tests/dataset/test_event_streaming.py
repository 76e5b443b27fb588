"""A log of events that does not fit in memory is the same log, and trains as well."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import leanrec
from leanrec.dataset.events.blocks import Events
from leanrec.dataset.events.log import read_log
from leanrec.dataset.events.sequences import SequenceDataset
from leanrec.dataset.events.split import split
from leanrec.dataset.events.synthetic import news_log, shop_log
from leanrec.dataset.memory import Allowance
from leanrec.io import parts
from leanrec.io.spill import Shrunk, SpillFile
from leanrec.options import TrainOptions
from leanrec.training.retrieval.sampler import Sampler

EVENTS = {"user": "user", "item": "item"}
ROOMY = Allowance.of(None)


class Cramped(Allowance):
    """Room for the IDs, and for only so many events."""

    events = 1000
    window = 4000


CRAMPED = Cramped(60_000, 10**8)


@pytest.fixture(autouse=True)
def short_batches(monkeypatch):
    monkeypatch.setattr(parts, "BATCH_ROWS", 500)


@pytest.fixture(scope="module")
def news():
    """With weights, exact copies, events without a time, and one user who is no number."""
    events = news_log(400, 60, 150, 30, 4).to_pandas().astype({"user": str, "time": float})
    events["weight"] = events["time"] % 3 / 2
    events.loc[5::400, "time"] = np.nan
    events.loc[8900, "user"] = "guest"
    events["step"] = events.groupby("user").cumcount()
    return events.iloc[np.r_[: len(events), 100:200]]


def read(events, allowance, earlier=None, **options):
    options = TrainOptions(**EVENTS, **options)
    return read_log(events, options, allowance, lambda _: None, earlier=earlier)


def assert_same_log(one, other):
    assert (one.schema, one.ids, one.has_clock) == (other.schema, other.ids, other.has_clock)
    assert_array_equal(one.user_keys, other.user_keys)
    own, wanted = (Events.join(list(log.blocks)) for log in (one, other))
    assert_array_equal(own.bounds, wanted.bounds)
    for name, values in wanted.columns().items():
        assert_array_equal(own.columns()[name], values, strict=True)


@pytest.mark.parametrize(
    "values",
    [[7, 7], [-5, 250], [0, 2**40], [1.7e9, 1.8e9], [0.1, 3.0], [np.nan, 1.0], [True, False]],
)
def test_a_shrunk_column_comes_back_as_it_was(values):
    values = np.array(values * 3)
    shrunk = Shrunk(values, SpillFile())
    assert_array_equal(np.asarray(shrunk), values, strict=True)
    assert_array_equal(shrunk[1:4], values[1:4], strict=True)


@pytest.mark.parametrize(
    ("time", "valid"), [("time", False), ("step", False), (None, False), (None, True)]
)
def test_the_events_the_split_and_the_counts_do_not_depend_on_memory(news, time, valid):
    options = {"time": time, "weight": "weight", "valid": news[::3] if valid else None}
    streamed, whole = (read(news, allowance, **options) for allowance in (CRAMPED, ROOMY))
    assert len(streamed.blocks) > 50 and len(streamed.checksums) > 5 and not whole.streams
    assert_same_log(streamed, whole)
    streamed = replace(streamed, allowance=ROOMY)  # which allows as many queries
    hours = 3 * (time == "time")
    own, wanted = (
        SequenceDataset(log, split(log, False, 1), False, half_life=hours)
        for log in (streamed, whole)
    )
    np.testing.assert_equal(own.split[2:], wanted.split[2:])
    assert own.rows == wanted.rows and own.whole.rows == wanted.whole.rows
    assert_allclose(own.popularity, wanted.popularity, rtol=1e-5)
    assert_allclose(own.exposure, wanted.exposure, rtol=1e-5)
    assert_allclose(*(one.item_offsets(np.arange(500)) for one in (own, wanted)), rtol=1e-5)
    if hours:
        assert own.half_lives() == wanted.half_lives() != []


@pytest.mark.parametrize("time", ["time", "step"])
def test_an_update_adds_the_same_events_whatever_was_in_memory(news, time):
    whole = read(news[6000:], ROOMY, read(news[:6000], ROOMY, time=time), time=time)
    for before, after in ((CRAMPED, CRAMPED), (ROOMY, CRAMPED), (CRAMPED, ROOMY)):
        earlier = read(news[:6000], before, time=time)
        assert_same_log(read(news[6000:], after, earlier, time=time), whole)


def test_an_epoch_of_windows_predicts_each_event_once_and_resumes_at_any_step(news):
    log = read(news, CRAMPED, time="time")
    dataset = SequenceDataset(log, split(log, False, 0), False)
    sampler = Sampler(dataset, [0], 1)
    steps = sampler.steps_per_epoch(300)
    batches = list(sampler.batches(300, 2 * steps))
    lists = [np.split(w.sequences.items, w.sequences.offsets) for w in dataset.windows()]
    wanted = sorted(pair for block in lists for own in block for pair in pairwise(own))
    for epoch in (batches[:steps], batches[steps:]):
        found = []
        for batch in epoch:
            items = batch.items[batch.sequences.rows]
            found += zip(items[batch.sequences.ends - 1], items[batch.sequences.ends], strict=True)
        assert sorted(found) == wanted
    for start in (1, steps // 2, steps + 3):
        resumed = sampler.batches(300, 2 * steps, start)
        np.testing.assert_equal([b.items for b in resumed], [b.items for b in batches[start:]])


def test_streamed_sets_train_and_update_as_well_as_those_in_memory(monkeypatch, tmp_path):
    events = shop_log(1500, 12).to_pandas().sort_values("step")
    earlier, later, last = events[:15_000], events[15_000:16_500], events[16_500:]
    options = EVENTS | {"model": "retriever", "embedding": "table", "dim": 16, "epochs": 4}
    recalls = []
    for name, allowance in (("roomy", ROOMY), ("cramped", CRAMPED)):
        monkeypatch.setattr(Allowance, "of", lambda _, own=allowance: own)
        first = leanrec.train(earlier, **options, checkpoint=tmp_path / name)
        second = leanrec.update(tmp_path / name, later, epochs=1)
        by_history = first.evaluate(later, events=earlier)
        by_query = second.evaluate(last, exclude=events[:16_500])
        recalls.append([one["recall@10"] for one in (by_history, by_query)])
        assert min(recalls[-1]) > 2 * by_query["popular"]["recall@10"]
    assert_allclose(*recalls, rtol=0.1)


def test_memory_bounds_the_table_and_the_stored_users(monkeypatch, capsys):
    events = shop_log(3000, 6)
    monkeypatch.setattr(Allowance, "of", lambda _: Cramped(60_000, 800_000))
    model = leanrec.train(events, **EVENTS, time="step", epochs=1, effort="low", embedding="table")
    assert model.inspect()["recipe"]["dim"] == 16
    assert "--memory holds 520 of the 3,000 users" in capsys.readouterr().err


def test_what_must_be_in_memory_and_is_not_is_refused():
    events = shop_log(3000, 2).to_pandas()
    with pytest.raises(leanrec.DataError, match=r"at least \d+ items, more than memory holds"):
        read(events, Cramped(60_000, 100_000))
    with pytest.raises(leanrec.DataError, match=r"users and [\d,]+ items, more than memory"):
        read(events, Cramped(60_000, 550_000))
    with pytest.raises(leanrec.DataError, match="One user has 6,000 events"):
        read(events.assign(user="bot"), CRAMPED)
