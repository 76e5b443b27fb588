"""Generated click logs in Criteo's shape, with known true probabilities.

There are 13 counts, `I1` to `I13`, and 26 columns of power-law IDs, `C1` to `C26`. A count acts
through a smooth curve, every ID has an effect of its own, and `PAIRS` of columns interact through
hidden vectors. Effects are hashes of the IDs, so a log of any length takes no memory.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from leanrec.kernels.ids.hashing import mixed
from leanrec.objectives import Binary

SIZES = (
    *(3_000_000, 1_000_000, 400_000, 120_000, 50_000, 20_000, 12_000, 6_000, 4_000, 2_500),
    *(1_500, 900, 600, 400, 250, 120, 80, 40, 30, 24, 16, 12, 8, 6, 4, 3),
)
"""How many IDs each column draws from."""

PAIRS = ((2, 17), (7, 20), (12, 15), (16, 22), (18, 21))
"""The ID columns that interact, counted from 0."""

_COUNTS = 13
_RANK = 2
_BLOCK = 65_536
_BLANK_COUNTS = {0: 0.4, 3: 0.2, 9: 0.05}
_BLANK_IDS = {5: 0.1, 19: 0.3}
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)


def _hash(ids: np.ndarray, salt: int) -> np.ndarray:
    return mixed(ids + (salt << 40))


def _effect(ids: np.ndarray, salt: int) -> np.ndarray:
    """A fixed number for each ID, uniform with mean 0 and variance 1."""
    return (_hash(ids, salt).view(np.int64) / 2.0**63) * 3**0.5


def _names(ids: np.ndarray, salt: int) -> pa.Array:
    """Twelve hexadecimal digits for each ID. ID 0 is missing."""
    digits = _hash(ids, salt)[:, None] >> np.arange(0, 48, 4, dtype=np.uint64) & np.uint64(15)
    return pa.array(_HEX[digits].view("S12").ravel(), pa.binary(), mask=ids == 0).cast(pa.string())


def _block(
    random: np.random.Generator, rows: int, sizes: Sequence[int]
) -> tuple[pa.RecordBatch, np.ndarray]:
    columns = {}
    raw = np.full(rows, -1.7)
    for column in range(_COUNTS):
        count = np.floor(random.lognormal(1 + column / 4, 1.3, rows))
        blank = random.random(rows) < _BLANK_COUNTS.get(column, 0)
        raw += np.where(blank, 0.1, 0.18 * np.cos(0.8 * np.log1p(count) + column))
        columns[f"I{column + 1}"] = pa.array(count.astype(np.int64), mask=blank)
    ids = []
    for column, size in enumerate(sizes):
        drawn = np.exp(random.random(rows) * np.log(size + 1)).astype(np.int64)
        ids.append(np.where(random.random(rows) < _BLANK_IDS.get(column, 0), 0, drawn))
        raw += 0.2 * _effect(ids[-1], 1 + column)
        columns[f"C{column + 1}"] = _names(ids[-1], 100 + column)
    for left, right in PAIRS:
        for axis in range(_RANK):
            salt = 200 + 100 * axis
            raw += 0.35 * _effect(ids[left], salt + left) * _effect(ids[right], salt + right)
    truth = Binary().predict(raw)
    clicks = (random.random(rows) < truth).astype(np.int8)
    return pa.record_batch({"click": clicks, **columns}), truth


def click_log(
    rows: int, seed: int = 0, sizes: Sequence[int] = SIZES
) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """Batches of a log with the label `click`, each with its rows' true probabilities.

    Every seed draws from the same world, so one can train a model and another test it.
    """
    for block, start in enumerate(range(0, rows, _BLOCK)):
        yield _block(np.random.default_rng([seed, block]), min(_BLOCK, rows - start), sizes)
