"""A report as HTML that needs no other file, no script and no network."""

import base64
import io
import warnings
from collections.abc import Callable
from importlib import resources
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tuning_sdk.reports.sections import Report

_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.fonttype": "none",  # the browser draws the letters, so every script has a font
    "text.parse_math": False,  # a dollar sign in a name or a price is text
    "text.usetex": False,
}


def render(report: Report, *, whole_page: bool = False) -> str:
    """Return a fragment for a notebook, or a whole page."""
    source = resources.files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
    return template.render(report=report, whole_page=whole_page, picture=_picture)


def _picture(draw: Callable[[Axes], None]) -> str:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure, image = Figure(figsize=(7.2, 3), layout="constrained"), io.BytesIO()
        draw(figure.add_subplot())
        figure.savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
