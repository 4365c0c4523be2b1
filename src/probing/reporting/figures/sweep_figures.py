"""The descriptions of the figures that compare the runs of a sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from probing.reporting.figures.charts import Chart, DotChart, HeatMap, LineChart, ReportFigure
from probing.reporting.text.formatting import format_inline_metric
from probing.reporting.text.sweep_summary import format_run_labels
from probing.runs.record import Run
from probing.sweeps.cosines import rank_pairs_by_alignment
from probing.sweeps.sections import Panel, Section
from probing.sweeps.seed_groups import SeedGroup, group_by_key, partition_by_labels
from probing.sweeps.sweep import Sweep

_MAX_COSINE_PAIRS = 9
_MAX_SERIES_WITH_BANDS = 4  # More bands would obscure the curves.
_MIN_SCORE_RANGE = 0.05
_RANGE_NOTE = "95% intervals, or the range over seeds."
_LOSS_TITLES = {
    "cross_entropy": "Cross-entropy",
    "kl_divergence": "KL divergence",
    "mixed": "Cross-entropy or KL divergence",
}


def build_sweep_figures(sweep: Sweep) -> dict[str, ReportFigure]:
    """Return each figure that `sweep` has runs for, indexed by name, the most informative first."""
    _, *curve_sections = sweep.sections
    figures = [
        _build_position_figure(sweep),
        _build_checkpoint_figure(sweep),
        *map(_build_section_figure, curve_sections),
        _build_peak_figure(sweep.model_dataset_panels),
        _build_cosine_figure(sweep.cosines),
        _build_erasure_figure(sweep),
    ]
    return {figure.name: figure for figure in figures if figure.charts}


def select_main_figure(sweep: Sweep) -> ReportFigure:
    """Return the heat map of positions or training steps, or else the overlay of named runs or the first figure."""
    if sweep.names and not (sweep.position_grids or sweep.checkpoint_series):
        return build_overlay_figure(sweep, list(sweep.runs))
    return next(iter(build_sweep_figures(sweep).values()))


def build_overlay_figure(sweep: Sweep, job_names: Sequence[str]) -> ReportFigure:
    """Overlay the runs' curves, with a chart for each metric. The column `run_index` refers to `job_names`."""
    labels, charts = format_run_labels(sweep), []
    for items in group_by_key(enumerate(job_names), lambda item: sweep.runs[item[1]].metric_title):
        runs = [sweep.runs[job_name] for _, job_name in items]
        tables = [
            _build_curve_table(run).assign(series=labels[job_name], run_index=index)
            for run, (index, job_name) in zip(runs, items)
        ]
        groups = [group for group in sweep.groups if group.metric_title == runs[0].metric_title]
        charts.append(_build_curve_chart(pd.concat(tables), Panel("", groups), styles={}))
    return ReportFigure("runs", "The test score of each selected run.", charts, column_count=1)


def build_curve_table(runs: Mapping[str, Run]) -> pd.DataFrame:
    """Build the table of curves.csv: the main score of each run at each layer."""
    return pd.concat(_build_curve_table(run).assign(metric=run.metric, run=name) for name, run in runs.items())


def _build_curve_table(run: Run) -> pd.DataFrame:
    low, high = run.get_intervals(run.metric).T
    columns = {"layer": run.probes.layers, "score": run.get_scores(run.metric), "low": low, "high": high}
    return pd.DataFrame({**columns, "depth": [layer.depth for layer in run.layers]})


def _build_group_table(group: SeedGroup) -> pd.DataFrame:
    """Return the curve of a single run with its interval, or the mean curve of several seeds with their range."""
    table = _build_curve_table(group.first_run)
    low, high = group.score_range
    return table.assign(score=group.mean_scores, low=low, high=high) if len(group.runs) > 1 else table


def _build_curve_chart(
    table: pd.DataFrame, panel: Panel, styles: Mapping[str, int], y_limits: tuple[float, float] | None = None
) -> LineChart:
    """Plot `table` against the layer, or against the relative depth if the models of `panel` differ in layer count."""
    has_equal_layer_counts = len({group.first_run.model.layers for group in panel.groups}) == 1
    x, x_title, x_format = ("layer", "Layer", ",.0f") if has_equal_layer_counts else ("depth", "Depth", ".0%")
    return LineChart(
        table=table,
        title=panel.title,
        x=x,
        x_title=x_title,
        x_format=x_format,
        y_title=panel.groups[0].metric_title,
        y_limits=y_limits,
        styles=styles,
        baselines=_get_baselines(panel),
        details=() if has_equal_layer_counts else ["layer"],
    )


def _build_section_figure(section: Section) -> ReportFigure:
    """Plot a chart for each panel. A label has the same style in all of them."""
    styles: dict[str, int] = {}
    # The panels of a metric share their y limits. Otherwise autoscaling would magnify the noise of a flat curve.
    partitions = partition_by_labels(group for panel in section.panels for group in panel.groups)
    y_limits = {groups[0].metric_title: _compute_score_limits(groups) for groups in partitions}
    charts = []
    for panel in section.panels:
        tables = {group.name or group.labels[section.axis]: _build_group_table(group) for group in panel.groups}
        table = pd.concat(curve.assign(series=label) for label, curve in tables.items())
        if len(tables) > _MAX_SERIES_WITH_BANDS:
            table = table.drop(columns=["low", "high"])
        panel_styles = {label: styles.setdefault(label, len(styles)) for label in tables}
        charts.append(_build_curve_chart(table, panel, panel_styles, y_limits[panel.groups[0].metric_title]))
    caption = f"The runs of a chart differ only in their {section.axis}. Bands are {_RANGE_NOTE}"
    return ReportFigure(section.name, caption, charts, column_count=2 if len(charts) <= 4 else 3)


def _compute_score_limits(groups: Sequence[SeedGroup]) -> tuple[float, float]:
    """Return a range that contains the chance level, the scores and the intervals of all runs in `groups`."""
    runs = [run for group in groups for run in group.runs]
    values = np.concatenate(
        [[run.chance, *run.get_scores(run.metric), *run.get_intervals(run.metric).flat] for run in runs]
    )
    low, high = np.nanmin(values), np.nanmax(values)
    margin = 0.03 * max(high - low, _MIN_SCORE_RANGE)
    return low - margin, high + margin


def _build_position_figure(sweep: Sweep) -> ReportFigure:
    charts = [
        _build_heat_map(f"{title}: {site}", "position", positions, grid.groups)
        for title, grid in sweep.position_grids
        for site, positions in grid.sites.items()
    ]
    caption = "Each row is a run that extracts at another position. The color scale starts at chance."
    return ReportFigure("map", caption, charts, column_count=1)


def _build_checkpoint_figure(sweep: Sweep) -> ReportFigure:
    section = sweep.sections.checkpoints
    charts: list[Chart] = []
    for panel, series in zip(section.panels, sweep.checkpoint_series):
        peaks, depths = (table.assign(step=list(series)) for table in _build_error_bar_tables(panel.groups))
        charts += [
            _build_heat_map(panel.title, "step", series, panel.groups),
            LineChart(table=peaks, x="step", x_title="Step", y_title="Peak", baselines=_get_baselines(panel)),
            LineChart(
                table=depths, x="step", x_title="Step", y_title="Concept depth", value_format=".0%", y_limits=(0, 1)
            ),
        ]
    caption = f"Checkpoints in the order of their steps. The color scale starts at chance. Bands are {_RANGE_NOTE}"
    return ReportFigure(section.name, caption, charts, column_count=3)


def _build_heat_map(title: str, y: str, rows: Mapping[str, SeedGroup], scale_groups: list[SeedGroup]) -> HeatMap:
    """Plot a row of layer scores for each group. The color scale covers `scale_groups` from their chance level up."""
    tables = []
    for name, group in rows.items():
        table = _build_group_table(group)
        concept_layers = [estimate.layer for run in group.runs if (estimate := run.points.concept_depth)]
        tables.append(table.assign(**{y: name}, marked=table["layer"].isin(concept_layers)))
    chance_level = scale_groups[0].mean_chance_level
    scores = np.concatenate([group.mean_scores for group in scale_groups])  # Sites can differ in their layers.
    max_score = np.nanmax(scores, initial=chance_level + _MIN_SCORE_RANGE)
    return HeatMap(
        table=pd.concat(tables),
        title=title,
        y=y,
        y_title=y.capitalize(),
        value_title=scale_groups[0].metric_title,
        limits=(chance_level, max_score),
        mark_title="Concept depth",
    )


def _build_peak_figure(panels: Sequence[Panel]) -> ReportFigure:
    """Plot the peak and the concept depth of each model on each dataset."""
    models = dict.fromkeys(group.labels["model"] for panel in panels for group in panel.groups)
    styles, charts = {model: index for index, model in enumerate(models)}, []
    for panel in (panel for panel in panels if len(panel.groups) > 1):
        labels = {
            "name": [group.labels["dataset"] for group in panel.groups],
            "series": [group.labels["model"] for group in panel.groups],
        }
        peaks, depths = (table.assign(**labels) for table in _build_error_bar_tables(panel.groups))
        peak_title = f"Peak {format_inline_metric(panel.groups[0].first_run)}"
        charts += [
            DotChart(
                table=peaks, title=panel.title, x_title=peak_title, styles=styles, baselines=_get_baselines(panel)
            ),
            DotChart(
                table=depths,
                title=panel.title,
                x_title="Concept depth",
                styles=styles,
                value_format=".0%",
                x_limits=(-0.02, 1),
            ),
        ]
    return ReportFigure("peaks", f"Each model on each dataset. Lines are {_RANGE_NOTE}", charts)


def _build_cosine_figure(cosines: pd.DataFrame) -> ReportFigure:
    styles: dict[str, int] = {}  # A pair has the same style in every chart.
    charts = []
    for space, space_table in cosines.groupby("where", sort=False):
        pairs = rank_pairs_by_alignment(space_table)[:_MAX_COSINE_PAIRS]
        tables = {" · ".join(names): rows[["layer", "cosine"]] for names, rows in pairs}
        charts.append(
            LineChart(
                table=pd.concat(rows.assign(series=label) for label, rows in tables.items()),
                title=str(space),
                y="cosine",
                y_title="Cosine similarity",
                y_limits=(-1.05, 1.05),
                styles={label: styles.setdefault(label, len(styles)) for label in tables},
            )
        )
    caption = (
        f"The mean-difference directions of two runs. A chart shows the {_MAX_COSINE_PAIRS} most aligned pairs at most."
    )
    return ReportFigure("cosines", caption, charts, column_count=1)


def _build_erasure_figure(sweep: Sweep) -> ReportFigure:
    """Overlay the erasure curves, with a chart for each loss, because different losses are not comparable."""
    labels, charts = format_run_labels(sweep), []
    curves = []
    for group in sweep.groups:
        for job_name, run in zip(group.job_names, group.runs):
            if erasure := run.erasure:
                low, high = np.transpose(erasure.loss_increase_interval)
                table = _build_curve_table(run).assign(score=erasure.loss_increase, low=low, high=high)
                curves.append((erasure.loss, group, table.assign(series=labels[job_name])))
    for partition in group_by_key(curves, lambda curve: curve[0]):
        losses, groups, tables = zip(*partition)
        table = pd.concat(tables, ignore_index=True)
        if len(tables) > _MAX_SERIES_WITH_BANDS:
            table = table.drop(columns=["low", "high"])
        chart = _build_curve_chart(table, Panel(_LOSS_TITLES[losses[0]], list(groups)), styles={})
        charts.append(replace(chart, y_title="Loss increase", baselines={}))
    caption = "The increase in loss, in nats, when the label is erased at one layer. Bands are 95% intervals."
    return ReportFigure("erasure", caption, charts, column_count=1)


def _build_error_bar_tables(groups: Sequence[SeedGroup]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the peaks and the concept depths of `groups`."""
    columns = ["score", "low", "high"]
    return (
        pd.DataFrame([tuple(group.peak_error_bar) for group in groups], columns=columns),
        pd.DataFrame([tuple(group.concept_depth_error_bar) for group in groups], columns=columns),
    )


def _get_baselines(panel: Panel) -> dict[str, float]:
    chance_level = panel.shared_chance_level
    name = "Chance" if len({group.mean_chance_level for group in panel.groups}) == 1 else "Mean chance"
    return {} if chance_level is None else {name: chance_level}
