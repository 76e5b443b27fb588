import numba
import numpy as np
import pytest

from leanrec.kernels.compiler.fork import fork
from leanrec.kernels.compiler.jit import phased, serial, thread_count, threaded


@threaded
def sign(task, tasks, out):
    out[task, 0] += 1
    out[task, 1], out[task, 2] = tasks, numba.get_thread_id()


@serial
def allocate(task, tasks, sizes, both):
    both[0][task] = np.ones(sizes[task]).sum() * both[1]


@phased
def allocate_each(tasks, sizes):
    out = np.zeros(len(sizes))
    fork(allocate, len(sizes), (sizes, (out, 2.5)))
    return out


def test_each_task_runs_once_on_a_thread_of_its_own():
    count = thread_count()
    sign(out := np.zeros((count + 1, 3), np.int64))
    assert out[:, :2].tolist() == [[1, count]] * count + [[0, 0]]
    assert len(set(out[:count, 2])) == count


def test_a_call_with_few_is_one_task():
    sign(out := np.zeros((thread_count() + 1, 3), np.int64), few=True)
    assert out[0, :2].tolist() == [1, 1]
    assert not out[1:].any()


@pytest.mark.parametrize("tasks", [0, 1, 2, 9])
def test_there_may_be_more_or_fewer_tasks_than_threads(tasks):
    assert allocate_each(np.arange(tasks)).tolist() == [2.5 * size for size in range(tasks)]


@pytest.mark.parametrize("sizes", [[2**55], [1, 2**55], [2**55, 1, 1]])
def test_a_task_that_fails_is_an_error_and_the_next_call_works(sizes):
    with pytest.raises(RuntimeError, match="lack of memory"):
        allocate_each(np.array(sizes))
    assert allocate_each(np.array([1, 2])).tolist() == [2.5, 5]
