"""The libraries themselves: from C, on other processors, under fuzzing, and their sizes."""

import gzip
import itertools
import json
import platform
import re
import runpy
import subprocess
import sys
from pathlib import Path

import lief
import numpy as np
import pytest

from leanrec.export.bundle import dylib, writer

pytestmark = pytest.mark.xdist_group("bundles")

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[2] / "examples"
NAMES = ["everything", "lr", "pep", "local", "residual", "dhe", "sequences", "sets"]
APPLE = "aarch64-macos"
STRICT = ["-std=c11", "-O1", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]


def run(*line, **options):
    done = subprocess.run(line, capture_output=True, encoding="utf-8", timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def as_text(value):
    if isinstance(value, list):
        return "|".join(map(str, value))
    return "" if value is None else str(value)


def as_assembly(library):
    """A macOS library's code, as dyld would map it, with a symbol for each export in its trie."""
    parsed = lief.MachO.parse(library).at(0)
    text = parsed.get_segment("__TEXT")
    lines = ['.section .note.GNU-stack, ""', ".text", ".balign 16384"]
    lines.append(f'mapped: .incbin "{library}", {text.file_offset}, {text.file_size}')
    for export in parsed.dyld_info.exports:
        name = export.symbol.name.removeprefix("_")
        lines += [f".globl {name}", f".set {name}, mapped + {export.address}"]
    return "\n".join(lines) + "\n"


@pytest.fixture
def example(bundles, program, tmp_path):
    """The example in C, with the static library for this machine, or another's shared one."""

    def build(name, target):
        folder = bundles.folder(name, target)
        source = [*STRICT, EXAMPLES / "c" / "score.c", "-I", folder, "-o", tmp_path / "score"]
        if target == "native":
            run(program("cc"), *source, folder / "libmodel.a")
            return [tmp_path / "score"]
        processor, system = target.split("-")
        library = ["-L", folder, "-lmodel"]
        if system == "macos":  # its calls pass their arguments as Linux's do
            library = [tmp_path / "model.s"]
            library[0].write_text(as_assembly(folder / "libmodel.dylib"))
        run(program(f"{processor}-linux-gnu-gcc"), *source, *library)
        paths = ["-L", f"/usr/{processor}-linux-gnu"]
        emulator = [] if processor == platform.machine() else [program(f"qemu-{processor}"), *paths]
        return ["env", f"LD_LIBRARY_PATH={folder}", *emulator, tmp_path / "score"]

    return build


@pytest.mark.parametrize("target", ["native", "aarch64-linux", APPLE, "x86_64-macos"])
def test_the_c_example_scores(bundles, example, target):
    model = bundles.model("everything")
    lines = ["\t".join(as_text(row.get(name)) for name in model.roles) for row in bundles.rows]
    printed = run(*example("everything", target), input="\n".join(lines))
    found = np.loadtxt(printed.splitlines())
    np.testing.assert_allclose(found, model.predict(bundles.rows), rtol=0, atol=1e-5)


@pytest.mark.parametrize("target", ["native", "aarch64-linux", APPLE])
def test_the_c_example_recommends(bundles, example, target):
    model = bundles.model("sequences")
    history = model.item_ids[100:104]
    printed = run(*example("sequences", target), *history)
    found = [line.split("\t") for line in printed.splitlines()]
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


@pytest.mark.parametrize(
    ("name", "target", "machine"),
    [("sequences", "x86_64-pc-windows-msvc", "AMD64"), ("dhe", "aarch64-windows", "ARM64")],
)
def test_windows_libraries_link(bundles, name, target, machine):
    folder = bundles.folder(name, target)
    names = {path.name for path in folder.iterdir()}
    assert names == {"model.dll", "model.lib", "libmodel.a", "model.h", "model.py"}
    library = lief.PE.parse(folder / "model.dll")
    assert library.header.machine.name == machine
    assert "leanrec_predict" in [function.name for function in library.exported_functions]


@pytest.mark.parametrize(("target", "machine"), [("x86_64-macos", "X86_64"), (APPLE, "ARM64")])
def test_macos_libraries_are_laid_out_as_dyld_and_codesign_ask(bundles, target, machine):
    folder = bundles.folder("everything", target)
    names = {path.name for path in folder.iterdir()}
    assert names == {"libmodel.dylib", "libmodel.a", "model.h", "model.py"}
    library = lief.MachO.parse(folder / "libmodel.dylib").at(0)
    assert lief.MachO.check_layout(library) == (True, "")
    assert library.header.cpu_type.name == machine
    assert [segment.name for segment in library.segments] == ["__TEXT", "__LINKEDIT"]
    assert all(segment.file_offset % library.page_size == 0 for segment in library.segments)
    assert library.has_uuid and "/usr/lib/libSystem.B.dylib" in [o.name for o in library.libraries]
    declared = re.findall(r"(leanrec_\w+)\(", (folder / "model.h").read_text())
    assert {symbol.name for symbol in library.symbols} == {f"_{name}" for name in declared}


def test_the_signature_is_the_one_that_zig_would_give(bundles, monkeypatch, tmp_path):
    ours = bundles.folder("everything", APPLE) / "libmodel.dylib"
    monkeypatch.setattr(dylib, "without_data", lambda library, *_: library)
    bundles.model("lr").export(bundle=tmp_path, target="arm64-apple-darwin")
    for path in (tmp_path / "libmodel.dylib", ours):
        library = lief.MachO.parse(path).at(0)
        signed = path.read_bytes()[: library.code_signature.data_offset]
        text_size = library.get_segment("__TEXT").file_size
        wanted = dylib.signature(signed, path.name, text_size, library.page_size)
        assert bytes(library.code_signature.content)[: len(wanted)] == wanted


def added_bytes(model, folder):
    files = [path for path in folder.glob("*.*") if path.suffix != ".a"]
    return sum(path.stat().st_size for path in files) - model.nbytes


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *itertools.product(NAMES, ["wasm", "native"]),
        *itertools.product(["everything", "sequences"], ["aarch64-linux", APPLE]),
        ("everything", "x86_64-macos"),
        ("sequences", "x86_64-pc-windows-msvc"),
        ("dhe", "aarch64-windows"),
    ],
)
def test_a_bundle_is_at_most_60_kb_more_than_its_file(bundles, name, target):
    assert added_bytes(bundles.model(name), bundles.folder(name, target)) <= 60_000


def test_a_bundle_that_would_pass_its_size_gets_tighter_code(bundles, monkeypatch, tmp_path):
    model = bundles.model("lr")
    most = added_bytes(model, bundles.folder("lr", "native")) - 300
    monkeypatch.setattr(writer, "_MOST_ADDED", most)
    model.export(bundle=tmp_path, target="native")
    assert added_bytes(model, tmp_path) <= most
    found = runpy.run_path(tmp_path / "model.py")["predict"](bundles.rows)
    assert found == pytest.approx(model.predict(bundles.rows), abs=1e-5)


@pytest.mark.parametrize("name", ["lr", "everything"])
def test_the_runtime_is_under_25_kb_gzipped(bundles, name):
    folder = bundles.folder(name, "wasm")
    served = sum(
        len(gzip.compress((folder / f"model.{end}").read_bytes())) for end in ("wasm", "mjs")
    )
    weights = gzip.compress(writer.contents_of(bundles.model(name)._file).image)
    assert served - len(weights) < 25_000
