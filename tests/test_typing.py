"""The declared keywords and results are the real ones, and a type checker can use them."""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args, get_origin, get_type_hints, is_typeddict

from pydantic import TypeAdapter

import leanrec
from leanrec import keywords, results
from leanrec.options import FileOptions, TrainOptions

PROGRAM = """
import leanrec

model = leanrec.train("a.csv", "click", budget="40KB", hidden=[64], cross=[("a", "b")], l2=0)
leanrec.update("folder", "b.csv", out="model", epochs=1)
leanrec.load("model").inspect()
leanrec.train("a.csv", buget="40KB")  # call-arg
leanrec.train("a.csv", dim="8")  # arg-type
leanrec.train("a.csv", effort="most")  # arg-type
leanrec.update("folder", "b.csv", dim=8)  # call-arg
leanrec.trian("a.csv")  # attr-defined
"""


def check(result, kind):
    """It has the declared keys and no others, at every depth."""
    if is_typeddict(kind):
        assert type(result) is dict
        assert kind.__required_keys__ <= result.keys() <= kind.__annotations__.keys()
        for key, value in result.items():
            check(value, get_type_hints(kind)[key])
    elif get_origin(kind) in (list, dict):
        assert type(result) is get_origin(kind)
        for value in result.values() if type(result) is dict else result:
            check(value, get_args(kind)[-1])
    else:
        TypeAdapter(kind).validate_python(result, strict=True)
    assert json.loads(json.dumps(result)) == result


def test_the_keywords_are_the_options():
    assert list(keywords.FileKeywords.__annotations__) == list(FileOptions.model_fields)
    shown = inspect.signature(leanrec.train).parameters
    assert shown.keys() == {"data", "config", *TrainOptions.model_fields}
    for name in ("decimal", "date_order", "effort"):
        assert shown[name].annotation == TrainOptions.model_fields[name].annotation | None


def test_results_of_a_labelled_model(quick, log, fresh):
    model = quick(log[:2000], valid=fresh, history="history:item", epochs=1)
    check(model.metrics, results.Metrics)
    check(model.evaluate(fresh), results.LabelledEvaluation)
    check(model.evaluate(fresh, "user"), results.LabelledEvaluation)
    check(model.inspect(), results.Inspection)
    assert any("shares" in column for column in model.inspect()["columns"].values())


def test_results_of_a_model_of_events(quick):
    events = [{"user": f"u{n % 20}", "item": f"i{n * n % 31}"} for n in range(150)]
    model = quick(events, None, user="user", item="item", model="auto", epochs=1)
    check(model.similar("i1"), list[results.SimilarItem])
    check(model.evaluate(events), results.EventEvaluation)
    check(model.inspect(), results.Inspection)
    best = model.recommend("u1", 3)
    assert len(best) == 3
    check(best, list[results.Recommendation])


def test_the_result_of_a_comparison(log):
    fixed = {"model": "fm", "dim": 4, "l2": 1e-3, "epochs": 1, "quiet": True}
    found = leanrec.compare(log[:2000], "label", budgets="10,6KB", embeddings="table", **fixed)
    assert found["models"] and found["skipped"]
    check(found, results.Comparison)


def test_a_type_checker_flags_mistakes_and_nothing_else(tmp_path):
    """Libraries are left out, since PyTorch alone takes mypy a minute to read."""
    (tmp_path / "program.py").write_text(PROGRAM)
    line = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *line, f"--cache-dir={tmp_path}", tmp_path / "program.py"],
        cwd=Path(leanrec.__file__).parents[1],
        capture_output=True,
        text=True,
    )
    flagged = re.findall(r"program.py:(\d+): error: .*\[(.+)\]$", done.stdout, re.MULTILINE)
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert flagged == [(str(at), text.split("# ")[1]) for at, text in lines if "#" in text]
