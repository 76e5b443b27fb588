"""The generated workload that leanrec and its peer are both timed on. It needs only NumPy."""

import numpy as np

SIZES = np.array([500_000] * 5 + [150_000] * 3 + [5_000] * 10 + [64] * 21)
DIM, BATCH, THREADS = 16, 4096, 2
MODELS = {"FM": (), "DeepFM 256-128": (256, 128), "DeepFM 400-400-400": (400, 400, 400)}
WARM_UP = 5


def generate(rows, seed=0):
    """`[rows, 39]` IDs, log-uniform in rank and scattered over each field's table, and labels."""
    random = np.random.default_rng(seed)
    ids = np.empty((rows, len(SIZES)), np.int32)
    for field, size in enumerate(SIZES):
        ranks = np.exp(random.random(rows) * np.log(size)).astype(np.int64)
        ids[:, field] = random.permutation(size)[ranks]
    return ids, (random.random(rows) < 0.25).astype(np.float32)
