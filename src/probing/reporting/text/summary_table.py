"""The table of a run's key results, which the terminal and a notebook show."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from probing.analysis.bootstrap import Interval, ScoreWithInterval
from probing.analysis.depth.points import DepthEstimate
from probing.analysis.diagnostics.findings import format_layer_ranges
from probing.analysis.layers import ADJUSTED_SCORE, LayerResult
from probing.config.schema import CUSTOM_GRADER
from probing.reporting.text.class_names import get_class_names
from probing.reporting.text.formatting import format_inline_metric, format_number, truncate_label
from probing.reporting.text.table_formats import TextTable
from probing.runs.record import Run, RunSummary


class SummaryRow(NamedTuple):
    """One result of a run, formatted for display."""

    name: str
    value: str
    interval: str = ""  # The 95% confidence interval of `value`.
    note: str = ""  # A few words that are specific to this run.


def build_summary_rows(run: RunSummary) -> list[SummaryRow]:
    """Return the key results of `run`, the most important first."""
    builders = (
        _iter_main_rows,
        _iter_causal_rows,
        _iter_erasure_rows,
        _iter_paper_rows,
        _iter_baseline_rows,
        _iter_response_rows,
        _iter_adjusted_rows,
        _iter_subgroup_rows,
        _iter_compression_rows,
        _iter_transfer_rows,
    )
    return [row for iter_rows in builders for row in iter_rows(run)]


def format_summary_table(run: RunSummary) -> str:
    """Format the key results of `run` as plain text in aligned columns."""
    return TextTable(["", "Value", "95% CI", ""], list(map(list, build_summary_rows(run)))).format_plain_text()


def make_score_row(name: str, score: ScoreWithInterval, note: str = "") -> SummaryRow:
    """Return the row of a score that has a confidence interval."""
    return SummaryRow(name, format_number(score.value), " to ".join(map(format_number, score.interval)), note)


def make_depth_row(name: str, estimate: DepthEstimate | None, layer_count: int) -> SummaryRow:
    """Return the row of a depth metric. Layers count from 0, although the settling point's `depth` counts from 1."""
    if estimate is None:
        return SummaryRow(name, "none")
    notes = [f"{estimate.layer / layer_count:.0%} depth"]
    if estimate.absent:
        notes.append(f"undefined in {estimate.absent:.1%} of resamples")
    if estimate.censored:
        notes.append("a lower bound (not settled)")
    interval = " to ".join(map(str, estimate.layer_interval or ()))
    return SummaryRow(name, f"layer {estimate.layer}", interval, ", ".join(notes))


def _iter_main_rows(run: RunSummary) -> Iterator[SummaryRow]:
    layers, layer_count = [layer.layer for layer in run.layers], run.model.layers
    yield make_depth_row("Concept depth", run.points.concept_depth, layer_count)
    method = "nested cross-validation" if run.config.split == "kfold" else "test score at the best layer"
    yield make_score_row(f"Peak {format_inline_metric(run)}", run.peak, method)
    candidates = f"{layer_count} layers" if len(layers) == layer_count else format_layer_ranges(layers)
    note = f"of {candidates}, by cross-validation" if len(layers) > 1 else "the only probed layer"
    yield SummaryRow("Best layer", str(run.best_layer), note=note)
    if run.heads:
        note = f"of layer {run.best_layer}; {len(run.heads.head):,} heads probed"
        yield SummaryRow("Best head", str(run.best_head), note=note)
    if run.neurons:
        neurons = ", ".join(str(neuron.neuron) for neuron in run.neurons[:3])
        yield SummaryRow("Top neurons", neurons, note=f"of layer {run.best_layer}, by standardized weight")
    if run.positive_class is not None:
        note = "guessed; set dataset.positive" if run.is_positive_class_guessed else ""
        yield SummaryRow("Positive class", truncate_label(get_class_names(run)[1], 24), note=note)


def _iter_causal_rows(run: RunSummary) -> Iterator[SummaryRow]:
    if not run.config.causal:
        return
    row, layers = make_depth_row("Use depth", run.use_depth, run.model.layers), [layer.layer for layer in run.layers]
    if run.causal and run.use_depth:
        effect = run.causal.positions["last"].effect[layers.index(run.use_depth.layer)]
        row = row._replace(note=f"{row.note}, causal effect {effect:.2f}")
    elif run.causal and layers[-1] == run.model.layers - 1:  # In the other cases, a finding gives the reason.
        row = row._replace(note="no effect above random directions")
    yield row


def _iter_erasure_rows(run: RunSummary) -> Iterator[SummaryRow]:
    if erasure := run.erasure:
        index = erasure.peak_index
        note = f"nats, erasing layer {run.layers[index].layer}, the maximum"
        yield make_score_row("Loss increase", erasure.peak, note)
        band = " to ".join(map(format_number, erasure.control_band[index]))
        yield SummaryRow("Shuffled labels erased", "", band, "control band at that layer")


def _iter_paper_rows(run: RunSummary) -> Iterator[SummaryRow]:
    """Yield the depth metrics of Jin et al. 2025, which need the variation rates."""
    if any(not math.isnan(layer.variation_rate) for layer in run.layers):
        yield make_depth_row("Jump point", run.points.jump_point, run.model.layers)
        yield make_depth_row("Settling point", run.points.settling_point, run.model.layers)
        yield make_depth_row("Converging point", run.points.converging_point, run.model.layers)


def _iter_baseline_rows(run: RunSummary) -> Iterator[SummaryRow]:
    baselines = run.baselines
    control_name = "Control task" if run.dataset.sentences else "Shuffled-label control"
    scores = {
        "Chance": run.chance,
        control_name: _get_best_layer_result(run).controls.get(run.metric),
        "Bag of words": baselines.bag_of_words,
        "Text length": baselines.length,
        "Word identity": baselines.word_identity,
        "Covariates": baselines.covariates,
        "Untrained model": run.untrained_peak,
        "Zero-shot": baselines.zero_shot,
        "Zero-shot AUC": baselines.zero_shot_auc,
    }
    for name, score in scores.items():
        if score is not None and not math.isnan(score):
            yield SummaryRow(name, format_number(score))


def _iter_response_rows(run: RunSummary) -> Iterator[SummaryRow]:
    if margin := run.peak.lead_over_log_probability:
        note = "the probe beats it" if margin.interval.low > 0 else "the probe does not beat it"
        yield SummaryRow("Log-probability", format_number(run.baselines.log_probability), note=note)
    has_correctness_labels = run.config.grades_responses and run.config.generation.grader != CUSTOM_GRADER
    if has_correctness_labels and isinstance(run, Run) and run.responses is not None:
        yield SummaryRow("Correct responses", f"{run.responses.label.mean():.1%}", note=f"of {len(run.responses):,}")


def _iter_adjusted_rows(run: RunSummary) -> Iterator[SummaryRow]:
    best = _get_best_layer_result(run)
    if ADJUSTED_SCORE in best.scores:
        score = ScoreWithInterval(best.scores[ADJUSTED_SCORE], best.intervals[ADJUSTED_SCORE])
        yield make_score_row("Adjusted score", score, "best layer, covariates erased")


def _iter_subgroup_rows(run: RunSummary) -> Iterator[SummaryRow]:
    """Yield the lowest score at the best layer among the subgroups that are large enough for an interval."""
    if not isinstance(run, Run) or run.subgroups is None:
        return
    names = [run.metric, f"{run.metric}_low", f"{run.metric}_high"]
    table = run.subgroups[run.subgroups["layer"] == run.best_layer].dropna(subset=names)
    for row in table.nsmallest(1, run.metric).to_dict("records"):
        value, low, high = (row[name] for name in names)
        note = f"{truncate_label(row['column'], 24)}: {truncate_label(row['value'], 24)}, {row['rows']:,} rows"
        yield make_score_row("Lowest subgroup", ScoreWithInterval(value, Interval(low, high)), note)


def _iter_compression_rows(run: RunSummary) -> Iterator[SummaryRow]:
    best = _get_best_layer_result(run)
    if not math.isnan(best.compression):
        note = f"description length {best.description_length:,.0f} bits"
        yield SummaryRow("Compression", f"{best.compression:.2f}", note=note)


def _iter_transfer_rows(run: RunSummary) -> Iterator[SummaryRow]:
    for result in run.transfer:
        name, note = f"Transfer to {truncate_label(result.dataset, 24)}", f"{result.rows:,} rows"
        if result.rows_left_out:
            note += f", excluding {result.rows_left_out:,} seen in training"
        yield make_score_row(name, result.at_best_layer, note)
        for metric, title, curve in (("auc", "AUC", result.auc), ("spearman", "Spearman", result.spearman)):
            if curve and metric != run.metric:
                yield make_score_row(f"{name}, {title}", curve.at_best_layer)


def _get_best_layer_result(run: RunSummary) -> LayerResult:
    return next(layer for layer in run.layers if layer.layer == run.best_layer)
