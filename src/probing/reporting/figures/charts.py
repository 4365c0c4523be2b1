"""Chart descriptions, from which a page's interactive charts, the exported figures and their CSV files are produced.

A chart is a tidy table and options that name its columns. If the table has the columns `low` and `high`, they are each
value's interval. Formats are those that Python and d3-format share, such as ".3f", ".0%" and ",.0f".
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd


@dataclass(frozen=True, kw_only=True)
class Chart:
    """The options of every kind of chart. If `x` or `y` is "layer", activating a value selects its layer."""

    table: pd.DataFrame
    x: str = "layer"
    y: str = "score"
    x_title: str = "Layer"
    y_title: str
    title: str = ""
    value_format: str = ".3f"
    details: Sequence[str] = ()  # Additional columns for the tooltip.
    # If set, `table` has rows for every layer. The page shows those of the selected layer, which is initially this one.
    layer: int | None = None

    @property
    def has_intervals(self) -> bool:
        return "low" in self.table

    @property
    def labels(self) -> list[str]:
        """The texts that the chart displays and that the glossary can define."""
        return [self.title, self.y_title, self.x_title]

    def to_table(self) -> pd.DataFrame:
        """Return everything that the chart displays as one table."""
        return self.table


@dataclass(frozen=True, kw_only=True)
class SeriesChart(Chart):
    """A chart whose rows are colored by the column `series`, if the table has it."""

    styles: Mapping[str, int] = field(default_factory=dict)  # Palette indices. The default is the order of appearance.
    baselines: Mapping[str, float] = field(default_factory=dict)  # Reference values, drawn as dashed lines.

    @property
    def labels(self) -> list[str]:
        return [*super().labels, *self.baselines]

    def split_series(self) -> list[tuple[str, int, pd.DataFrame]]:
        """Return the name, the palette index and the rows of each series, in order of appearance."""
        groups = self.table.groupby("series", sort=False) if "series" in self.table else [("", self.table)]
        return [(str(name), self.styles.get(name, index), rows) for index, (name, rows) in enumerate(groups)]


@dataclass(frozen=True, kw_only=True)
class LineChart(SeriesChart):
    """Curves with interval bands. A series that has intervals but no values is drawn as a gray band.

    If column `x` has strings, they are spaced evenly in order of appearance.
    """

    x_format: str = ",.0f"
    log_x: bool = False
    is_step: bool = False  # If true, each value extends back to the previous `x`.
    y_limits: tuple[float, float] | None = None
    references: Sequence[str] = ()  # The series that are drawn thin and without markers, such as a control.
    marked_lines: Mapping[str, float] = field(default_factory=dict)  # Values of `x`, drawn as vertical lines.
    marked_points: Mapping[str, float] = field(default_factory=dict)  # Values of `x`, marked on the first curve.

    @property
    def labels(self) -> list[str]:
        bands = [name for name, _, rows in self.split_series() if rows[self.y].isna().all()]
        return [*super().labels, *self.references, *bands, *self.marked_lines, *self.marked_points]

    def to_table(self) -> pd.DataFrame:
        marks = {**self.marked_lines, **self.marked_points}
        return _append_annotations(self.table, baseline=(self.y, self.baselines), mark=(self.x, marks))


@dataclass(frozen=True, kw_only=True)
class DotChart(SeriesChart):
    """One row for each category in column `y`, with a dot at value `x` and a bar for its interval."""

    x: str = "score"
    y: str = "name"
    y_title: str = ""
    x_limits: tuple[float, float] | None = None

    def to_table(self) -> pd.DataFrame:
        return _append_annotations(self.table, baseline=(self.x, self.baselines))


@dataclass(frozen=True, kw_only=True)
class ScatterChart(SeriesChart):
    """One point for each row. `styles` should list every series, because it also orders the legend."""

    value_format: str = ".3g"
    is_ordinal: bool = False  # If true, the series are ordered bins, and get a sequential palette.
    exports_all_layers: bool = False  # If true, the exported figure is a grid of all layers instead of only `layer`.


@dataclass(frozen=True, kw_only=True)
class HeatMap(Chart):
    """One cell for each pair of `x` and `y`. Cells are dotted where the optional Boolean column `marked` is true.

    Numbers on an axis are sorted, and strings are in order of appearance.
    """

    value: str = "score"
    value_title: str
    limits: tuple[float, float] | None = None  # The ends of the color scale. The default is the range of the values.
    scheme: str = "viridis"  # A color scheme that matplotlib and Plot share, such as "Blues" or "RdBu".
    mark_title: str = ""  # What `marked` means.
    text: str | None = None  # A column to print in the cells, if they are large enough.

    @property
    def labels(self) -> list[str]:
        return [*super().labels, self.value_title, self.mark_title]

    def get_categories(self, column: str) -> list:
        """Return the distinct values of `column`, in the order of their axis."""
        values = self.table[column].unique().tolist()
        return sorted(values) if pd.api.types.is_numeric_dtype(self.table[column]) else values

    def get_limits(self) -> tuple[float, float]:
        """Return the values at the two ends of the color scale."""
        values = self.table[self.value].dropna()
        return self.limits or ((float(values.min()), float(values.max())) if len(values) else (0, 1))


@dataclass(frozen=True)
class ReportFigure:
    """Charts with one caption, which are exported as figures/`name`.png, .pdf and .csv."""

    name: str
    caption: str
    charts: Sequence[Chart]
    column_count: int = 2  # The maximum number of charts in a row. A page uses fewer on a narrow screen.
    title: str = ""  # Only for the exported figure, which has no page around it.

    def to_table(self) -> pd.DataFrame:
        """Return the charts' data. If there are several charts, the column `panel` identifies each."""
        if len(self.charts) == 1:
            return self.charts[0].to_table()
        tables = [chart.to_table().convert_dtypes() for chart in self.charts]
        panels = [": ".join(filter(None, [chart.title, chart.y_title or chart.x_title])) for chart in self.charts]
        return pd.concat(tables, keys=panels, names=["panel"]).reset_index("panel").reset_index(drop=True)


def _append_annotations(table: pd.DataFrame, **annotations: tuple[str, Mapping[str, float]]) -> pd.DataFrame:
    """Append a row for each named value. Each keyword is a value of the new column `kind`, with its target column."""
    tables = [table.assign(kind="data")] + [
        pd.DataFrame({"kind": kind, "series": list(values), column: list(values.values())})
        for kind, (column, values) in annotations.items()
        if values
    ]
    # Nullable types keep a column of layers integral although baselines have no layer.
    return pd.concat([part.convert_dtypes() for part in tables], ignore_index=True)
