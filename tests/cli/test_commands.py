import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import leanrec

TRAIN = "train log.csv --label label --model fm --dim 4 --l2 1e-3 --epochs 2"


@pytest.fixture(autouse=True)
def files(cli, model, log):
    pd.DataFrame(log[:2000].to_pylist()).to_csv("log.csv", index=False)
    model.save("model")


def test_train_reports_roles_quality_and_size(cli):
    result = cli(f"{TRAIN} --budget 3KB --out new")
    model = leanrec.load("new")
    assert result.code == 0
    for text in (
        "categorical   user, item",
        "numeric       price",
        "list          history",
        "float32",
    ):
        assert text in result.out
    assert f"AUC {model.metrics['auc']:.4f}, log loss {model.metrics['log_loss']:.4f}" in result.out
    assert f"{Path('new').stat().st_size:,} bytes" in result.out
    assert "at random" in result.err


def test_a_config_file_gives_the_same_model_and_flags_override_it(cli):
    Path("a.toml").write_text(
        'label = "label"\nmodel = "fm"\ndim = 9\nl2 = 1e-3\nepochs = 2\nignore = ["price"]'
    )
    cli("train log.csv --config a.toml --dim 4 --out a")
    cli(f"{TRAIN} --ignore price --out b")
    assert Path("a").read_bytes() == Path("b").read_bytes()


def test_predict_keeps_order_and_columns(cli, model, log):
    printed = pd.read_csv(io.StringIO(cli("predict model log.csv --keep user,item").out))
    assert list(printed) == ["user", "item", "score"]
    assert printed["user"].tolist() == log["user"][:2000].to_pylist()
    readers = {"a.csv.gz": pd.read_csv, "a.parquet": pd.read_parquet, "a.tsv": pd.read_table}
    for name, read in (readers | {"a.jsonl": lambda path: pd.read_json(path, lines=True)}).items():
        assert cli(f"predict model log.csv --keep user --out {name}").out == ""
        assert read(name)["score"].tolist() == pytest.approx(model.predict(log[:2000]))
    assert printed["score"].tolist() == pytest.approx(model.predict(log[:2000]))


def test_kept_text_does_not_become_a_formula(cli):
    users = ["=1+1", "@SUM(A1)", "-2+3", "-5", "-Kx9_a", 'a,"b"\nc']
    pd.DataFrame({"user": users, "item": 1, "price": 1, "history": ""}).to_csv(
        "odd.csv", index=False
    )
    rows = list(csv.reader(io.StringIO(cli("predict model odd.csv --keep user").out)))
    assert [row[0] for row in rows[1:]] == ["'=1+1", "'@SUM(A1)", "'-2+3", *users[3:]]


def test_evaluate_and_inspect(cli, model):
    result = json.loads(cli("evaluate model log.csv --group user --json").out)
    assert result == model.evaluate("log.csv", "user")
    assert f"{result['gauc']:.4f}" in cli("evaluate model log.csv --group user").out
    assert json.loads(cli("inspect model --json").out) == model.inspect()
    assert f"{model.inspect()['parts']['rows']:,}" in cli("inspect model").out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train absent.csv --label label --out model", "no file or folder absent.csv"),
        ("train log.csv --label lable --out model", "Did you mean 'label'"),
        ("train log.csv --out model", "--label"),
        ("train log.csv --label label", "--out"),
        ("train log.csv --label item --out model", "60 different integers"),
        ("train one.csv --label label --out model", "only one class"),
        ("train ragged.csv --label label --out model", "ragged.csv, line 2002"),
        ("train header.csv --label label --out model", "no rows"),
        (f"{TRAIN} --out model --budget 200", "smallest budget"),
        (f"{TRAIN} --out model --budget lots", "not a size"),
        (f"{TRAIN} --out model --embedding tabel", "Did you mean 'table'"),
        (f"{TRAIN} --out model --model gbdt", "Choose from: auto"),
        (f"{TRAIN} --out model --batch-size 0", "--batch-size 0"),
        (f"{TRAIN} --out model --lr nan", "--lr nan"),
        (f"{TRAIN} --out model --lr 30", "less than or equal to 1"),
        (f"{TRAIN} --out model --device tpu", "no device"),
        (f"{TRAIN} --out model --numeric user", "'user': 'u"),
        (f"{TRAIN} --out model --numeric item --ignore item", "cannot be both"),
        (f"{TRAIN} --out model --cross user", "A:B"),
        (f"{TRAIN} --out model --config log.csv", "config file"),
        (f"{TRAIN} --out absent/model", "does not exist"),
        (f"{TRAIN} --out log.csv", "also an input"),
        ("predict model ragged.csv --out log.csv", "line 2002"),
        ("predict model one.csv --out log.csv", "no column 'item'"),
        ("predict model log.csv --out model", "also an input"),
        ("predict log.csv log.csv", "not a leanrec model"),
        ("evaluate model log.csv --label item", "neither of the label's classes"),
        ("inspect absent", "Cannot read the model absent"),
    ],
)
def test_a_mistake_gets_one_message_and_harms_nothing(cli, line, message):
    text = Path("log.csv").read_text()
    Path("ragged.csv").write_text(text + "1,2,3,4,5,6\n")
    Path("header.csv").write_text(text.splitlines()[0])
    Path("one.csv").write_text("label,user\n1,a\n1,b\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = cli(line)
    assert (result.code, result.out, result.err.count("Error: ")) == (2, "", 1)
    assert message in result.err.splitlines()[-1]
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_an_unknown_flag_exits_2(cli):
    result = cli(f"{TRAIN} --out model --bugdet 1KB")
    assert result.code == 2 and "bugdet" in result.err


def test_the_demo_leaves_files_that_work(cli):
    result = cli("demo --rows 20000 --budget 20KB --out demo")
    auc = leanrec.load("demo/clicks.leanrec").evaluate("demo/new.csv")["auc"]
    assert auc > 0.65 and f"{auc:.4f}" in result.out
    found = leanrec.load("demo/shop.leanrec").evaluate("demo/later.csv", events="demo/events.csv")
    assert found["recall@10"] > 2 * found["popular"]["recall@10"]
    assert f"{found['recall@10']:.4f}" in result.out
    assert cli("demo --out demo").code == 2


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "leanrec", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "budget" in result.stdout
    assert not {"torch", "numba", "numpy", "pyarrow"} & set(result.stderr.split())


def test_the_commands_and_the_server_leave_training_unimported():
    code = "import sys, leanrec.cli.commands, leanrec.serving.server; print(*sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    imported = set(result.stdout.split())
    assert "leanrec.cli.show" in imported
    assert not {"torch", "rich", "leanrec.training", "leanrec.pipeline"} & imported


def test_inspect_names_the_engine(cli, model):
    assert ["Engine", "kernel"] in [line.split() for line in cli("inspect model").out.splitlines()]


def test_a_first_run_gives_the_same_file_as_one_with_cached_kernels(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "kernels"))
    line = "train log.csv --label label --model deepfm --l2 1e-3 --epochs 2 --budget 9KB --out"
    for name in ("cold", "warm"):
        subprocess.run([sys.executable, "-m", "leanrec", *line.split(), name], check=True)
    assert Path("cold").read_bytes() == Path("warm").read_bytes()
