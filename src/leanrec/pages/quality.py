"""The page of `evaluate`: calibration, quality by slice, importance and drift."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from leanrec.features.schema import Schema
from leanrec.objectives import objective_of
from leanrec.pages.rendering import COLOURS, HALF_WIDTH, calibration_axes, chart, page
from leanrec.results import TITLES, heading

_MOVED = 0.1  # of a column's values
_TITLE_LENGTH = 16


def _calibration(axes: Axes, points: list[list[float]]) -> None:
    axes.plot(*np.reshape(points, (-1, 2)).T, color=COLOURS[0], marker="o")
    calibration_axes(axes)


def _by_slice(axes: Axes, slices: dict[str, Any], whole: Any, metric: str, joined: bool) -> None:
    titles = [title[:_TITLE_LENGTH] for title in slices]
    figures = np.array([one[metric] for one in slices.values()], float)
    axes.plot(figures, color=COLOURS[0], marker="o", markersize=4, linestyle="-" * joined)
    if whole[metric] is not None:
        axes.axhline(whole[metric], color="#999999", linestyle="--", linewidth=1)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(
        FuncFormatter(lambda at, _: titles[int(at)] if 0 <= at < len(titles) else "")
    )
    axes.tick_params("x", rotation=30, rotation_mode="xtick")
    axes.set_ylabel(heading(metric))


def render(
    schema: Schema,
    result: dict[str, Any],
    reliabilities: list[list[list[float]]],
    importance: dict[str, float],
    by: str | None,
    by_day: bool,
) -> str:
    """`result` is what `evaluate` gives, and `reliabilities` has each label's calibration."""
    labels = []
    for part, points in zip(objective_of(schema).parts, reliabilities, strict=True):
        name = part.label.name
        whole, *slices = (
            one["labels"][name] if "labels" in one else one
            for one in (result, *result.get("by", {}).values())
        )
        by_title = dict(zip(result.get("by", ()), slices, strict=True))
        how: dict[str, Any] = {"whole": whole, "metric": part.kept_metrics[0], "joined": by_day}
        labels.append(
            {
                "name": name,
                "objective": part.kind,
                "whole": whole,
                "slices": by_title,
                "metrics": [key for key in whole if key in TITLES and whole[key] is not None],
                "calibration": chart(partial(_calibration, points=points), HALF_WIDTH),
                "quality": by and chart(partial(_by_slice, slices=by_title, **how), HALF_WIDTH),
            }
        )
    shift = result["shift"]
    return page(
        "quality.html",
        labels=labels,
        rows=result["rows"],
        by=by,
        by_day=by_day,
        importance=importance,
        shift=shift,
        unseen=result["unseen"],
        moved=[name for name in importance if shift.get(name, 0) >= _MOVED],
        threshold=_MOVED,
    )
