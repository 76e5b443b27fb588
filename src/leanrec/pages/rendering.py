"""What the pages share: their templates' filters, and charts as inline SVG.

Users' text is escaped by Jinja, and within the charts by Matplotlib.
"""

import io
from collections.abc import Callable
from typing import Any

import jinja2
import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from leanrec.results import TITLES, heading
from leanrec.sizes import format_figure, format_size

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")
HALF_WIDTH = (4.6, 3.4)
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "leanrec", "text.parse_math": False}
_STYLE |= {"font.family": "sans-serif", "axes.spines.top": False, "axes.spines.right": False}


def chart(draw: Callable[[Axes], None], size: tuple[float, float]) -> Markup:
    """What `draw` draws, as an `<svg>` element."""
    text = io.StringIO()
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(size, layout="constrained")
        axes = figure.subplots()
        draw(axes)
        axes.grid(color="#e6e6e6")
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", metadata=unsigned)
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])


def calibration_axes(axes: Axes) -> None:
    """The line that calibrated predictions lie on, once they have been drawn."""
    least = min(axes.get_xlim()[0], axes.get_ylim()[0])
    axes.axline((least, least), slope=1, color="#999999", linestyle="--", linewidth=1)
    axes.set(xlabel="Predicted", ylabel="Actual")


def page(template: str, **values: Any) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("leanrec.pages", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    pages.filters |= {
        "size": format_size,
        "figure": format_figure,
        "count": "{:,}".format,
        "percent": "{:.1%}".format,
        "metric": TITLES.__getitem__,
        "heading": heading,
    }
    return pages.get_template(template).render(**values)
