"""The libraries themselves: from C, on other processors, under fuzzing, and their sizes."""

import gzip
import json
import platform
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from leanrec.export.bundle import writer

pytestmark = pytest.mark.xdist_group("bundles")

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[2] / "examples"
NAMES = ["everything", "lr", "pep", "local", "residual", "dhe", "sequences", "sets"]
STRICT = ["-std=c11", "-O1", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]


def run(*line, **options):
    done = subprocess.run(line, capture_output=True, encoding="utf-8", **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def as_text(value):
    if isinstance(value, list):
        return "|".join(map(str, value))
    return "" if value is None else str(value)


@pytest.fixture(params=["native", "aarch64-linux"])
def example(request, bundles, program, tmp_path):
    """The example in C: with the static library here, and with the shared one under QEMU."""

    def build(name):
        folder = bundles.folder(name, request.param)
        source = [*STRICT, EXAMPLES / "c" / "score.c", "-I", folder, "-o", tmp_path / "score"]
        if request.param == "native":
            run(program("cc"), *source, folder / "libmodel.a")
            return [tmp_path / "score"]
        run(program("aarch64-linux-gnu-gcc"), *source, "-L", folder, "-lmodel")
        libraries = ["-L", "/usr/aarch64-linux-gnu", "-E", f"LD_LIBRARY_PATH={folder}"]
        return [program("qemu-aarch64"), *libraries, tmp_path / "score"]

    return build


def test_the_c_example_scores(bundles, example):
    model = bundles.model("everything")
    lines = ["\t".join(as_text(row.get(name)) for name in model.roles) for row in bundles.rows]
    printed = run(*example("everything"), input="\n".join(lines))
    found = np.loadtxt(printed.splitlines())
    np.testing.assert_allclose(found, model.predict(bundles.rows), rtol=0, atol=1e-5)


def test_the_c_example_recommends(bundles, example):
    model = bundles.model("sequences")
    history = model.item_ids[100:104]
    found = [line.split("\t") for line in run(*example("sequences"), *history).splitlines()]
    wanted = model.recommend(history=history, k=5)
    assert [item for item, _ in found] == [row["item"] for row in wanted]
    scores = [float(score) for _, score in found]
    assert scores == pytest.approx([row["score"] for row in wanted], abs=1e-5)


def test_the_node_example_scores(bundles, program, tmp_path):
    rows = [row | {"item": str(row["item"])} for row in bundles.rows]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    line = EXAMPLES / "node" / "bundle.js", bundles.folder("lr", "wasm"), tmp_path / "rows.json"
    found = json.loads(run(program("node"), *line))
    assert found == pytest.approx(bundles.model("lr").predict(rows), abs=1e-5)


def test_model_py_needs_the_standard_library_alone(bundles):
    code = f"import model; print(model.predict({bundles.rows[:1]!r})[0])"
    found = run(sys.executable, "-B", "-E", "-S", "-c", code, cwd=bundles.folder("lr", "native"))
    assert float(found) == pytest.approx(bundles.model("lr").predict(bundles.rows[:1])[0], abs=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_fuzzing_in_c_touches_no_memory_but_the_callers(bundles, program, tmp_path, name):
    folder = bundles.folder(name, "native")
    run(
        program("cc"), HERE / "fuzz.c", "-I", folder, folder / "libmodel.a", "-o", tmp_path / "fuzz"
    )
    answered, _, no_room, unread, too_long, _ = map(int, run(tmp_path / "fuzz", "8000").split())
    assert min(answered, unread) > 1000 and min(no_room, too_long) > 20


@pytest.mark.parametrize("name", ["everything", "sequences"])
def test_fuzzing_in_node_gives_scores_or_plain_errors(bundles, program, name):
    line = HERE / "fuzz.mjs", bundles.folder(name, "wasm") / "model.mjs"
    printed = run(program("node"), *line, *["recommends"] * (name == "sequences"))
    assert min(map(int, printed.split())) > 1000


@pytest.mark.skipif(platform.system() != "Linux", reason="it reads ELF")
def test_the_library_imports_nothing_and_has_no_variables(bundles, program):
    folder = bundles.folder("everything", "native")
    symbols = [line.split() for line in run(program("nm"), folder / "libmodel.a").splitlines()[2:]]
    assert {kind for *_, kind, _ in symbols} <= set("Ttr")
    assert all(name.startswith("leanrec_") for *_, kind, name in symbols if kind == "T")


def machine_of(library):
    """The processor that a Windows or a macOS library says it is for."""
    if library.startswith(b"MZ"):
        (header,) = struct.unpack_from("<I", library, 0x3C)
        return {b"\x64\x86": "x86_64", b"\x64\xaa": "aarch64"}[library[header + 4 : header + 6]]
    assert library.startswith(b"\xcf\xfa\xed\xfe")
    return {7: "x86_64", 12: "aarch64"}[library[4]]


@pytest.mark.parametrize(
    ("target", "name", "processor", "file"),
    [
        ("x86_64-pc-windows-msvc", "sequences", "x86_64", "model.dll"),
        ("aarch64-windows", "dhe", "aarch64", "model.dll"),
        ("x86_64-macos", "lr", "x86_64", "libmodel.dylib"),
        ("arm64-apple-darwin", "everything", "aarch64", "libmodel.dylib"),
    ],
)
def test_windows_and_macos_libraries_link(bundles, target, name, processor, file):
    folder = bundles.folder(name, target)
    names = {path.name for path in folder.iterdir()} - {"model.lib"}  # Windows links to that
    assert names == {file, "libmodel.a", "model.h", "model.py"}
    library = (folder / file).read_bytes()
    assert machine_of(library) == processor
    assert b"leanrec_predict\0" in library


@pytest.mark.parametrize("target", ["wasm", "native"])
@pytest.mark.parametrize("name", NAMES)
def test_a_bundle_is_at_most_60_kb_more_than_its_file(bundles, name, target):
    files = [path for path in bundles.folder(name, target).glob("*.*") if path.suffix != ".a"]
    assert sum(path.stat().st_size for path in files) <= bundles.model(name).nbytes + 60_000


@pytest.mark.parametrize("name", ["lr", "everything"])
def test_the_runtime_is_under_25_kb_gzipped(bundles, name):
    folder = bundles.folder(name, "wasm")
    served = sum(
        len(gzip.compress((folder / f"model.{end}").read_bytes())) for end in ("wasm", "mjs")
    )
    weights = gzip.compress(writer.contents_of(bundles.model(name)._file).image)
    assert served - len(weights) < 25_000
