"""The scripts, style sheets and data that are embedded in a page, so that it is one file that works offline."""

import base64
import hashlib
import zlib
from functools import cache
from importlib.resources import files

import pandas as pd
from markupsafe import Markup

from probing.reporting.figures.charts import Chart, HeatMap, SeriesChart
from probing.reporting.figures.style import BASELINE_STYLES, COLORS, ORDINAL_COLORS


@cache
def read_static_files(*names: str) -> Markup:
    """Return the concatenated content of files in the static directory."""
    return Markup("\n".join(files("probing.reporting").joinpath("static", name).read_text("utf-8") for name in names))


def hash_script(script: str) -> str:
    """Return the Content-Security-Policy source that permits exactly `script`."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def embed_bytes(content: bytes) -> Markup:
    """Return a data element that `readEmbeddedData` in page.js decodes. In base64, no user's text can end it."""
    return Markup('<script type="text/plain">{}</script>').format(base64.b64encode(zlib.compress(content, 1)).decode())


def embed_json(content: dict[str, object]) -> Markup:
    """Return a data element with `content` as JSON."""
    # Unlike the json module, pandas converts NumPy scalars to numbers and NaN to null, and writes no rounding noise.
    return embed_bytes(pd.Series(content, dtype=object).to_json().encode())


def embed_chart(chart: Chart) -> Markup:
    """Return a data element with the description of `chart`, which charts.js draws."""
    description = {
        **vars(chart),
        "type": type(chart).__name__,
        "table": {name: column.tolist() for name, column in chart.table.items()},
    }
    if isinstance(chart, SeriesChart):
        description["colors"] = ORDINAL_COLORS if description.get("is_ordinal") else COLORS
        description["baseline_styles"] = BASELINE_STYLES
    if isinstance(chart, HeatMap):
        description["limits"] = chart.get_limits()
        description["categories"] = {"x": chart.get_categories(chart.x), "y": chart.get_categories(chart.y)}
    return embed_json(description)
