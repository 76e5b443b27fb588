import itertools
import threading

import pytest
import torch

from leanrec.ops import threads


@pytest.mark.parametrize("waiting", [0, 1])
def test_a_second_pool_is_held_only_while_threads_wait_for_cores(monkeypatch, waiting):
    looks, held, enough = itertools.count(), [], threading.Event()

    def queued():
        if (look := next(looks)) > 4:
            enough.set()
        return look * waiting

    monkeypatch.setattr(threads, "_INTERVAL", 0.001)
    monkeypatch.setattr(threads, "_queued", queued)
    monkeypatch.setattr(threads, "_hold_pool", lambda _, seconds: held.append(seconds))
    before = torch.get_num_threads(), threading.active_count()
    with threads.threads(3):
        assert enough.wait(60) and torch.get_num_threads() == 3
    assert bool(held) == bool(waiting)
    assert (torch.get_num_threads(), threading.active_count()) == before
