import json
import shlex
import sys
from html.parser import HTMLParser

import numpy as np
import pyarrow.parquet as pq
import pytest

import leanrec
from leanrec.cli import main
from leanrec.objectives import metrics
from leanrec.training.loop import Loop

ODD = "<img src=x onerror=$a$>'"


class Tags(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.found = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))


def test_the_page_the_json_and_the_command_for_the_best_model(
    cli, log, fresh, tmp_path, monkeypatch
):
    for name, rows in (("my log.parquet", log), ("test.parquet", fresh)):
        pq.write_table(rows.rename_columns({"user": ODD}), tmp_path / name)
    options = "--model fm --dim 4 --l2 3e-4 --epochs 3 --test test.parquet --json"
    methods = "--embeddings auto,hash:rows=40,bits=16,local"
    run = cli(
        f"compare my*.parquet --label label --budgets 500,3KB,6KB {methods} {options} --out r.html"
    )
    result = json.loads(run.out)
    assert result == json.loads((tmp_path / "r.json").read_text())
    trained = [(model["embedding"], model["budget"]) for model in result["models"]]
    assert trained == [
        (name, size) for name in ("auto", "hash:rows=40,bits=16") for size in (3000, 6000)
    ]
    assert len(result["skipped"]) == 5

    tags = Tags((tmp_path / "r.html").read_text()).found
    assert [tag for tag, _ in tags].count("svg") == 3 and not {"img", "script", "link"} & dict(
        tags
    ).keys()
    best = result["models"][result["best"]]
    assert sum(best["parts"].values()) == best["bytes"] and ODD in best["columns"]
    assert sum(part["rows"] for part in best["slices"].values()) == len(fresh)

    monkeypatch.setattr(sys, "argv", shlex.split(result["command"]))
    with pytest.raises(SystemExit, match="0"):
        main()
    again = leanrec.load("model.leanrec").evaluate("test.parquet")
    assert again["auc"] == pytest.approx(best["auc"], abs=1e-5)


def test_one_teacher_serves_every_budget(log, monkeypatch):
    stages, run = [], Loop.run
    monkeypatch.setattr(Loop, "run", lambda loop: stages.append(loop._stage.kind) or run(loop))
    options = {"model": "fm", "dim": 4, "l2": 3e-4, "epochs": 2, "quiet": True}
    result = leanrec.compare(log, "label", budgets=[750, "3KB"], embeddings=["auto"], **options)
    assert stages == ["fit", "finetune", "finetune"] and result["measured_rows"] == 800
    assert result["models"][0]["auc"] < result["models"][1]["auc"]


def test_intervals_cover_the_true_auc_nineteen_times_in_twenty():
    random = np.random.default_rng(0)

    def rows(count):
        labels = np.float32(random.random(count) < 0.3)
        return labels, (labels + random.normal(size=count)).round(1)

    truth = metrics.auc(*rows(500_000))
    intervals = np.array([metrics.auc_interval(*rows(300), None) for _ in range(400)])
    assert np.mean((intervals[:, 0] < truth) & (truth < intervals[:, 1])) == pytest.approx(
        0.95, abs=0.03
    )
