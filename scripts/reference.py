"""Prints docs/reference.md from the docstrings. `make reference` writes it."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

import typer.main

import leanrec
from leanrec import keywords, nn, results, testing
from leanrec.cli.commands import app
from leanrec.cli.flags import NOT_FLAGS
from leanrec.compression.tables import Report, TableReport
from leanrec.options import TrainOptions
from leanrec.sklearn import LeanRecClassifier, LeanRecRegressor

INTRODUCTION = """# Reference

`make reference` builds this page from the docstrings. To change it, change those.

[Functions](#functions) | [Options](#options) | [Model](#model) | [Results](#results) |
[Errors](#errors) | [Commands](#commands) | [scikit-learn](#scikit-learn) | [Layers](#layers) |
[Testing](#testing)"""

OPTIONS = """`leanrec.options.TrainOptions` defines every option. Each is a keyword of `train` and a
key of its TOML file. With hyphens for underscores it is also a flag, except for {not_flags}.
None stands for the default. A list of names may be one string with commas in it.

The methods that read rows, such as `predict` and `evaluate`, take the options marked "rows".
`leanrec.options.UPDATE_OPTIONS` lists those marked "update"."""

RESULTS = """Results are plain dicts that JSON can hold. `leanrec.results` declares their keys for
editors and type checkers."""

TAKERS = {
    "rows": keywords.FileKeywords,
    "update": keywords.UpdateKeywords,
    "compare": keywords.CompareKeywords,
}


class Member(NamedTuple):
    """A method or an attribute. `call` is its name, with a method's parameters."""

    call: str
    kind: str
    doc: str


def parsed(thing: Any) -> Any:
    """Types are shown as the source writes them, which is the same on every Python."""
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def parameters(function: ast.FunctionDef) -> str:
    return ast.unparse(function.args).removeprefix("self").removeprefix("cls").removeprefix(", ")


def members(kind: type, inherited: bool) -> dict[str, Member]:
    """The constructor, and the public methods and annotated attributes."""
    found = {}
    for base in kind.__mro__ if inherited else [kind]:
        if not base.__module__.startswith("leanrec"):
            continue
        body = parsed(base).body
        for node, following in zip_longest(body, body[1:]):
            if isinstance(node, ast.FunctionDef):
                name = node.name
                is_property = any("property" in ast.unparse(one) for one in node.decorator_list)
                call = name if is_property else f"{name}({parameters(node)})"
                member = Member(call, ast.unparse(node.returns), ast.get_docstring(node) or "")
            elif isinstance(node, ast.AnnAssign):
                name = ast.unparse(node.target)
                doc = following.value.value if isinstance(following, ast.Expr) else ""
                member = Member(name, ast.unparse(node.annotation), inspect.cleandoc(doc))
            else:
                continue
            if name == "__init__" or not name.startswith("_"):
                found.setdefault(name, member)
    return found


def code(text: str) -> str:
    return "```text\n" + textwrap.fill(text, 96, subsequent_indent="    ") + "\n```"


def table(headings: list[str], rows: list[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(" ".join(c.split()).replace("|", "\\|") for c in cells) + " |"

    return "\n".join([line(headings), "|---" * len(headings) + "|", *map(line, rows)])


def function(module: str, thing: Any) -> Iterator[str]:
    node = parsed(thing)
    yield f"### `{module}.{node.name}`"
    yield code(f"{node.name}({parameters(node)}) -> {ast.unparse(node.returns)}")
    yield inspect.getdoc(thing)


def class_(title: str, kind: type, inherited: bool = False) -> Iterator[str]:
    """A class, and those of its own members that are fields or have a docstring."""
    own = members(kind, inherited)
    yield f"### `{title}`"
    if constructor := own.pop("__init__", None):
        yield code(constructor.call.replace("__init__", kind.__name__))
    yield inspect.getdoc(kind)
    shown = [one for one in own.values() if one.doc or "(" not in one.call]
    if shown:
        rows = [[f"`{one.call}`", f"`{one.kind}`", one.doc] for one in shown]
        yield table(["Member", "Type", "Meaning"], rows)


def options() -> Iterator[str]:
    yield OPTIONS.format(not_flags=", ".join(f"`{name}`" for name in NOT_FLAGS))
    types = {"label": "str"}
    for node in ast.walk(ast.parse(inspect.getsource(keywords))):
        if isinstance(node, ast.AnnAssign):
            types[node.target.id] = ast.unparse(node.annotation).removesuffix(" | None")
    rows = []
    for name, field in TrainOptions.model_fields.items():
        default = "" if field.default in (None, (), {}) else f"`{field.default!r}`"
        takers = [taker for taker, kind in TAKERS.items() if name in kind.__annotations__]
        rows.append(
            [f"`{name}`", f"`{types[name]}`", default, ", ".join(takers), field.description]
        )
    yield table(["Option", "Type", "Default", "Also for", "Meaning"], rows)


def model() -> Iterator[str]:
    yield "`train`, `update` and `load` give a `leanrec.Model`."
    for base in leanrec.Model.__mro__[:-1]:
        yield inspect.getdoc(base)
    for name, member in sorted(members(leanrec.Model, inherited=True).items()):
        if name != "__init__":
            yield f"### `Model.{name}`"
            yield code(f"{member.call} -> {member.kind}")
            yield member.doc


def result_keys() -> Iterator[str]:
    yield RESULTS
    for name, kind in vars(results).items():
        if getattr(kind, "__module__", None) == results.__name__ and not name.startswith("_"):
            yield f"### `{name}`"
            yield inspect.getdoc(kind)
            yield "Keys: " + ", ".join(f"`{key}`" for key in kind.__annotations__) + "."


def commands() -> Iterator[str]:
    yield "`python -m leanrec` is the same as `leanrec`."
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [one.metavar for one in command.params if one.param_type_name == "argument"]
        flags = [one for one in command.params if one.param_type_name == "option"]
        shared = [one for one in flags if one.rich_help_panel]
        own = [[f"`{one.opts[0]}`", one.help] for one in flags if one not in shared]
        yield f"### `{' '.join(['leanrec', name, *arguments])}`"
        yield command.help
        yield table(["Flag", "Meaning"], own) if own else ""
        if shared:
            yield "[Options](#options): " + ", ".join(f"`{one.opts[0]}`" for one in shared) + "."


def blocks() -> Iterator[str]:
    public = {name: getattr(leanrec, name) for name in leanrec.__all__}
    yield INTRODUCTION
    yield "## Functions"
    for name in ("train", "update", "load", "compare", "compress", "restore"):
        yield from function("leanrec", public[name])
    yield "## Options"
    yield from options()
    yield "## Model"
    yield from model()
    yield "## Results"
    yield from result_keys()
    yield from class_("Report", Report)
    yield from class_("TableReport", TableReport)
    yield "## Errors"
    errors = [
        [f"`leanrec.{name}`", kind.__doc__] for name, kind in public.items() if "Error" in name
    ]
    yield "Each is a `LeanRecError`, which is a `ValueError`."
    yield table(["Error", "Meaning"], errors)
    yield "## Commands"
    yield from commands()
    yield "## scikit-learn"
    for kind in (LeanRecClassifier, LeanRecRegressor):
        yield from class_(f"leanrec.sklearn.{kind.__name__}", kind, inherited=True)
    yield "## Layers"
    for name in nn.__all__:
        thing = getattr(nn, name)
        if inspect.isclass(thing):
            yield from class_(f"leanrec.nn.{name}", thing)
        else:
            yield from function("leanrec.nn", thing)
    yield "## Testing"
    for thing in (testing.check_embedding, testing.check_method, testing.planted_log):
        yield from function("leanrec.testing", thing)


if __name__ == "__main__":
    print(*filter(None, blocks()), sep="\n\n")
