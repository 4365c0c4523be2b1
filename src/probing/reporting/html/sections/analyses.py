"""The sections of a run's page for the causal curve, transfer, the learning curve and the monitoring metrics."""

import numpy as np
import pandas as pd

from probing.analysis.metrics import get_metric_title
from probing.analysis.monitor_metrics import compute_calibration_curve, compute_precision_recall_curve
from probing.reporting.figures.charts import LineChart, ReportFigure
from probing.reporting.figures.run_figures import (
    POSITION_NAMES,
    POSITION_STYLES,
    build_effect_chart,
    build_metric_series,
    build_series,
)
from probing.reporting.html.components import Cell, PageSection, Table
from probing.reporting.text.class_names import get_class_names
from probing.reporting.text.formatting import truncate_label
from probing.runs.record import Run

_MONITOR_METRICS = ("average_precision", "recall_at_1pct_fpr", "calibration_error")
_MAX_PRECISION_POINTS = 500


def build_causal_section(run: Run) -> PageSection | None:
    if not run.causal:
        return None
    curves = [
        build_series(POSITION_NAMES[position], run.probes.layers, curve.auc)
        for position, curve in run.causal.positions.items()
    ]
    auc_chart = LineChart(
        table=pd.concat(curves, ignore_index=True),
        y_title="AUC of the direction",
        styles=POSITION_STYLES,
        baselines={"Chance": 0.5},
    )
    caption = (
        f"In {run.causal.rows:,} test rows, one activation is steered along the mean-difference direction. "
        "A small effect does not show that the model lacks the concept."
    )
    return PageSection(
        "Causal effect", [ReportFigure("causal", caption, [build_effect_chart(run, run.causal), auc_chart])]
    )


def build_transfer_section(run: Run) -> PageSection | None:
    if not run.transfer:
        return None
    curves = [build_metric_series(run, "Test set", run.metric)]
    curves += [
        build_series(result.dataset, run.probes.layers, result.scores, result.intervals) for result in run.transfer
    ]
    chart = LineChart(
        table=pd.concat(curves, ignore_index=True),
        y_title=run.metric_title,
        marked_points={"Best layer": run.best_layer},
    )
    caption = "The same probes on other datasets, excluding texts and groups that are in the training set."
    return PageSection("Transfer", [ReportFigure("transfer", caption, [chart], column_count=1)])


def build_learning_section(run: Run) -> PageSection | None:
    if not run.learning_curve:
        return None
    layers, curve = run.probes.layers, run.learning_curve
    compression_chart = LineChart(
        table=pd.DataFrame({"layer": layers, "compression": [layer.compression for layer in run.layers]}),
        y="compression",
        y_title="Compression",
        baselines={"No compression": 1},
    )
    curves = [
        pd.DataFrame(
            {"series": f"Layer {layer}", "training_rows": curve.rows, "score": curve.scores[layers.index(layer)]}
        )
        for layer in dict.fromkeys([run.best_layer, layers[0], layers[-1]])
    ]
    score_chart = LineChart(
        table=pd.concat(curves, ignore_index=True),
        x="training_rows",
        x_title="Training rows",
        y_title=run.metric_title,
        log_x=True,
        baselines={"Chance": run.chance},
    )
    caption = "The online code's compression, and the learning curves of the best, first and last layers."
    return PageSection("Description length", [ReportFigure("learning", caption, [compression_chart, score_chart])])


def build_monitoring_section(run: Run) -> PageSection | None:
    if len(run.dataset.classes) != 2:
        return None
    is_positive = (run.predictions["label"] == run.dataset.classes[1]).to_numpy()
    probabilities = run.predictions["probability"].to_numpy()
    recalls, precisions = compute_precision_recall_curve(is_positive, probabilities)
    indices = np.linspace(0, len(recalls) - 1, min(len(recalls), _MAX_PRECISION_POINTS)).round().astype(int)
    precision_chart = LineChart(
        table=pd.DataFrame({"recall": recalls[indices], "precision": precisions[indices]}),
        x="recall",
        y="precision",
        x_title="Recall",
        y_title="Precision",
        x_format=".3f",
        y_limits=(-0.02, 1.02),
        is_step=True,
        baselines={"Chance": is_positive.mean()},
    )
    bins = dict(zip(("probability", "frequency", "rows"), compute_calibration_curve(is_positive, probabilities)))
    diagonal = {"series": "Perfect calibration", "probability": [0.0, 1.0], "frequency": [0.0, 1.0]}
    calibration_chart = LineChart(
        table=pd.concat([pd.DataFrame({"series": "Probe", **bins}), pd.DataFrame(diagonal)], ignore_index=True),
        x="probability",
        y="frequency",
        x_title="Predicted probability",
        y_title="Observed frequency",
        x_format=".3f",
        references=["Perfect calibration"],
        details=["rows"],
    )
    best = run.layers[run.probes.layers.index(run.best_layer)]
    rows: list[dict[str, Cell | str]] = [
        {
            "Metric": get_metric_title(name),
            "Value": "too few test rows"
            if np.isnan(best.scores[name])
            else Cell.from_number(best.scores[name], best.intervals.get(name)),
        }
        for name in _MONITOR_METRICS
        if name in best.scores
    ]
    layer = "each fold's selected layer" if run.config.split == "kfold" else "the best layer"
    caption = f"Precision-recall and reliability curves for “{truncate_label(get_class_names(run)[1], 24)}” at {layer}."
    figure = ReportFigure("monitoring", caption, [precision_chart, calibration_chart])
    tables = [Table("monitoring", rows, "Scores at the best layer, with 95% intervals.")] if rows else []
    return PageSection("Detection and calibration", [figure, *tables])
