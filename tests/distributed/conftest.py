import multiprocessing
import os
import pickle
import sys
import traceback
import warnings
from multiprocessing.connection import wait

import pytest
import torch.distributed

from leanrec.distributed.group import launched
from leanrec.ops.threads import threads


def _rank(work, rank, size, folder):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/meeting", rank=rank, world_size=size
    )
    try:
        with threads(1):
            (folder / str(rank)).write_bytes(pickle.dumps(work(launched())))
    except BaseException:
        (folder / f"error-{rank}").write_text(traceback.format_exc())
        os._exit(1)
    torch.distributed.barrier()
    os._exit(0)


@pytest.fixture
def on_ranks(tmp_path_factory):
    """Calls `work(world)` on forked ranks that Gloo joins, and gives their results.

    Forks keep this process's imports, kernels and patches. A failure raises ChildProcessError.
    """
    if sys.platform != "linux":
        pytest.skip("it forks")

    def run(size, work):
        folder = tmp_path_factory.mktemp("ranks")
        fork = multiprocessing.get_context("fork").Process
        ranks = [fork(target=_rank, args=(work, rank, size, folder)) for rank in range(size)]
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            for rank in ranks:
                rank.start()
        wait([rank.sentinel for rank in ranks], timeout=600)  # none ends well before all have
        for rank in ranks:
            rank.join(5)
            rank.kill()
        if codes := [rank.exitcode for rank in ranks if rank.exitcode != 0]:
            errors = "".join(path.read_text() for path in folder.glob("error-*"))
            raise ChildProcessError(f"Exit codes {codes}\n{errors}")
        return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(size)]

    return run
