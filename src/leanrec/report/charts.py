"""The charts of a comparison, as SVG."""

import io
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from leanrec.sizes import format_size

Result = dict[str, Any]
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")
_MARKERS = "osD^vP"
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "leanrec", "text.parse_math": False}
_STYLE |= {"font.family": "sans-serif", "axes.spines.top": False, "axes.spines.right": False}


def _by_method(result: Result) -> list[tuple[dict[str, str], list[Result]]]:
    """Each method's line style and its models."""
    names = dict.fromkeys(model["embedding"] for model in result["models"])
    return [
        (
            {
                "label": name,
                "color": _COLOURS[at % len(_COLOURS)],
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
    for style, models in _by_method(result):
        sizes, aucs = ([model[name] for model in models] for name in ("bytes", "auc"))
        spread = [[abs(m["auc_interval"][end] - m["auc"]) for m in models] for end in (0, 1)]
        axes.errorbar(sizes, aucs, spread, capsize=3, **style)  # type: ignore[arg-type]
    _size_axis(axes, result, "Size of the model file")
    axes.set_ylabel("AUC, with its 95% interval")


def _time(axes: Axes, result: Result) -> None:
    for style, models in _by_method(result):
        axes.plot(*([model[name] for model in models] for name in ("budget", "seconds")), **style)  # type: ignore[arg-type]
    _size_axis(axes, result, "Budget")
    axes.set(ylabel="Seconds, search included", ylim=(0, None))


def _calibration(axes: Axes, result: Result) -> None:
    for style, models in _by_method(result):
        axes.plot(*zip(*max(models, key=lambda m: m["auc"])["reliability"], strict=True), **style)  # type: ignore[arg-type]
    axes.axline((0, 0), slope=1, color="#999999", linestyle="--", linewidth=1)
    axes.set(xlabel="Predicted share of positives", ylabel="Actual share")


def charts(result: Result) -> dict[str, str]:
    """`quality`, `time` and `calibration`, each as an `<svg>` element."""
    drawn = {}
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        for name, draw, size in (
            ("quality", _quality, (8, 4)),
            ("time", _time, (4.6, 3.4)),
            ("calibration", _calibration, (4.6, 3.4)),
        ):
            figure = Figure(size, layout="constrained")
            text = io.StringIO()
            axes = figure.subplots()
            draw(axes, result)
            axes.grid(color="#e6e6e6")
            axes.legend(frameon=False, loc="best" if name == "time" else "lower right")
            figure.savefig(
                text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
            )
            drawn[name] = text.getvalue()[text.getvalue().index("<svg") :]
    return drawn
