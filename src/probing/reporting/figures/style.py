"""The style that all figures share, and their rendering to PNG and PDF."""

import io
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TypedDict

import matplotlib.style
from matplotlib.figure import Figure

from probing.reporting.figures.fonts import FONT_FAMILIES, set_fallback_fonts

# Paul Tol's "muted" palette, which is colorblind-safe, ordered from darkest to lightest.
COLORS = ("#332288", "#CC6677", "#117733", "#88CCEE", "#882255", "#999933", "#44AA99", "#AA4499", "#DDCC77")
MARKERS = "os^vDPX<>*h"
GRAY = "#555555"
ORDINAL_COLORS = ("#440154", "#3B528B", "#21918C", "#5EC962", "#E5CF00")
# The color and dash pattern of each successive baseline. The first is usually chance.
BASELINE_STYLES = (
    (GRAY, (1, 2)),
    (COLORS[2], (5, 2)),
    (COLORS[4], (1, 4)),
    (COLORS[6], (3, 3)),
    (COLORS[7], (6, 2, 1, 2)),
)

_RC_PARAMS = {
    "font.family": FONT_FAMILIES,
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.5,
    "lines.markersize": 3.5,
    "pdf.fonttype": 42,  # Publishers reject the default Type 3 fonts.
    "text.parse_math": False,  # A $ in a user-supplied label is literal.
}


class LineStyle(TypedDict):
    color: str
    marker: str
    linestyle: str


def with_style[**Params](plot: Callable[Params, Figure]) -> Callable[Params, Figure]:
    """Decorate a function that creates a figure, so that the figure has the shared style and fallback fonts."""

    @wraps(plot)
    def plot_with_style(*args: Params.args, **kwargs: Params.kwargs) -> Figure:
        with matplotlib.style.context(_RC_PARAMS):
            figure = plot(*args, **kwargs)
            set_fallback_fonts(figure)
        return figure

    return plot_with_style


def get_line_style(index: int) -> LineStyle:
    """Return the style of curve `index`. Markers vary with colors, so curves are distinguishable in grayscale."""
    linestyle = ("-", "--", ":")[index // len(COLORS) % 3]
    return {"color": COLORS[index % len(COLORS)], "marker": MARKERS[index % len(MARKERS)], "linestyle": linestyle}


def render_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with matplotlib.style.context(_RC_PARAMS):
        figure.savefig(buffer, format="png", dpi=160, pil_kwargs={"compress_level": 3})
    return buffer.getvalue()


def render_figure_files(figures: dict[str, Figure]) -> dict[str, bytes]:
    """Render each figure as PNG and PDF. The result is indexed by path, relative to the output directory."""
    files = {}
    for name, figure in figures.items():
        files[f"figures/{name}.png"] = render_png(figure)
        figure.set_layout_engine("none")  # Rendering the PNG has already computed the layout.
        buffer = io.BytesIO()
        with matplotlib.style.context(_RC_PARAMS):
            figure.savefig(buffer, format="pdf", dpi=200, metadata={"CreationDate": None})
        files[f"figures/{name}.pdf"] = buffer.getvalue()
    return files


def select_png_files(files: dict[str, bytes]) -> dict[str, bytes]:
    """Return the PNG files among `files`, indexed by figure name instead of path."""
    return {Path(path).stem: content for path, content in files.items() if path.endswith(".png")}
