"""Results as text for people, or as JSON."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from leanrec.results import TITLES, heading
from leanrec.sizes import format_figure, format_size
from leanrec.stores import Location

_LISTED = 12  # columns, by importance


def _safe(text: object) -> str:
    """Users' text with its control characters spelled out, so that a terminal only shows them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], words: int = 1) -> None:
    """Print a table whose first `words` columns are text, and whose others are figures."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for at, title in enumerate(headings):
        grid.add_column(title, justify="left" if at < words else "right", overflow="fold")
    for row in rows:
        grid.add_row(*map(_safe, row))
    Console(markup=False, emoji=False, highlight=False).print(grid)


def as_json(result: object) -> None:
    """Print a result for a program to read."""
    print(json.dumps(result, indent=2))


def _line(title: str, text: object) -> None:
    print(f"{_safe(title):<19} {_safe(text)}")


def _figures(quality: Mapping[str, Any]) -> str:
    return ", ".join(f"{TITLES[k]} {format_figure(v)}" for k, v in quality.items() if k in TITLES)


def _columns(model: Mapping[str, Any]) -> None:
    for key, names in model["folded"].items():
        if names:
            _line(f"Folded into {key}", ", ".join(names))
    if model["dropped"]:
        _line("Of no use", ", ".join(model["dropped"]))
    used = [
        f"{n} {share:.0%}" for n, share in model["importance"].items() if n not in model["dropped"]
    ]
    if used:
        more = f", and {len(used) - _LISTED} more" if len(used) > _LISTED else ""
        _line("Importance", ", ".join(used[:_LISTED]) + more)


def _summary(model: Mapping[str, Any]) -> None:
    recipe = model["recipe"]
    quality = model["validation"]
    recipe = recipe | {"hidden": ",".join(map(str, recipe["hidden"])), "columns": None}
    flags = [f"--{k.replace('_', '-')} {v}" for k, v in recipe.items() if v or k == "l2"]
    _line("Recipe", " ".join(flags))
    ranked = "recall@10 {:.4f}, NDCG@10 {:.4f}".format
    if "ndcg@10" in quality:
        figures = ranked(quality["recall@10"], quality["ndcg@10"])
    else:
        figures = _figures(quality) or "by label"
    _line("Validation", f"{figures} ({quality['rows']:,} rows)")
    for name, own in quality.get("labels", {}).items():
        _line(f"  {name}", _figures(own))
    if "ndcg@10" in quality:
        _line("Popular items", ranked(quality["popular_recall@10"], quality["popular_ndcg@10"]))
    if model["held_out_rows"]:
        _line("", "Measured before the model learned those rows too.")
    size = model["bytes"]
    plain = model["float32_bytes"]
    ratio = f", {plain / size:,.1f} times as large" if plain > 1.05 * size else ""
    _line("Size", f"{size:,} bytes; the plain float32 model is {format_size(plain)}{ratio}")


def trained(model: Mapping[str, Any], path: Location) -> None:
    """What `train` ends with."""
    roles: dict[str, list[str]] = {}
    for name, column in model["columns"].items():
        roles.setdefault(column["role"], []).append(name)
    labels = ", ".join(f"{name} ({kind})" for name, kind in model["objectives"].items())
    _line("Label", labels or "none: events")
    for role, names in roles.items():
        _line(f"Role: {role}", ", ".join(names))
    _columns(model)
    _summary(model)
    _line("Saved", path)


def _quality(figures: Mapping[str, Any], popular: Mapping[str, Any] | None) -> None:
    _line("Rows", f"{figures['rows']:,}")
    for key, value in figures.items():
        metric, at, k = key.partition("@")
        if metric in TITLES and value is not None:
            beside = f"   popular items {popular[key]:.4f}" if popular else ""
            _line(heading(metric) + at + k, format_figure(value) + beside)
        elif metric == "auc":
            _line("AUC", "undefined: the rows have one class")


def _slices(by: str, whole: Mapping[str, Any], slices: Mapping[str, Any]) -> None:
    wanted = "auc gauc log_loss accuracy deviance rmse mae calibration".split()  # noqa: SIM905
    metrics = [metric for metric in wanted if whole.get(metric) is not None]
    print()
    table(
        [_safe(by), "Rows", *map(heading, metrics)],
        (
            [title, f"{one['rows']:,}", *(format_figure(one[metric]) for metric in metrics)]
            for title, one in slices.items()
        ),
    )


def evaluation(result: Mapping[str, Any], by: str | None = None) -> None:
    """What `evaluate` found."""
    for at, (name, figures) in enumerate(result.get("labels", {None: result}).items()):
        if name is not None:
            print(end="\n" * bool(at))
            _line("Label", name)
        _quality(figures, result.get("popular"))
        if by:
            slices = result["by"].items()
            _slices(by, figures, {t: one["labels"][name] if name else one for t, one in slices})
    if "users" in result:
        _line("Users", f"{result['users']:,}, of whom {result['unknown_users']:,} are unknown")
        return
    shares = result["unseen"], result["shift"]
    if names := list(result["shift"] or result["unseen"]):
        print()
        rows = ([n, *(f"{own[n]:.1%}" if n in own else "" for own in shares)] for n in names)
        table(["Column", "Unseen", "Shift"], rows)


def recommendations(rows: Sequence[Mapping[str, Any]]) -> None:
    """What `recommend` or `similar` found."""
    users = ["user"] if any(row.get("user") is not None for row in rows) else []
    cells = (
        [*map(row.get, users), row["item"], row["rank"], f"{row['score']:.4f}"] for row in rows
    )
    table([*map(str.title, users), "Item", "Rank", "Score"], cells, words=len(users) + 1)


def inspection(model: Mapping[str, Any]) -> None:
    """What `inspect` found."""
    _summary(model)
    _columns(model)
    _line("Engine", model["engine"])
    size = model["bytes"]
    columns = sorted(model["columns"].items(), key=lambda item: -item[1]["bytes"])
    print()
    table(
        ["Part", "Bytes", "Share"],
        (
            (part.replace("_", " "), f"{spent:,}", f"{spent / size:.1%}")
            for part, spent in model["parts"].items()
            if spent
        ),
    )
    print()
    table(
        ["Column", "Role", "IDs", "Key bytes", "Row bytes", "Share"],
        (
            (
                name,
                column["role"],
                f"{column['ids']:,}",
                f"{column['keys']:,}",
                f"{column['rows']:,}",
                f"{column['bytes'] / size:.1%}",
            )
            for name, column in columns
        ),
        words=2,
    )


def comparison(result: Mapping[str, Any], page: Location) -> None:
    """What `compare` found."""
    metric = result["metric"]
    table(
        ["Method", "Budget", "Bytes", heading(metric), "95% interval", "Seconds"],
        (
            (
                one["embedding"],
                format_size(one["budget"]),
                f"{one['bytes']:,}",
                format_figure(one[metric]),
                " to ".join(map(format_figure, one[f"{metric}_interval"])),
                f"{one['seconds']:.1f}",
            )
            for one in result["models"]
        ),
    )
    print()
    for one in result["skipped"]:
        _line("Skipped", f"{one['embedding']} at {format_size(one['budget'])}: {one['reason']}")
    _line("Best", result["command"])
    _line("Saved", f"{page} and {page.with_suffix('.json')}")
