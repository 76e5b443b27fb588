"""torch-rechub's DeepFM on raw ml1m, with its tuned settings. It runs in the peers' environment.

    python benchmarks/peer_rechub.py FOLDER MODEL_FILE

Prints JSON: the test AUC and the seconds from raw rows to a saved model. If leanrec can be
imported, it then packs the tables to a twelfth and measures again.
"""

import copy
import importlib.util
import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch_rechub.basic.features import SequenceFeature, SparseFeature
from torch_rechub.models.ranking import DeepFM

BATCH, RATE, L2, DROPOUT = 4096, 0.01, 1.5e-4, 0.2  # the best of ten, on validation AUC


def encode(parts):
    """Each part's columns as codes, with 0 for unseen and for padding, and the features."""
    coded, features = [{} for _ in parts], []
    for name in parts[0].columns.drop("label"):
        lists = isinstance(parts[0][name].iloc[0], np.ndarray)
        known = pd.Index((parts[0][name].explode() if lists else parts[0][name]).unique())
        for own, part in zip(coded, parts, strict=True):
            cells = part[name].explode() if lists else part[name]
            codes = known.get_indexer(cells) + 1
            if lists:
                places = cells.groupby(level=0).cumcount().to_numpy()
                padded = np.zeros((len(part), places.max() + 1), np.int64)
                padded[cells.index, places], codes = codes, padded
            own[name] = torch.from_numpy(codes)
        kind = SequenceFeature if lists else SparseFeature
        features.append(kind(name, len(known) + 1, 16, **{"padding_idx": 0} if lists else {}))
    labels = [torch.tensor(part["label"].to_numpy(), dtype=torch.float32) for part in parts]
    return list(zip(coded, labels, strict=True)), features


def batches(part, order):
    for rows in order.split(BATCH):
        yield {name: codes[rows] for name, codes in part[0].items()}, part[1][rows]


def loss(net, batch):
    return torch.nn.functional.binary_cross_entropy(net(batch[0]), batch[1])


@torch.no_grad()
def auc(net, part):
    return roc_auc_score(part[1], net.eval()(part[0]))


def fit(net, train, valid):
    """Adam, with the rate cut on the first plateau and a stop on the second."""
    tables = list(net.embedding.parameters())
    rest = [weight for name, weight in net.named_parameters() if not name.startswith("embedding")]
    adam = torch.optim.Adam(
        [{"params": tables, "weight_decay": L2}, {"params": rest}], RATE, fused=True
    )
    best, plateaus = (0, None), 0
    while plateaus < 2:
        net.train()
        for batch in batches(train, torch.randperm(len(train[1]))):
            adam.zero_grad()
            loss(net, batch).backward()
            adam.step()
        if (found := auc(net, valid)) < best[0] + 1e-4:
            plateaus += 1
            for group in adam.param_groups:
                group["lr"] /= 10
        if found > best[0]:
            best = found, copy.deepcopy(net.state_dict())
    net.load_state_dict(best[1])


def main(folder, path):
    torch.manual_seed(0)
    start = time.perf_counter()
    frames = [pd.read_parquet(folder / f"{part}.parquet") for part in ("train", "valid", "test")]
    (train, valid, test), features = encode(frames)
    net = DeepFM(features, features, {"dims": [256, 128], "dropout": DROPOUT, "activation": "relu"})
    fit(net, train, valid)
    torch.save(net.state_dict(), path)
    result = {"seconds": time.perf_counter() - start, "auc": auc(net, test)}
    if importlib.util.find_spec("leanrec"):
        import leanrec

        budget = sum(weight.nbytes for weight in net.embedding.parameters()) // 12
        start, rows = time.perf_counter(), batches(train, torch.randperm(len(train[1])))
        report = leanrec.compress(net, budget, rows, loss)
        result |= {"ratio": report.ratio, "compress_seconds": time.perf_counter() - start}
        result["compressed_auc"] = auc(net, test)
    print(json.dumps(result))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
