"""Counting IDs through a spill file, and choosing among them."""

import copy
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from leanrec.dataset.vocab.admission import Capacity, Census, admit
from leanrec.distributed.group import SINGLE, ProcessGroup

STREAMS = [np.random.default_rng(seed).zipf(1.2, 20_000) for seed in range(2)] + [np.zeros(9, int)]


def census_of(streams, room=300, world=SINGLE):
    census = Census(len(streams), room, world)
    for parts in zip(*(np.array_split(stream, 40) for stream in streams), strict=True):
        for counts, part in zip(census.counts, parts, strict=True):
            counts.add(part, np.ones(len(part)))
        census.make_room()
        assert sum(map(len, census.counts)) <= room
    return census


def counted(stream):
    return Counter(stream.tolist())


@pytest.mark.parametrize("room", [300, 10**6])
def test_counts_are_exact_however_little_room_there_is(room):
    found = [[] for _ in STREAMS]
    for vocab, keys, counts in census_of(STREAMS, room).totals():
        assert len(keys) <= room
        found[vocab] += zip(keys.tolist(), counts.tolist(), strict=True)
    assert [sorted(own) for own in found] == [sorted(counted(one).items()) for one in STREAMS]


def test_the_most_frequent_fill_the_room_and_a_note_counts_the_rest(caplog):
    admitted = admit(census_of(STREAMS), 2, 2, Capacity(100, 1000))
    kept = []
    lost = []
    for keys, stream in zip(admitted, STREAMS, strict=True):
        counts = counted(stream)
        kept += map(counts.pop, keys.tolist())
        lost += [count for count in counts.values() if count > 1]
    assert len(kept) == 1000 and min(kept) == max(lost)
    share = 100 * sum(lost) / sum(map(len, STREAMS))
    assert f"{len(lost):,} of {len(lost) + 1000:,} IDs do not fit" in caplog.text
    assert f"{max(lost)} times or fewer, in {share:.3g}% of the cells" in caplog.text


@pytest.mark.parametrize(("held", "least"), [(10**6, 1), (100, 2)])
def test_ids_too_rare_for_a_row_are_kept_only_where_that_takes_no_paging(held, least, caplog):
    admitted = admit(census_of(STREAMS), 0, 2, Capacity(held, 10**6))
    wanted = [sorted(key for key, n in counted(one).items() if n >= least) for one in STREAMS]
    assert [sorted(keys) for keys in admitted] == wanted and not caplog.text


def test_ranks_agree_though_only_one_of_them_spills():
    meeting = threading.Barrier(2, timeout=60)
    given = [None, None]

    class Threads(ProcessGroup):
        def gather(self, value):
            given[self.rank] = value
            meeting.wait()
            values = copy.deepcopy(given)
            meeting.wait()
            return values

    def rank(at):
        own = [np.split(stream, [len(stream) // 200])[at] for stream in STREAMS]
        return admit(census_of(own, world=Threads(at, 2)), 3, 3, Capacity(10**6, 10**6))

    wanted = [sorted(key for key, n in counted(one).items() if n >= 3) for one in STREAMS]
    with ThreadPoolExecutor(2) as pool:
        for admitted in pool.map(rank, range(2)):
            assert [sorted(keys) for keys in admitted] == wanted
