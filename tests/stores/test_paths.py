"""URIs as paths, and stores that rename. No test here opens a connection."""

from pathlib import Path

import pytest
from pyarrow import fs

import leanrec
from leanrec import stores
from leanrec.modelfile.config import as_toml
from leanrec.options import TrainOptions
from leanrec.storage.atomic import replacing
from leanrec.stores import as_path
from leanrec.uris import Uri, redacted


@pytest.mark.parametrize(
    ("given", "public"),
    [
        ("s3://logs/a/part-?.csv", "s3://logs/a/part-?.csv"),
        ("s3://logs/me@home/a.csv", "s3://logs/me@home/a.csv"),
        ("s3://KEY:12/a+b@c@logs/a.csv?region=eu-west-1", "s3://logs/a.csv?region=eu-west-1"),
        ("S3://KEY:a%2Fb@logs//day=1/", "s3://logs/day=1"),
        ("gs://logs/?.csv?json_credentials=x", "gs://logs/?.csv"),
        ("abfs://logs@own.dfs.example/a?sv=1&sig=x", "abfs://logs@own.dfs.example/a"),
        ("abfs://:password@own.dfs.example/logs/a", "abfs://own.dfs.example/logs/a"),
        ("hdfs://name:8020/me@home", "hdfs://name:8020/me@home"),
    ],
)
def test_a_path_shows_no_credentials_and_survives_pathlib(given, public):
    path = as_path(given)
    assert str(path) == public and public in repr(path)
    assert as_path(path.uri.whole()).uri.whole() == path.uri.whole()
    assert redacted(f"Cannot open '{given}'.") == f"Cannot open '{public}'."
    assert str(as_path(Path(given.replace("S3", "s3")))) == public


def test_a_saved_config_names_other_rows_without_their_credentials():
    uri = "s3://KEY:secret@logs/a.csv"
    text = as_toml(TrainOptions(valid=uri, items=Path(uri), join=[uri], out=uri, checkpoint=uri))
    assert text.count('"s3://logs/a.csv"') == 3 and "secret" not in text


def test_a_secret_reaches_the_store_escaped_once():
    for secret in ("a/b+c", "a%2Fb%2Bc"):
        assert Uri.parse(f"s3://KEY:{secret}@logs").whole() == "s3://KEY:a%2Fb%2Bc@logs/"


def test_local_paths_stay_local_and_others_never_pass_for_local():
    for name in ("logs/a.csv", "C://logs", "day:/a", "a?b=c"):
        assert as_path(name) == Path(name)
    assert as_path("file:///logs/a%20b.csv") == Path("/logs/a b.csv")
    with pytest.raises(leanrec.OptionError, match="only a local path"):
        Path(as_path("s3://logs/a"))
    with pytest.raises(leanrec.ModelFileError, match=r"Unrecognized filesystem.*s4://logs/"):
        leanrec.load("s4://KEY:secret@logs/m")


def test_a_store_that_renames_gets_a_draft_first(tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "_file_system", lambda *_: (fs.LocalFileSystem(), str(tmp_path)))
    with replacing("hdfs://name/a.gz") as stream:
        stream.write(b"old")

    def half(path, source):
        (tmp_path / path.name).write_bytes(source.read(1))
        raise OSError("the disk is full")

    monkeypatch.setattr(stores.StorePath, "_put", half)
    with pytest.raises(OSError, match="disk is full"), replacing("hdfs://name/a.gz") as stream:
        stream.write(b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a.gz": b"old"}
