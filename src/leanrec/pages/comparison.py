"""The page of `compare`."""

from functools import partial
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, NullLocator

from leanrec.objectives import Objective
from leanrec.pages.rendering import COLOURS, HALF_WIDTH, calibration_axes, chart, page
from leanrec.results import heading
from leanrec.sizes import format_size

Result = dict[str, Any]
_MARKERS = "osD^vP"


def _by_method(result: Result) -> list[tuple[dict[str, str], list[Result]]]:
    """Each method's line style and its models."""
    names = dict.fromkeys(model["embedding"] for model in result["models"])
    return [
        (
            {
                "label": name,
                "color": COLOURS[at % len(COLOURS)],
                "marker": _MARKERS[at % len(_MARKERS)],
            },
            [model for model in result["models"] if model["embedding"] == name],
        )
        for at, name in enumerate(names)
    ]


def _size_axis(axes: Axes, result: Result, title: str) -> None:
    axes.set_xscale("log")
    axes.set_xticks(sorted({model["budget"] for model in result["models"]}))
    axes.xaxis.set_major_formatter(
        FuncFormatter(lambda size, _: format_size(int(size)).replace(".0 ", " "))
    )
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel(title)


def _quality(axes: Axes, result: Result) -> None:
    metric = result["metric"]
    for style, models in _by_method(result):
        sizes, figures = ([model[name] for model in models] for name in ("bytes", metric))
        spread = [[abs(m[f"{metric}_interval"][end] - m[metric]) for m in models] for end in (0, 1)]
        axes.errorbar(sizes, figures, spread, capsize=3, **style)  # type: ignore[arg-type]
    _size_axis(axes, result, "Size of the model file")
    axes.set_ylabel(f"{heading(metric)}, with its 95% interval")
    axes.legend(frameon=False)


def _time(axes: Axes, result: Result) -> None:
    for style, models in _by_method(result):
        axes.plot(*([model[name] for model in models] for name in ("budget", "seconds")), **style)  # type: ignore[arg-type]
    _size_axis(axes, result, "Budget")
    axes.set(ylabel="Seconds, search included", ylim=(0, None))
    axes.legend(frameon=False)


def _calibration(axes: Axes, result: Result) -> None:
    for style, models in _by_method(result):
        best = min(models, key=lambda model: model["loss"])
        axes.plot(*zip(*best["reliability"], strict=True), **style)  # type: ignore[arg-type]
    calibration_axes(axes)
    axes.legend(frameon=False)


def charts(result: Result) -> dict[str, str]:
    """`quality`, `time` and `calibration`, each as an `<svg>` element."""
    return {
        "quality": chart(partial(_quality, result=result), (8, 4)),
        "time": chart(partial(_time, result=result), HALF_WIDTH),
        "calibration": chart(partial(_calibration, result=result), HALF_WIDTH),
    }


def render(result: Result, objective: Objective, frequent: int) -> str:
    """`frequent` is how many training rows make an ID so."""
    return page(
        "comparison.html",
        **result,
        charts=charts(result),
        columns=dict.fromkeys(name for model in result["models"] for name in model["columns"]),
        frequent=frequent,
        second=objective.recorded[1],
        metrics={part.label.name: part.kept_metrics[0] for part in objective.parts},
    )
