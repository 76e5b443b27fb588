"""The benchmarks are too slow to run here, but a move in the package must not strand them."""

import ast
import importlib
from pathlib import Path

import pytest

SCRIPTS = sorted((Path(__file__).parents[1] / "benchmarks").glob("*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_what_a_benchmark_takes_from_the_package_exists(script):
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("leanrec"):
            names = [alias.name for alias in node.names]
            module = importlib.__import__(node.module, fromlist=names)
            assert [name for name in names if not hasattr(module, name)] == []
