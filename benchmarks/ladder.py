"""`auto` from 8 KB to 1 MB, and the single methods beside it, through `leanrec compare`.

    python benchmarks/ladder.py DATA RESULTS [METHODS [BUDGETS]]

Doubling the budget may cost at most 0.001 of test AUC, and `auto` may trail no method by more. Each
task's chart, with all the methods, is written to RESULTS.
"""

import json
import sys
from pathlib import Path

import numpy as np
from command import Targets, leanrec, table

from leanrec.pages.comparison import charts

BUDGETS = "8KB,16KB,32KB,64KB,128KB,256KB,512KB,1MB"
METHODS = "table,pep,magnitude,dhe,local,hash,bloom,hashemb,hybrid,qr,darts,pq,robe,tt"


def compared(folder, page, methods, budgets):
    if not page.exists():
        parts = [f"--{part}={folder / f'{part}.parquet'}" for part in ("valid", "test")]
        options = ["--label=label", "--budgets", budgets, "--embeddings", methods, "--out", page]
        leanrec("compare", folder / "train.parquet", *parts, *options)
    return json.loads(page.with_suffix(".json").read_text())["models"]


def main(data, results, methods=METHODS, budgets=BUDGETS):
    targets = Targets()
    Path(results).mkdir(parents=True, exist_ok=True)
    for name in ("frappe", "ml1m"):
        folder, pages = Path(data, name), Path(results)
        auto = compared(folder, pages / f"{name}-auto.html", "auto", BUDGETS)
        rivals = []
        for method in filter(None, methods.split(",")):
            rivals += compared(folder, pages / f"{name}-{method}.html", method, budgets)
        (pages / f"{name}.svg").write_text(charts({"models": auto + rivals})["quality"])
        rows = []
        for model in auto:
            own = [
                (one["auc"], one["embedding"]) for one in rivals if one["budget"] == model["budget"]
            ]
            rival = "{1}, {0:.4f}".format(*max(own)) if own else ""
            targets.at_least(model["auc"] + 0.001, max(own, default=[0])[0])
            rows.append((f"{model['budget']:,}", f"{model['auc']:.4f}", rival))
        table(name, ["Budget", "auto", "Best other method"], rows)
        loss = max(-np.diff([model["auc"] for model in auto]).min(), 0)
        print(
            "\nThe most that a doubling cost: {} (at most {})".format(
                *targets.at_most(loss, 0.001, ".4f")
            )
        )
    targets.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
