"""The sections of a run's page with the results beyond the key numbers, and every metric at every layer."""

import numpy as np
import pandas as pd

from probing.analysis.depth.published import find_published_result
from probing.analysis.metrics import get_metric_title
from probing.reporting.figures.charts import LineChart, ReportFigure
from probing.reporting.figures.run_figures import (
    build_metric_series,
    build_series,
    get_defined_metrics,
    get_run_metric_title,
)
from probing.reporting.html.components import Cell, PageSection, Table
from probing.reporting.html.sections.overview import select_key_rows
from probing.reporting.text.formatting import format_number
from probing.reporting.text.summary_table import build_summary_rows
from probing.runs.record import Run

_TABLE_METRICS = ("accuracy", "balanced_accuracy", "f1", "auc", "r2", "spearman")
_PLOTTED_METRICS = ("f1", "auc", "r2", "spearman")


def build_results_section(run: Run) -> PageSection | None:
    key_rows = select_key_rows(run)
    rows: list[dict[str, Cell | str]] = [
        {"Result": row.name, "Value": Cell(row.value, row.interval), **({"Note": row.note} if row.note else {})}
        for row in build_summary_rows(run)
        if row not in key_rows
    ]
    return PageSection("Further results", [Table("results", rows)]) if rows else None


def build_published_section(run: Run) -> PageSection | None:
    published, settling_point = find_published_result(run.config, run.metric), run.points.settling_point
    if not published:
        return None
    entries = [
        ("Highest accuracy", run.get_scores(run.metric).max(), published.peak_accuracy, ".3f"),
        ("Settling depth", settling_point.depth if settling_point else None, published.plotted_converging_depth, ".0%"),
    ]
    rows = [
        {"Result": name, "This run": format_number(value, spec), "Published": format_number(reference, spec)}
        for name, value, reference, spec in entries
    ]
    caption = "The settling depth counts layers from 1, as the paper's figures do."
    return PageSection("Published result", [Table("published", rows, caption)])


def build_layer_scores_section(run: Run) -> PageSection:
    metrics = [name for name in get_defined_metrics(run) if name == run.metric or name in _TABLE_METRICS]
    rows = [
        {
            "Layer": Cell.from_number(layer.layer, format_spec="d"),
            **{
                get_run_metric_title(run, name): Cell.from_number(layer.scores[name], layer.intervals.get(name))
                for name in metrics
            },
            "Control": Cell.from_number(layer.controls[run.metric]),
            "Selectivity": Cell.from_number(layer.selectivity, format_spec="+.3f"),
            "Regularization C": Cell.from_number(layer.C, format_spec="g"),
        }
        for layer in run.layers
    ]
    caption = "Test scores with 95% intervals. The best layer is shaded."
    table = Table("layers", rows, caption, run.probes.layers.index(run.best_layer), {"Data": "layers.csv"})
    charts = [chart for chart in (_build_metrics_chart(run), _build_variation_chart(run)) if chart]
    figures = [ReportFigure("metrics", "Test scores by layer.", charts)] if charts else []
    return PageSection("All metrics", [*figures, table])


def _build_metrics_chart(run: Run) -> LineChart | None:
    metrics = [name for name in get_defined_metrics(run)[1:] if name in _PLOTTED_METRICS]
    curves = [build_metric_series(run, get_metric_title(name), name) for name in metrics]
    return LineChart(table=pd.concat(curves, ignore_index=True), y_title="Score") if curves else None


def _build_variation_chart(run: Run) -> LineChart | None:
    layers, rates, config = run.probes.layers, np.array([layer.variation_rate for layer in run.layers]), run.config
    if np.isnan(rates).all():
        return None
    tolerance = [(1 - config.points.converge, 1 + config.points.converge)] * len(layers)
    curves = [
        build_series("Variation rate", layers, rates),
        build_series("Convergence tolerance", layers, np.nan, tolerance),
    ]
    return LineChart(
        table=pd.concat(curves, ignore_index=True),
        y_title="Variation rate",
        styles={"Variation rate": 2},
        baselines={"Jump threshold": config.points.jump},
    )
