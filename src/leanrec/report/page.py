"""A comparison as one HTML page that needs no other file."""

from typing import Any

import jinja2
from markupsafe import Markup

from leanrec.report.charts import charts
from leanrec.report.measures import FREQUENT
from leanrec.sizes import format_size


def render(result: dict[str, Any]) -> str:
    """The page. Users' text is escaped by Jinja, and within the charts by Matplotlib."""
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("leanrec.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    pages.filters |= {
        "size": format_size,
        "figure": lambda value: "none" if value is None else f"{value:.4f}",
        "count": "{:,}".format,
    }
    drawn = {name: Markup(svg) for name, svg in charts(result).items()}
    columns = dict.fromkeys(name for model in result["models"] for name in model["columns"])
    return pages.get_template("page.html").render(
        **result, charts=drawn, columns=columns, frequent=FREQUENT
    )
