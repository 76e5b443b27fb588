"""The manual's examples run, and its test vectors are true."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pytest

import leanrec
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
        pyarrow.csv.write_csv(rows, folder / name)
    events = [{"user": f"u{n % 20}", "item": f"i{n * n % 31}", "at": n} for n in range(150)]
    pyarrow.csv.write_csv(pa.Table.from_pylist(events), folder / "events.csv")
    quick(folder / "clicks.csv", "click", out=folder / "clicks.leanrec")
    items = [{"item": event["item"], "category": "shoes"} for event in events]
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
