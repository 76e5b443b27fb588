"""Results as text for people, or as JSON."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from leanrec.sizes import format_size
from leanrec.stores import Location

_METRICS = {
    "auc": "AUC",
    "gauc": "GAUC",
    "log_loss": "Log loss",
    "normalised_entropy": "Normalised entropy",
    "calibration": "Calibration",
    "recall": "Recall",
    "ndcg": "NDCG",
    "coverage": "Coverage",
}


def _safe(text: object) -> str:
    """Users' text with its control characters spelled out, so that a terminal only shows them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], words: int = 1) -> None:
    """Print a table whose first `words` columns are text, and whose others are figures."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for at, heading in enumerate(headings):
        grid.add_column(heading, justify="left" if at < words else "right", overflow="fold")
    for row in rows:
        grid.add_row(*map(_safe, row))
    Console(markup=False, emoji=False, highlight=False).print(grid)


def as_json(result: object) -> None:
    """Print a result for a program to read."""
    print(json.dumps(result, indent=2))


def _line(title: str, text: object) -> None:
    print(f"{title:<20}{_safe(text)}")


def _summary(model: Mapping[str, Any]) -> None:
    recipe = model["recipe"]
    quality = model["validation"]
    recipe = recipe | {"hidden": ",".join(map(str, recipe["hidden"])), "columns": None}
    flags = [f"--{k.replace('_', '-')} {v}" for k, v in recipe.items() if v or k == "l2"]
    _line("Recipe", " ".join(flags))
    figures = f"AUC {quality['auc']:.4f}, log loss {quality['log_loss']:.4f}"
    ranked = "recall@10 {:.4f}, NDCG@10 {:.4f}".format
    if "ndcg@10" in quality:
        figures = ranked(quality["recall@10"], quality["ndcg@10"])
    _line("Validation", f"{figures} ({quality['rows']:,} rows)")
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
    _line("Label", model["label"] or "none: events")
    for role, names in roles.items():
        _line(f"Role: {role}", ", ".join(names))
    _summary(model)
    _line("Saved", path)


def evaluation(result: Mapping[str, Any]) -> None:
    """What `evaluate` found."""
    _line("Rows", f"{result['rows']:,}")
    for key, value in result.items():
        metric, at, k = key.partition("@")
        if metric in _METRICS and value is not None:
            beside = f"   popular items {result['popular'][key]:.4f}" if "popular" in result else ""
            _line(_METRICS[metric] + at + k, f"{value:.4f}{beside}")
        elif metric == "auc":
            _line("AUC", "undefined: the rows have one class")
    if "users" in result:
        _line("Users", f"{result['users']:,}, of whom {result['unknown_users']:,} are unknown")
        return
    if shares := result["unseen"].items():
        print()
        table(["Column", "IDs with no row"], ((name, f"{share:.1%}") for name, share in shares))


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
    table(
        ["Method", "Budget", "Bytes", "AUC", "95% interval", "Seconds"],
        (
            (
                one["embedding"],
                format_size(one["budget"]),
                f"{one['bytes']:,}",
                f"{one['auc']:.4f}",
                "{:.4f} to {:.4f}".format(*one["auc_interval"]),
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
