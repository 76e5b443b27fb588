"""Score a large Parquet data set on a Ray cluster.

    python examples/ray_scoring.py MODEL ROWS SCORES

A model pickles as its own small file, so every worker gets it whole.
"""

import sys

import pyarrow as pa
import ray

import leanrec


def add_scores(rows, model):
    # Arrow batches keep IDs exact. pandas would turn an integer column with blanks into floats.
    return rows.append_column("score", pa.array(model.predict(rows)))


if __name__ == "__main__":
    model, source, target = leanrec.load(sys.argv[1], device="cpu"), *sys.argv[2:]
    rows = ray.data.read_parquet(source)
    scored = rows.map_batches(add_scores, fn_args=[model], batch_format="pyarrow")
    scored.write_parquet(target)
