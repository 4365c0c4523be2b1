"""Drawing of chart descriptions with matplotlib."""

import math
import textwrap
from collections.abc import Mapping
from functools import partial
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from probing.reporting.figures.charts import Chart, DotChart, HeatMap, LineChart, ReportFigure, ScatterChart
from probing.reporting.figures.fonts import format_figure_label
from probing.reporting.figures.style import (
    BASELINE_STYLES,
    COLORS,
    GRAY,
    MARKERS,
    ORDINAL_COLORS,
    get_line_style,
    with_style,
)

type Legend = dict[str, Artist]

_MAX_LEGEND_ENTRIES = 18
_MAX_MARKED_POINTS = 100  # A curve with more points has no markers.
_MAX_CELLS_WITH_TEXT = 100
_INNER_LEGEND_OPTIONS = {"fontsize": 7, "frameon": True}
_POINT_MARKERS = "*^sD"  # For each successive marked point.


@with_style
def plot_figure(report_figure: ReportFigure) -> Figure:
    """Draw the charts of `report_figure` in a grid, with one legend if a chart has all of the entries."""
    charts = report_figure.charts
    column_count = min(report_figure.column_count, len(charts))
    row_count = math.ceil(len(charts) / column_count)
    row_height = max(_get_height(chart, column_count) for chart in charts)
    width = max(7.2, 3.1 * column_count) if column_count > 1 else max(map(_get_width, charts))
    figure = Figure((width, row_height * row_count), layout="constrained")
    all_axes = [figure.add_subplot(row_count, column_count, index + 1) for index in range(len(charts))]
    legends = list(map(draw_chart, all_axes, charts))
    if report_figure.title:
        all_axes[0].set_title(format_figure_label(report_figure.title, 64), loc="left")
    largest_legend = max(legends, key=len)
    has_shared_legend = column_count > 1 and all(legend.keys() <= largest_legend.keys() for legend in legends)
    axes_options = _INNER_LEGEND_OPTIONS if column_count > 1 else {"loc": "center left", "bbox_to_anchor": (1.01, 0.5)}
    figure_legend: Legend = {}
    for axes, chart, legend in zip(all_axes, charts, legends):
        if has_shared_legend or isinstance(chart, HeatMap):  # A heat map has no free area inside or beside it.
            figure_legend |= legend
        else:
            add_legend(axes, legend, **axes_options)
    entry_width = min(44, max(map(len, figure_legend), default=0)) + 8  # In characters, of which 12 fit in an inch.
    add_legend(figure, figure_legend, loc="outside lower center", ncols=int(figure.get_figwidth() * 12 // entry_width))
    return figure


def plot_on_axes(axes: Axes, chart: Chart) -> Figure:
    """Draw `chart` and its legend on a caller's `axes`, with the caller's rcParams, and return their figure."""
    add_legend(axes, draw_chart(axes, chart), **_INNER_LEGEND_OPTIONS)
    figure = axes.get_figure(root=True)
    assert figure is not None
    return figure


def draw_chart(axes: Axes, chart: Chart) -> Legend:
    """Draw `chart` on `axes`, and return its legend entries."""
    axes.set(xlabel=chart.x_title, ylabel=chart.y_title)
    if chart.title:
        is_single_layer = chart.layer is not None and not (isinstance(chart, ScatterChart) and chart.exports_all_layers)
        title = f"{chart.title}, layer {chart.layer}" if is_single_layer else chart.title
        axes.set_title(textwrap.fill(format_figure_label(title, 110), 44), loc="left")
    match chart:
        case LineChart():
            return _draw_lines(axes, chart)
        case DotChart():
            return _draw_dots(axes, chart)
        case HeatMap():
            return _draw_heat_map(axes, chart)
        case ScatterChart():
            return _draw_scatter(axes, chart)
    raise TypeError(f"Unsupported chart type: {type(chart).__name__}.")


def add_legend(parent: Axes | Figure, legend: Legend, **options: object) -> None:
    """Add the named entries of `legend` to `parent`. `options` are those of matplotlib's `legend`."""
    names = [name for name in legend if name][:_MAX_LEGEND_ENTRIES]
    if names:
        labels = [format_figure_label(name, 44) for name in names]
        parent.legend([legend[name] for name in names], labels, **options)  # type: ignore[call-overload]


def _get_width(chart: Chart) -> float:
    """Return the width of a figure that has only `chart`, in inches."""
    return min(3.2 + 0.5 * chart.table[chart.x].nunique(), 7.2) if isinstance(chart, HeatMap) else 7.2


def _get_height(chart: Chart, column_count: int) -> float:
    """Return the height of `chart`, in inches."""
    match chart:
        case HeatMap():
            return min(2 + 0.22 * chart.table[chart.y].nunique(), 6)
        case DotChart():
            return 1.2 + 0.2 * len(chart.table)
        case ScatterChart(exports_all_layers=True):
            row_count, grid_column_count = _get_grid_shape(chart.table["layer"].nunique())
            return min(6 / grid_column_count, 2.6) * row_count + 0.5
    return 3.5 if column_count == 1 else 2.8


def _select_rows(chart: Chart, rows: pd.DataFrame) -> pd.DataFrame:
    return rows if chart.layer is None else rows[rows["layer"] == chart.layer]


def _draw_lines(axes: Axes, chart: LineChart) -> Legend:
    legend: Legend = {}
    series = [(name, index, _select_rows(chart, rows)) for name, index, rows in chart.split_series()]
    for name, style_index, rows in series:
        x, y, style = rows[chart.x].tolist(), rows[chart.y].to_numpy(float), get_line_style(style_index)
        bounds = rows[["low", "high"]].to_numpy(float).T if chart.has_intervals else np.array([np.nan])
        if np.isnan(y).all() and chart.has_intervals:
            legend[name] = axes.fill_between(x, *bounds, color=GRAY, alpha=0.3, linewidth=0.5, label=name)
            continue
        is_reference = name in chart.references
        if is_reference or chart.is_step or len(x) > _MAX_MARKED_POINTS:
            style["marker"] = ""
        (line,) = axes.plot(x, y, label=name, linewidth=1 if is_reference else 1.5, markersize=3, **style)
        line.set_drawstyle("steps-pre" if chart.is_step else "default")
        legend[name] = line
        if not np.isnan(bounds).all():
            axes.fill_between(x, *bounds, color=style["color"], alpha=0.18, linewidth=0 if len(x) > 1 else 4)
    legend |= _draw_baselines(axes, chart.baselines, is_vertical=False)
    for (name, value), linestyle in zip(chart.marked_lines.items(), cycle(["-", "--", ":"])):
        label = f"{name}: {value:{chart.x_format}}"
        legend[label] = axes.axvline(value, color="black", linewidth=0.9, linestyle=linestyle, label=label)
    for (name, value), marker in zip(chart.marked_points.items(), cycle(_POINT_MARKERS)):
        label, rows = f"{name}: {value:{chart.x_format}}", series[0][2]
        score = rows.loc[rows[chart.x] == value, chart.y].iloc[0]
        (legend[label],) = axes.plot(value, score, marker, color="black", fillstyle="none", markersize=9, label=label)
    _configure_line_axes(axes, chart)
    return legend


def _configure_line_axes(axes: Axes, chart: LineChart) -> None:
    x_values = chart.table[chart.x]
    if chart.log_x or not pd.api.types.is_numeric_dtype(x_values):
        ticks = x_values.unique().tolist()
        ticks = ticks[:: -math.ceil(len(ticks) / 6)]
        if chart.log_x:
            axes.set_xscale("log")
            axes.minorticks_off()
        axes.set_xticks(ticks, [format(tick, chart.x_format) if chart.log_x else tick for tick in ticks])
    elif chart.x_format.endswith("%"):
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    elif pd.api.types.is_integer_dtype(x_values):
        axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    if chart.value_format.endswith("%"):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if chart.y_limits:
        axes.set_ylim(chart.y_limits)


def _draw_baselines(axes: Axes, baselines: Mapping[str, float], is_vertical: bool) -> Legend:
    draw_line = axes.axvline if is_vertical else axes.axhline
    return {
        name: draw_line(value, color=color, linestyle=(0, dashes), linewidth=1.1, label=name)
        for (name, value), (color, dashes) in zip(baselines.items(), cycle(BASELINE_STYLES))
    }


def _draw_dots(axes: Axes, chart: DotChart) -> Legend:
    legend: Legend = {}
    categories, series = chart.table[chart.y].unique().tolist(), chart.split_series()
    for index, (name, style_index, all_rows) in enumerate(series):
        rows, style = _select_rows(chart, all_rows), get_line_style(style_index)
        y = np.array([categories.index(value) for value in rows[chart.y]]) + 0.8 * ((index + 0.5) / len(series) - 0.5)
        (legend[name],) = axes.plot(rows[chart.x], y, style["marker"], color=style["color"], markersize=4.5)
        if chart.has_intervals:
            axes.hlines(y, rows["low"], rows["high"], color=style["color"], linewidth=1.2)
    axes.set_yticks(range(len(categories)), [format_figure_label(category, 32) for category in categories])
    axes.set_ylim(len(categories) - 0.5, -0.5)
    if chart.x_limits:
        axes.set_xlim(chart.x_limits)
    if chart.value_format.endswith("%"):
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return legend | _draw_baselines(axes, chart.baselines, is_vertical=True)


def _draw_heat_map(axes: Axes, chart: HeatMap) -> Legend:
    rows, (low, high) = _select_rows(chart, chart.table), chart.get_limits()
    x_categories, y_categories = chart.get_categories(chart.x), chart.get_categories(chart.y)
    x, y = pd.Index(x_categories).get_indexer(rows[chart.x]), pd.Index(y_categories).get_indexer(rows[chart.y])
    values = np.full((len(y_categories), len(x_categories)), np.nan)
    values[y, x] = rows[chart.value]
    image = axes.imshow(values, cmap=chart.scheme, vmin=low, vmax=high, aspect="auto", interpolation="none")
    tick_format = PercentFormatter(1) if chart.value_format.endswith("%") else None
    axes.figure.colorbar(image, ax=axes, label=chart.value_title, format=tick_format, aspect=14, pad=0.02)
    for axis, categories in ((axes.xaxis, x_categories), (axes.yaxis, y_categories)):
        stride = math.ceil(len(categories) / 20)
        labels = [format_figure_label(category, 24) for category in categories[::stride]]
        axis.set_ticks(range(0, len(categories), stride), labels)
        if axis is axes.xaxis and sum(map(len, labels)) > 50:
            axes.tick_params("x", labelrotation=90)
    if chart.text and values.size <= _MAX_CELLS_WITH_TEXT:
        is_dark = image.to_rgba(values[y, x])[:, :3].mean(1) < 0.5
        for column, row, text, color in zip(x, y, rows[chart.text], np.where(is_dark, "white", "black")):
            axes.text(column, row, str(text), ha="center", va="center", color=color)
    if "marked" not in rows:
        return {}
    is_marked = rows["marked"].to_numpy(bool)
    return {chart.mark_title: axes.plot(x[is_marked], y[is_marked], "o", color="white", markeredgecolor="black")[0]}


def _get_grid_shape(layer_count: int) -> tuple[int, int]:
    column_count = min(layer_count, 6 if layer_count <= 36 else 8)
    return math.ceil(layer_count / column_count), column_count


def _draw_scatter(axes: Axes, chart: ScatterChart) -> Legend:
    rows = chart.table if chart.exports_all_layers else _select_rows(chart, chart.table)
    points = _draw_layer_grid(axes, chart) if chart.exports_all_layers else rows[[chart.x, chart.y]].to_numpy()
    codes, names = pd.factorize(rows["series"]) if "series" in rows else (np.zeros(len(rows), int), [""])
    colors, marker_size = ORDINAL_COLORS if chart.is_ordinal else COLORS, 1.8 if len(rows) > 3000 else 3.5
    legend: Legend = {}
    for code, name in enumerate(names):
        index = chart.styles.get(name, code)
        color, marker = colors[index % len(colors)], MARKERS[index // len(colors) % len(MARKERS)]
        draw_points = partial(axes.plot, color=color, marker=marker, linestyle="none", markeredgewidth=0)
        # Draw each series in four interleaved passes, so that the last series does not occlude the others.
        for offset in range(4):
            draw_points(
                *points[codes == code][offset::4].T, markersize=marker_size, alpha=0.75, zorder=offset, rasterized=True
            )
        (legend[name],) = draw_points([], [], markersize=6)
    return {name: legend[name] for name in chart.styles or legend if name in legend}


def _draw_layer_grid(axes: Axes, chart: ScatterChart) -> np.ndarray:
    """Draw a grid with a cell for each layer, and return the coordinates [rows, 2] of the table's points in it.

    The cells share one `Axes`, because one `Axes` per layer takes ten times as long to draw.
    """
    indices, layers = pd.factorize(chart.table["layer"])
    row_count, column_count = _get_grid_shape(len(layers))
    origins = np.array([(index % column_count, -(index // column_count)) for index in range(len(layers))])
    for (x, y), layer in zip(origins, layers):
        axes.text(x + 0.05, y + 0.85, f"Layer {layer}", fontsize=7.5, color=GRAY)
    axes.vlines(range(column_count + 1), 1 - row_count, 1, color="#DDDDDD", linewidth=0.6)
    axes.hlines(range(1 - row_count, 2), 0, column_count, color="#DDDDDD", linewidth=0.6)
    axes.set(xticks=[], yticks=[], xlim=(0, column_count), ylim=(1 - row_count, 1))
    points = chart.table[[chart.x, chart.y]]
    low, high = (points.groupby(indices).quantile(quantile).to_numpy()[indices] for quantile in (0.005, 0.995))
    return origins[indices] + 0.08 + np.clip((points.to_numpy() - low) / (high - low + 1e-30), 0, 1) * (0.84, 0.72)
