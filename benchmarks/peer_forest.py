"""The quickest LightGBM that is as accurate as a given model, compiled to an object by lleaves.

    PEER_PYTHON benchmarks/peer_forest.py TASK VALIDATION_AUC OUT

Each size of tree grows until it reaches that AUC on the validation rows, or stops improving. It
writes `forest.o` and the test rows as ready codes, `rows.npy`, and prints JSON.
"""

import json
import math
import sys
from pathlib import Path

import lightgbm
import lleaves
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

SETTINGS = [(leaves, rate) for leaves in (31, 255) for rate in (0.15, 0.4)]
SHARED = {"objective": "binary", "metric": "auc", "num_threads": 1, "verbose": -1, "seed": 0}
SHARED |= {"min_data_per_group": 10, "max_cat_threshold": 128, "lambda_l2": 1}


def main(task, wanted, out):
    parts = [pd.read_parquet(task / f"{name}.parquet") for name in ("train", "valid", "test")]
    labels = [part.pop("label") for part in parts]
    codes = pd.concat(parts).apply(lambda column: pd.factorize(column)[0]).to_numpy(float)
    train, valid, test = np.split(codes, np.cumsum([len(part) for part in parts[:2]]))

    def stop_once_level(state):
        if state.evaluation_result_list[0][2] >= wanted:
            raise lightgbm.EarlyStopException(state.iteration, state.evaluation_result_list)

    def grown(leaves, rate):
        rows = lightgbm.Dataset(train, labels[0], categorical_feature=list(range(train.shape[1])))
        forest = lightgbm.train(
            SHARED | {"num_leaves": leaves, "learning_rate": rate},
            rows,
            1000,
            [rows.create_valid(valid, labels[1])],
            callbacks=[stop_once_level, lightgbm.early_stopping(20, verbose=False)],
        )
        shortfall = max(wanted - forest.best_score["valid_0"]["auc"], 0)
        return shortfall, forest.best_iteration * math.log(leaves), leaves, forest

    *_, leaves, forest = min((grown(*one) for one in SETTINGS), key=lambda fit: fit[:2])
    forest.save_model(out / "forest.txt")
    lleaves.Model(str(out / "forest.txt")).compile(cache=str(out / "forest.o"))
    np.save(out / "rows.npy", np.ascontiguousarray(test))
    auc = roc_auc_score(labels[2], forest.predict(test))
    print(json.dumps({"trees": forest.best_iteration, "leaves": leaves, "auc": auc}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]), Path(sys.argv[3]))
