"""The charts of a run's scores by layer, and the figure that `Result.plot` returns."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from probing.analysis.depth.published import find_published_result
from probing.analysis.metrics import get_metric_title
from probing.interventions.effects import CausalResult
from probing.interventions.erasure.result import ErasureResult
from probing.reporting.figures.charts import LineChart, ReportFigure
from probing.reporting.figures.drawing import plot_figure, plot_on_axes
from probing.reporting.text.summary import format_run_title
from probing.runs.record import RunSummary
from probing.runtime.errors import ProbingError

POSITION_NAMES = {"text_last": "Text's last token", "last": "Question's last token"}
POSITION_STYLES = dict(zip(POSITION_NAMES.values(), (2, 4)))  # These differ from those of the probe and the control.
_REFERENCE_STYLES = {"Shuffled-label control": 1, "Control task": 1, "Untrained model": 3, "Published": 5}


def plot_run(run: RunSummary, axes: Axes | None, metric: str | None) -> Figure:
    """Plot `metric` by layer on `axes`, or else in a new figure, which also has any causal or erasure curve."""
    metrics = get_defined_metrics(run)
    if metric is not None and metric not in metrics:
        raise ProbingError(f"metric={metric!r} is not a score of this run. Use one of {', '.join(metrics)}.")
    chart = build_score_chart(run, metric or run.metric)
    if axes is not None:
        if not isinstance(axes, Axes):
            raise ProbingError(f"ax must be one matplotlib Axes, got {type(axes).__name__}.")
        return plot_on_axes(axes, chart)
    charts = [chart, build_effect_chart(run, run.causal)] if run.causal else [chart]
    charts += [build_erasure_chart(run, run.erasure)] if run.erasure else []
    return plot_figure(ReportFigure("curve", "", charts, column_count=1, title=format_run_title(run)))


def get_defined_metrics(run: RunSummary) -> list[str]:
    """Return the names of the metrics that have a value in any layer, starting with the main metric."""
    names = dict.fromkeys([run.metric, *run.layers[0].scores])
    return [name for name in names if name == run.metric or not np.isnan(run.get_scores(name)).all()]


def get_run_metric_title(run: RunSummary, metric: str) -> str:
    """Return the title of `metric`, which names the target scale if it is the main metric."""
    return run.metric_title if metric == run.metric else get_metric_title(metric)


def build_series(
    name: str, layers: Sequence[float], scores: ArrayLike, intervals: ArrayLike | None = None
) -> pd.DataFrame:
    """Build the rows of one curve of a `LineChart` from `scores` [layers] and `intervals` [layers, 2]."""
    table = pd.DataFrame({"series": name, "layer": layers, "score": scores})
    return table if intervals is None else table.assign(**dict(zip(("low", "high"), np.asarray(intervals, float).T)))


def build_metric_series(run: RunSummary, name: str, metric: str) -> pd.DataFrame:
    """Build the curve of the probes' scores in `metric`, with its intervals."""
    return build_series(name, [layer.layer for layer in run.layers], run.get_scores(metric), run.get_intervals(metric))


def get_baseline_scores(run: RunSummary) -> dict[str, float]:
    """Return the main metric's baselines that do not depend on the layer, by name."""
    scores = {
        "Chance": run.chance,
        "Bag of words": run.baselines.bag_of_words,
        "Text length": run.baselines.length,
        "Word identity": run.baselines.word_identity,
        "Log-probability": run.baselines.log_probability,
        "Zero-shot": run.baselines.zero_shot,
    }
    return {name: score for name, score in scores.items() if score is not None and not np.isnan(score)}


def build_score_chart(run: RunSummary, metric: str) -> LineChart:
    """Build the chart of `metric` by layer. Baselines and depth estimates exist only for the main metric."""
    layers, is_main = [layer.layer for layer in run.layers], metric == run.metric
    curves = [build_metric_series(run, "Probe", metric)]
    if metric in run.layers[0].controls:
        name = "Control task" if run.dataset.sentences else "Shuffled-label control"
        curves.append(build_series(name, layers, [layer.controls[metric] for layer in run.layers]))
    if is_main and run.baselines.untrained:
        curves.append(build_series("Untrained model", layers, run.baselines.untrained))
    if is_main and (published := find_published_result(run.config, metric)) and published.accuracy:
        rescaled_layers = np.arange(len(published.accuracy)) * run.model.layers / len(published.accuracy)
        curves.append(build_series("Published", rescaled_layers.tolist(), published.accuracy))

    marks = {
        name.replace("_", " ").capitalize(): estimate.layer
        for name, estimate in run.points.to_dict().items()
        if is_main and estimate and not estimate.censored
    }
    marked_lines = {"Concept depth": marks.pop("Concept depth")} if "Concept depth" in marks else {}
    table = pd.concat(curves, ignore_index=True)
    return LineChart(
        table=table,
        y_title=get_run_metric_title(run, metric),
        styles=_REFERENCE_STYLES,
        references=[name for name in table["series"].unique() if name in _REFERENCE_STYLES],
        baselines=get_baseline_scores(run) if is_main else {},
        marked_lines=marked_lines,
        marked_points={"Best layer": run.best_layer, **marks},
    )


def build_erasure_chart(run: RunSummary, erasure: ErasureResult) -> LineChart:
    """Build the chart of the loss increase by layer, with the control band."""
    layers = [layer.layer for layer in run.layers]
    curves = [
        build_series("Concept erased", layers, erasure.loss_increase, erasure.loss_increase_interval),
        build_series("Shuffled labels erased", layers, np.nan, erasure.control_band),
    ]
    return LineChart(table=pd.concat(curves, ignore_index=True), y_title="Loss increase")


def build_effect_chart(run: RunSummary, causal: CausalResult) -> LineChart:
    """Build the chart of the causal effect by layer at each position, with the null band of all positions."""
    layers = [layer.layer for layer in run.layers]
    curves = [
        build_series(POSITION_NAMES[position], layers, curve.effect, curve.effect_interval)
        for position, curve in causal.positions.items()
    ]
    null_bands = np.array([curve.null_band for curve in causal.positions.values()])  # [positions, layers, 2]
    null_band = np.stack([null_bands[..., 0].min(0), null_bands[..., 1].max(0)], 1)
    return LineChart(
        table=pd.concat([*curves, build_series("Random directions", layers, np.nan, null_band)], ignore_index=True),
        y_title="Causal effect",
        styles=POSITION_STYLES,
        marked_lines={"Use depth": causal.use_depth.layer} if causal.use_depth else {},
    )
