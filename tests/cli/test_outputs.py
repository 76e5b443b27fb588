"""What the commands write, and what they refuse to write over."""

import io
import sys
import tomllib
from pathlib import Path

import pyarrow.csv
import pytest

import leanrec
from leanrec.cli import main

FIT = "--label label --model lr --l2 1e-3 --epochs 1 --quiet"
PRECIOUS = {
    "other.csv": b"label,user\n1,a\n",
    "other.json": b'{"label": 1, "user": "a"}\n',
    "notes": b"\x00\x01 not a model",
    "old.onnx": b"\x08\x08\x12\x07leanrec and a graph",
}


@pytest.fixture
def files(cli, log, model):
    pyarrow.csv.write_csv(log[:1500].drop(["history"]), "log.csv")
    pyarrow.csv.write_csv(log[1500:2500].drop(["history"]), "new.csv")
    model.save("old")
    for name, data in PRECIOUS.items():
        Path(name).write_bytes(data)
    assert cli(f"train log.csv {FIT} --checkpoint state --out m").code == 0


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_no_output_replaces_a_file_of_another_kind(cli, files):
    before = contents()
    compare = f"compare log.csv {FIT} --budgets 9KB --out"
    for start, names in {
        f"train log.csv {FIT} --out": [*PRECIOUS, "log.csv"],
        "update state new.csv --out": [*PRECIOUS, "log.csv", "new.csv"],
        "export m --onnx": ["m", "old", "log.csv", "notes"],
        "predict m new.csv --out": ["m", "old", "old.onnx", "new.csv"],
        compare: ["old", "other.csv", "other.html", "log.csv"],
    }.items():
        for name in names:
            result = cli(f"{start} {name}")
            assert result.code == 2 and "Write to another file" in result.err, (start, name)
    assert contents() == before


def test_an_output_replaces_its_own_kind_a_damaged_model_and_an_empty_file(cli, files):
    Path("empty").touch()
    Path("damaged").write_bytes(Path("old").read_bytes()[:-100])
    for name in ("old", "empty", "damaged"):
        assert cli(f"train log.csv {FIT} --out {name}").code == 0
        assert leanrec.load(name).inspect()["recipe"]["model"] == "lr"
    for _ in range(2):
        assert cli("predict m new.csv --out scores.csv").code == 0
        assert cli(f"compare log.csv {FIT} --budgets 9KB --embeddings hash --out page").code == 0


def test_the_saved_choices_always_describe_the_model_beside_them(cli, files):
    def choices():
        return tomllib.loads(Path("m.toml").read_text())

    search = "train log.csv --label label --model lr --effort low --quiet --out m"
    assert cli(f"{search} --budget 9KB --checkpoint searched").code == 0
    searched = choices()
    assert cli("update searched new.csv --budget 8KB --out m").code == 0
    assert choices() == searched | {"budget": 8000}

    assert cli(f"train log.csv {FIT} --model fm --dim 2 --out m").code == 0
    assert cli("train log.csv --config m.toml --out again").code == 0
    assert Path("again").read_bytes() == Path("m").read_bytes()
    assert cli("update state new.csv --out m").code == 0
    assert choices()["model"] == "lr"

    leanrec.load("m").save("m")
    assert Path("m.toml").exists()
    leanrec.load("old").save("m")
    assert not Path("m.toml").exists()
    Path("m.toml").write_text("mine = true")
    assert cli(f"train log.csv {FIT} --out m").code == 0
    assert choices() == {"mine": True}


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_stdout_in_another_encoding(cli, monkeypatch, encoding):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["leanrec", *line.split()])
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(out := io.BytesIO(), encoding))
        with pytest.raises(SystemExit) as stop:
            main()
        sys.stdout.flush()
        assert stop.value.code == 0
        return out.getvalue()

    rows = "".join(f"{n % 5 % 2},{['Łódź', '東京', 'Oslo'][n % 3]}\n" for n in range(600))
    Path("log.csv").write_text(f"label,都市\n{rows}", "utf-8")
    assert b"\\u6a21" in run(f"train log.csv {FIT} --out 模型")
    assert b"\\u90fd" in run("inspect 模型")
    assert b"--budget" in run("train --help")
    lines = run("predict 模型 log.csv --keep 都市").decode("utf-8").splitlines()
    assert [line.split(",")[0] for line in lines[:3]] == ["都市", "Łódź", "東京"]


@pytest.mark.parametrize("command", ["train", "update", "compare"])
def test_help_has_no_emoji(cli, command):
    assert max(cli(f"{command} --help").out) < "\U0001f000"


def test_rank_alone_is_not_a_launcher(cli, files, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    assert "Saved" in cli(f"train log.csv {FIT} --out ranked").out
    assert Path("ranked").exists()
