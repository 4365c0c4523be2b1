"""The sections of a run's page for covariates and subgroups."""

import pandas as pd

from probing.analysis.layers import ADJUSTED_SCORE
from probing.reporting.figures.charts import DotChart, LineChart, ReportFigure
from probing.reporting.figures.run_figures import build_metric_series
from probing.reporting.html.components import Cell, PageSection, Table
from probing.reporting.text.formatting import truncate_label
from probing.runs.record import Run

_MAX_CHARTED_VALUES = 20  # For each column. The table lists all values.


def build_covariate_section(run: Run) -> PageSection | None:
    if run.baselines.covariates is None:
        return None
    curves = [build_metric_series(run, "Probe", run.metric), build_metric_series(run, "Adjusted score", ADJUSTED_SCORE)]
    chart = LineChart(
        table=pd.concat(curves, ignore_index=True),
        y_title=run.metric_title,
        baselines={"Chance": run.chance, "Covariates": run.baselines.covariates},
        marked_points={"Best layer": run.best_layer},
    )
    names = truncate_label(", ".join(run.config.dataset.covariates), 80)
    caption = f"Test score by layer, before and after erasing {names}. Bands are 95% intervals."
    return PageSection("Covariates", [ReportFigure("covariates", caption, [chart], column_count=1)])


def build_subgroup_section(run: Run) -> PageSection | None:
    if run.subgroups is None:
        return None
    names = {run.metric: "score", f"{run.metric}_low": "low", f"{run.metric}_high": "high"}
    table = run.subgroups[["column", "value", "layer", "rows", "chance", *names]].rename(columns=names)
    best = table[table["layer"] == run.best_layer]
    charts = []
    for column, rows in best.groupby("column", sort=False):
        charts.append(
            DotChart(
                table=rows.nlargest(_MAX_CHARTED_VALUES, "rows").sort_index().drop(columns=["column", "layer"]),
                y="value",
                x_title=run.metric_title,
                title=truncate_label(column, 40),
                details=["rows", "chance"],
            )
        )
    caption = f"Test score at the best layer, with 95% intervals, for up to {_MAX_CHARTED_VALUES} values per column."
    table_rows: list[dict[str, Cell | str]] = [
        {
            "Column": truncate_label(row["column"], 40),
            "Value": truncate_label(row["value"], 40),
            "Test rows": Cell.from_number(row["rows"], format_spec=",.0f"),
            run.metric_title: Cell.from_number(row["score"], (row["low"], row["high"])),
            "Chance": Cell.from_number(row["chance"]),
        }
        for row in best.to_dict("records")
    ]
    links = {"All layers and metrics": "subgroups.csv"}
    return PageSection(
        "Subgroups",
        [
            ReportFigure("subgroups", caption, charts),
            Table("subgroups", table_rows, "Scores at the best layer.", links=links),
        ],
    )
