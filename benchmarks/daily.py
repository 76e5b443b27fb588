"""Seven daily updates on KuaiRand beside training anew, as the mean of three seeds.

    python benchmarks/daily.py DATA

The first model knows the rows up to 30 April 2022, and every model is tested on 8 May.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import pandas as pd
from command import Targets, table

import leanrec

OPTIONS = {"label": "is_click", "budget": "64KB", "ignore": "long_view,is_like,play_time_ms"}
RUN = {"threads": 1, "quiet": True}


def measure(rows, seed):
    """The test AUC of the first model, of that after the updates, and of one trained anew."""
    days = (pd.to_datetime(rows.time_ms, unit="ms") - pd.Timestamp("2022-04-30")).dt.days
    with tempfile.TemporaryDirectory() as state:
        first = leanrec.train(rows[days <= 0], **OPTIONS, **RUN, seed=seed, checkpoint=state)
        for day in range(1, 8):
            updated = leanrec.update(state, rows[days == day], **RUN)
    anew = leanrec.train(rows[days <= 7], **OPTIONS, **RUN, seed=seed)
    return [model.evaluate(rows[days == 8])["auc"] for model in (first, updated, anew)]


if __name__ == "__main__":
    folder, targets = Path(sys.argv[1]) / "kuairand", Targets()
    parts = (pd.read_parquet(folder / f"{name}.parquet") for name in ("train", "valid", "test"))
    rows = pd.concat(parts, ignore_index=True)
    seeds = [measure(rows, seed) for seed in range(3)]
    first, updated, anew = map(statistics.mean, zip(*seeds, strict=True))
    clicks = rows[rows.time_ms < pd.Timestamp("2022-05-08").timestamp() * 1000]
    test, usual = rows.drop(clicks.index), clicks.is_click.mean()
    counts = clicks.groupby("video_id").is_click.agg(["sum", "size"])
    rates = test.video_id.map((counts["sum"] + 10 * usual) / (counts["size"] + 10)).fillna(usual)
    ranks, positives = rates.rank()[test.is_click == 1], test.is_click.sum()
    popular = (ranks.mean() - (positives + 1) / 2) / (len(test) - positives)
    cells = (
        *(f"{auc:.4f}" for auc in (popular, first, anew)),
        *targets.at_least(updated, max(anew - 0.004, 0.7295), ".4f"),
    )
    headings = ["Each video's click rate", "Never updated", "Trained anew", "Updated", "Target"]
    table("Test AUC on 8 May", headings, [cells])
    print("\nBy seed, updated less anew:", *(f"{one[1] - one[2]:+.4f}" for one in seeds))
    targets.exit()
