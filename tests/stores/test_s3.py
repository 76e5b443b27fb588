"""Data, models and checkpoints in a real S3 server."""

import gzip
import io
import json
import os
import traceback
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import leanrec
from leanrec.dataset.events.synthetic import shop_log
from leanrec.io.paths import files
from leanrec.io.sources import Source
from leanrec.options import FileOptions
from leanrec.serving import watch
from leanrec.serving.app import Settings
from leanrec.storage.atomic import replacing
from leanrec.stores import as_path
from leanrec.training.checkpoint import folder, stages

pytestmark = pytest.mark.xdist_group("s3")
FIT = "--label label --model fm --dim 4 --epochs 1"


def written(table, write=pq.write_table):
    write(table, stream := io.BytesIO())
    return stream.getvalue()


def rows_of(data, **dialect):
    source = Source(data, ["label"], FileOptions(**dialect), "label")
    batches = source.batches(source.names)
    return [row for cells in batches for row in pa.table(cells).to_pylist()]


def test_every_format_reads_as_it_does_from_a_disk(s3, tmp_path):
    table = pa.table({"label": [0, 1, 1], "city": ["Orléans", "a,b", None]})
    csv = written(table, pyarrow.csv.write_csv)
    lines = "\n".join(map(json.dumps, table.to_pylist())).encode()
    for name, data in {
        "a.parquet": written(table),
        "a b+c%20.csv": csv,
        "a.csv.gz": gzip.compress(csv),
        "latin.csv": csv.decode().encode("latin-1"),
        "a.jsonl": lines,
        "latin.jsonl": lines,
        "a.jsonl.gz": gzip.compress(lines),
        "a.libfm": b"1 3:1 7:1\n0 2:1 9:1\n1 2:1 7:1\n",
    }.items():
        (tmp_path / name).write_bytes(data)
        dialect = {"encoding": "latin-1"} if "latin" in name else {}
        local = rows_of(tmp_path / name, **dialect)
        assert len(local) == 3 and rows_of(s3.put(name, data), **dialect) == local


def test_folders_and_globs_find_what_they_do_on_a_disk_through_paged_listings(s3, tmp_path):
    names = [f"logs/day={day}/part-{part}.csv" for day in (1, 2, 10) for part in range(4)]
    for at, name in enumerate([*names, "logs/_SUCCESS", "logs/.tmp/a.csv", "logs2/a.csv"]):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"label,n\n1,{at}\n")
        s3.put(name, (tmp_path / name).read_bytes())
    s3.proxy.page = 3
    patterns = "logs", "logs/", "logs/day=?", "logs/*/part-[12].csv", "**/a.csv", "l*/**/*-3.csv"
    for pattern in patterns:
        local = [path.relative_to(tmp_path).parts for path in files(f"{tmp_path}/{pattern}")]
        assert [path.parts for path in files(s3.uri(pattern))] == local
    assert sum("continuation-token" in path for _, path in s3.proxy.requests) >= 8
    rows = rows_of(s3.uri("logs"))
    assert rows == rows_of(tmp_path / "logs") and {row["day"] for row in rows} == {"1", "2", "10"}


def test_the_commands_work_in_a_store_and_no_credential_is_kept(s3, cli, log, fresh):
    Path("logs").mkdir()
    for name, rows in (("a", log[:2000]), ("b", log[2000:4000]), ("valid", fresh)):
        pq.write_table(rows, f"logs/{name}.parquet")
        s3.put(f"logs/{name}.parquet", Path(f"logs/{name}.parquet").read_bytes())
    logs, valid, model = map(s3.uri, ("logs", "logs/valid.parquet", "models/m"))
    config = s3.put("own.toml", b"seed = 3")
    runs = [
        cli(line)
        for line in (
            f"train logs --valid logs/valid.parquet {FIT} --embedding table --out m",
            f"train {logs} --valid {valid} {FIT} --embedding table --out {model} "
            f"--checkpoint {s3.uri('state')}",
            f"train {valid} --config {config} {FIT} --embedding table --out again",
            f"predict {model} {valid} --out {s3.uri('scores.parquet')}",
            f"predict {model} {valid} --out {s3.uri('scores.csv.gz')}",
            f"evaluate {model} {valid} --out {s3.uri('quality.html')}",
            f"explain {model} {valid} --out {s3.uri('parts.parquet')}",
            f"inspect {model}",
            f"compare {logs} {FIT} --test {valid} --budgets 9KB --embeddings table "
            f"--out {s3.uri('report.html')}",
        )
    ]
    assert [run.err for run in runs if run.code] == []
    assert s3.get("models/m") == Path("m").read_bytes()
    assert f'valid = "{s3.uri("logs/valid.parquet", login="")}"' in s3.get("models/m.toml").decode()
    assert "seed = 3" in Path("again.toml").read_text()
    scores = leanrec.load(model).predict(fresh)
    assert np.array_equal(pq.read_table(io.BytesIO(s3.get("scores.parquet")))["score"], scores)
    assert len(gzip.decompress(s3.get("scores.csv.gz")).splitlines()) == 1 + len(fresh)
    runs.append(cli(f"update {s3.uri('state')} {valid} --out {model}"))
    assert runs[-1].code == 0 and s3.get("models/m") != Path("m").read_bytes()
    assert not s3.leaks(runs) and not any(s3.leaks(s3.get(key)) for key in s3.objects())
    assert [key for key in s3.objects() if key.endswith(".tmp")] == []


def test_events_and_items_train_update_and_recommend(s3, cli):
    events = shop_log(250, 8)
    first = s3.put("first.parquet", written(events[:1600]))
    later = s3.put("later.parquet", written(events[1600:]))
    items = [{"item": one, "aisle": one[:3]} for one in events["item"].unique().to_pylist()]
    items = s3.put("items.csv", written(pa.Table.from_pylist(items), pyarrow.csv.write_csv))
    options = {"user": "user", "item": "item", "time": "step", "model": "retriever", "dim": 8}
    leanrec.train(
        first, **options, items=items, embedding="table", epochs=1, checkpoint=s3.uri("state")
    )
    model = leanrec.update(s3.uri("state"), later, epochs=1, out=s3.uri("m"))
    assert model.inspect()["training_rows"] == 2000
    assert cli(f"recommend {s3.uri('m')} --events {later} --out {s3.uri('l.csv')}").code == 0
    assert len(s3.get("l.csv").splitlines()) == 1 + 50 * 10
    unseen = model.recommend("u249", exclude=events[1600:])
    assert model.recommend("u249", exclude=[later]) == unseen != model.recommend("u249")


def test_an_export_is_written(s3, model, monkeypatch):
    from leanrec.export.onnx import writer

    monkeypatch.setattr(writer, "to_onnx", lambda _: b"the graph")  # the graph has its own tests
    model.export(s3.uri("m.onnx"))
    assert s3.get("m.onnx") == b"the graph"


def test_a_bundle_is_written(s3, model, monkeypatch):
    from leanrec.export.bundle import kernels, targets

    monkeypatch.setattr(kernels, "bitcode", lambda _: b"")  # the library has its own tests
    monkeypatch.setattr(targets, "object_code", lambda *_: b"")
    monkeypatch.setattr(targets, "link", lambda *_: {"model.wasm": b"the module"})
    for _ in range(2):
        model.export(bundle=s3.uri("site"))
    assert s3.get("site/model.wasm") == b"the module"
    assert b"export async function load" in s3.get("site/model.mjs")


def test_a_run_resumes_from_a_store_and_overwrites_no_other_run(s3, quick, log, monkeypatch):
    state = s3.uri("state")
    whole = quick(log[:1000])

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(folder.Checkpoint, "finish", interrupt)
        quick(log[:1000], checkpoint=state)
    assert any("stage-" in key for key in s3.objects())
    with monkeypatch.context() as patch:
        patch.setattr(stages.StageCache, "save", interrupt)  # no stage is run again
        assert quick(log[:1000], checkpoint=state)._data == whole._data
    assert s3.objects() == ["state/run.npz", "state/split.npz"]

    monkeypatch.setattr(stages.StageCache, "save", lambda *_: s3.put("state/run.npz", b"other"))
    with pytest.raises(leanrec.OptionError, match="Another run has written"):
        leanrec.update(state, log[2000:2500], epochs=1)
    assert s3.get("state/run.npz") == b"other"


def test_a_dropped_connection_loses_no_row(s3, model, fresh):
    flat = fresh.drop_columns("history")
    csv = s3.put("a.csv", written(flat, pyarrow.csv.write_csv))
    parquet = s3.put("a.parquet", written(fresh))
    wanted = rows_of(csv)
    cuts = []

    def every_other(method, path):
        cuts.append(method in ("GET", "PUT") and not (cuts and cuts[-1]))
        return "cut" if cuts[-1] else None

    s3.proxy.fault = every_other
    assert rows_of(csv) == wanted
    model.save(s3.uri("m"))
    assert np.array_equal(leanrec.load(s3.uri("m")).predict(parquet), model.predict(fresh))
    assert sum(cuts) > 5


def test_a_connection_that_stays_down_is_an_error_and_no_short_file(s3):
    uri = s3.put("a.csv", b"label,n\n" + b"1,2\n" * 1000)
    s3.proxy.fault = lambda method, path: "cut" if method == "GET" and ".csv" in path else None
    with pytest.raises(leanrec.DataError, match=r"Cannot read s3://\w+/a\.csv.*the network"):
        rows_of(uri)


def test_a_write_is_all_or_nothing(s3):
    uri = s3.put("scores.csv", b"old")
    with pytest.raises(KeyboardInterrupt), replacing(uri) as stream:
        stream.write(b"new")
        raise KeyboardInterrupt
    assert s3.get("scores.csv") == b"old"
    large = os.urandom(1000) * 45_000
    s3.proxy.fault = lambda method, path: "deny" if "partNumber=2" in path else None
    with pytest.raises(OSError, match=r"Cannot write s3://\w+/scores"), replacing(uri) as stream:
        stream.write(large)
    assert any("partNumber=1" in path for _, path in s3.proxy.requests)
    assert s3.get("scores.csv") == b"old"
    s3.proxy.fault = lambda method, path: None
    with replacing(uri) as stream:
        stream.write(large)
    assert s3.get("scores.csv") == large and s3.objects() == ["scores.csv"]


def test_errors_name_the_cause_and_no_credential(s3, cli, model, fresh):
    model.save(m := s3.uri("m"))
    rows = s3.put("logs/a.parquet", written(fresh))
    bad = s3.put("bad.csv", b"label,n\n1,2\n1,2,3\n")
    for line, cause in {
        f"predict {m} {s3.uri('none/*.csv')}": "There is no file or folder s3://",
        f"inspect {s3.uri('none')}": "No such file",
        f"inspect {rows}": "a.parquet",
        f"inspect {m} {m}": "unexpected extra argument",
        f"train {bad} {FIT} --out x": "line 3",
        f"train {rows} {s3.uri('logs')} --label nothing --out x": "nothing",
        f"train {rows} {FIT} --out {s3.uri('m', bucket='absent')}": "Check the bucket's name",
        f"train {rows} {FIT} --out {s3.uri('logs')}": "is a folder",
        f"train {rows} {FIT} --out {bad}": "is not a leanrec model",
        f"train {rows} {FIT} --out x --checkpoint {m}": "is a file",
        f"train {rows} {FIT} --out x --budget {m}": "--budget",
        f"train {rows} --config {s3.uri('none.toml')}": "Cannot read the config",
        f"update {s3.uri('logs')} {rows} --out x": "cannot be updated",
        f"predict {m} {s3.uri('logs')} --out {s3.uri('logs/a.parquet', login='')}": "also an input",
        f"demo --out {s3.uri('demo')}": "only a local path",
        f"inspect {m}&secret=cret9": "Unexpected query parameter",
    }.items():
        run = cli(line)
        text = run.err.replace("│", "").replace("\n", "")
        assert run.code == 2 and cause in text and not s3.leaks(text.replace(" ", "")), text
    s3.proxy.fault = lambda method, path: "deny" if method in ("PUT", "POST") else None
    assert "Check the credentials" in cli(f"train {rows} {FIT} --out {s3.uri('new')}").err
    assert not any(method == "GET" and ".parquet" in p for method, p in s3.proxy.requests[-3:])
    s3.proxy.fault = lambda method, path: "deny"
    with pytest.raises(leanrec.ModelFileError, match="ACCESS_DENIED") as caught:
        leanrec.load(m)
    assert not s3.leaks(traceback.format_exception(caught.value))


def test_a_server_reloads_even_if_its_first_try_fails(s3, model, quick, log, monkeypatch):
    monkeypatch.setattr(watch, "_STORE_SECONDS", 0.02)
    model.save(s3.uri("m"))
    settings = Settings.model_validate_json(Settings(model=s3.uri("m")).model_dump_json())
    assert settings.model.uri.login and not s3.leaks(settings)
    other = quick(log[:1000])
    watching = watch.Watch(as_path(s3.uri("m")))
    refusals = iter(["deny"])
    s3.proxy.fault = lambda method, path: next(refusals, None) if method == "GET" else None
    watching.start()
    try:
        s3.put("m", other._data)
        s3.wait_for(lambda: watching.loads == 2)
    finally:
        watching.stop()
    assert watching.model._data == other._data and list(refusals) == []
