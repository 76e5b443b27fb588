"""The command's use of glibc's heap. A fresh page costs more than most passes over it."""

import ctypes
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

_TRIM_THRESHOLD = -1  # from glibc's malloc.h
_MMAP_MAX = -4
_ARENA_MAX = -8
_PIECE = 32_000_000
_MOST = 700_000_000
_HELD = 0.4  # of a log's bytes, at the least, once it is read


def keep_freed_memory() -> None:
    """Keep freed arrays for the next ones."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        for setting in ((_TRIM_THRESHOLD, 2**30), (_MMAP_MAX, 0), (_ARENA_MAX, 1)):
            mallopt(*setting)


@contextmanager
def touching_memory(logs: Sequence[str]) -> Iterator[None]:
    """During the block, an idle core touches pages that reading these files will need."""
    import numpy as np

    size = _HELD * sum(path.stat().st_size for path in map(Path, logs) if path.is_file())
    pieces: list[np.ndarray] = []
    done = threading.Event()

    def touch() -> None:
        while (len(pieces) + 1) * _PIECE <= min(size, _MOST) and not done.is_set():
            pieces.append(np.ones(_PIECE, np.uint8))

    toucher = threading.Thread(target=touch)
    toucher.start()
    try:
        yield
    finally:
        done.set()
        toucher.join()
        pieces.clear()
