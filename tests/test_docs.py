"""The manual's examples run, and its test vectors are true."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pytest
import typer

import leanrec
from leanrec.cli.commands import app
from leanrec.dataset.synthetic import click_log
from leanrec.features.cells import keys

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, quick):
    """The files that the examples name."""
    folder = tmp_path_factory.mktemp("examples")
    for name, seed in (("clicks.csv", 0), ("new.csv", 1)):
        rows = next(click_log(1500, seed))[0].select(["click", "I1", "C1", "C2", "C5", "C26"])
        if name == "new.csv":
            rows = rows.append_column("id", pa.array(range(1500)))
            rows = rows.append_column("time_ms", [17 * 10**11 + n * 10**5 for n in range(1500)])
        pyarrow.csv.write_csv(rows, folder / name)
    events = [{"user": f"u{n % 20}", "item": f"i{n * n % 31}", "at": n} for n in range(150)]
    later = [event | {"item": f"i{event['at'] % 35}", "at": event["at"] + 150} for event in events]
    items = [{"item": f"i{n}", "category": ("shoes", "hats")[n % 3 == 0]} for n in range(35)]
    files = {"events": events, "later": later, "today": later}
    for name, rows in (files | {"items": items[:31], "new_items": items[31:]}).items():
        pyarrow.csv.write_csv(pa.Table.from_pylist(rows), folder / f"{name}.csv")
    quick(folder / "clicks.csv", "click", out=folder / "clicks.leanrec")
    options = {"user": "user", "item": "item", "items": items, "model": "auto"}
    quick(events, None, **options, out=folder / "shop.leanrec")
    return folder


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, folder, monkeypatch):
    monkeypatch.chdir(folder)
    for code in blocks(page, "python"):
        exec(code, {})
    for text in blocks(page, "toml"):
        Path("example.toml").write_text(text)
        assert leanrec.train("clicks.csv", config="example.toml", model="fm", l2=0.01).nbytes
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def commands(page):
    """The words after `leanrec` of each command."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("leanrec ")]


def test_every_command_has_the_options_that_the_manual_gives_it():
    known = typer.main.get_command(app).commands
    shown = [words for page in PAGES for words in commands(page)]
    assert len(shown) > 25
    for name, *arguments in shown:
        known[name].make_context(name, arguments)


@pytest.mark.parametrize("page", ["README.md", "docs/explaining.md", "docs/recommending.md"])
def test_the_commands_run(page, folder, cli, tmp_path):
    """But for `demo` and `export`, which are slow and have tests of their own."""
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("state"))
    for words in commands(ROOT / page):
        if words[0] == "train":  # one short fit, and no search
            model = "--model=retriever --dim=8" if "--user" in words else "--model=lr --l2=0.01"
            words += [model, "--epochs=1"]
        if words[0] not in ("demo", "export"):
            result = cli(" ".join(words))
            assert result.code == 0, result.err


def test_the_reference_is_current(capsys):
    runpy.run_path(str(ROOT / "scripts" / "reference.py"), run_name="__main__")
    page = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert page == capsys.readouterr().out, "run `make reference`"
    assert [name for name in leanrec.__all__ if f"`leanrec.{name}`" not in page] == []


def test_the_site_builds_with_every_page_and_anchor(tmp_path):
    line = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    subprocess.run(line, cwd=ROOT, check=True)
    assert len(list(tmp_path.rglob("*.html"))) > len(PAGES)
    assert "leanrec.train" in (tmp_path / "reference.html").read_text(encoding="utf-8")


def test_the_published_keys():
    text = (ROOT / "docs" / "data.md").read_text(encoding="utf-8")
    texts, wanted = zip(*re.findall(r"^\| `(.+)` \| (-?\d+) \|$", text, re.MULTILINE), strict=True)
    assert len(texts) == 10
    assert keys(pa.array(texts)).tolist() == list(map(int, wanted))
