"""Findings: warnings about the data, the fit or the statistics that affect how a run can be interpreted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from probing.analysis.baselines import Baselines, Peak, ZeroShotLogits
from probing.analysis.bootstrap import ScoreWithInterval
from probing.analysis.depth.curve import Curve
from probing.analysis.depth.points import DepthEstimate
from probing.analysis.diagnostics.near_duplicates import NearDuplicateResult
from probing.analysis.evaluation import Evaluation
from probing.analysis.layers import LayerResult
from probing.analysis.transfer import ScoresByLayer
from probing.config.schema import ProbeConfig
from probing.data.examples import LabelledExamples
from probing.data.parsing.cells import format_origin
from probing.data.parsing.spans import find_partial_word_spans
from probing.data.preparation import PreparedData
from probing.data.transfer import TransferSet
from probing.probes.estimators.registry import get_estimator_class
from probing.probes.pooled import LogMeanExpProbe
from probing.probes.probe import Probe

_MIN_TEST_GROUP_COUNT = 50
_MIN_REPORTED_DUPLICATE_FRACTION = 0.02  # A fraction of the test rows.
_MAX_LISTED_CLASSES = 10
_CHANCE_TOLERANCE = 1e-6  # A constant prediction scores chance in every resample, up to rounding.


@dataclass(frozen=True)
class Finding:
    """A warning about a run. `kind` is a stable identifier, and `text` is the message for the user."""

    kind: str
    text: str


def check_peak_significance(evaluation: Evaluation, peak: Peak, baselines: Baselines) -> Iterator[Finding]:
    """Yield a finding for chance and for each text baseline that the peak does not significantly exceed."""
    curve = evaluation.curve
    if not peak.interval.low > curve.chance:
        text = (
            f"The best layer's score is not significantly above chance ({curve.chance:.3f}): its 95% interval is "
            f"{peak.interval.low:.3f} to {peak.interval.high:.3f}."
        )
        lower_bounds = curve.scores.compute_interval()[:, 0].tolist()
        significant_layers = [layer for layer, bound in zip(curve.layers, lower_bounds) if bound > curve.chance]
        if significant_layers:
            text += (
                f" The interval is above chance in {format_layer_ranges(significant_layers)}, "
                "without correction for multiple comparisons."
            )
        yield Finding("no_signal", text)
    yield from check_baseline_margin("bag_of_words", baselines.bag_of_words, peak.lead_over_bag_of_words)
    yield from check_baseline_margin("word_identity", baselines.word_identity, peak.lead_over_word_identity)
    yield from check_baseline_margin("log_probability", baselines.log_probability, peak.lead_over_log_probability)
    yield from check_baseline_margin("covariates", baselines.covariates, peak.lead_over_covariates)


def check_baseline_margin(
    kind: str, baseline_score: float | None, margin: ScoreWithInterval | None
) -> Iterator[Finding]:
    """Yield a finding of `kind` unless `margin`, the peak minus `baseline_score`, is None or significantly positive."""
    if margin and not margin.interval.low > 0:
        name = "untrained-model" if kind == "untrained" else kind.replace("_", "-")
        low, high = margin.interval
        comparison = "significantly below" if high < 0 else "not significantly above"
        yield Finding(
            kind,
            f"The best layer's score is {comparison} the {name} baseline ({baseline_score:.3f}): "
            f"the 95% interval of the difference is {low:+.3f} to {high:+.3f}.",
        )


def check_length_confound(length_score: ScoreWithInterval | None, peak: Peak, chance: float) -> Iterator[Finding]:
    """Yield a finding if the length baseline is significantly above chance and explains much of the peak.

    That is the case if it has half of the peak's margin over chance, or if the peak does not significantly exceed it.
    """
    margin = peak.lead_over_length
    if not (length_score and margin and length_score.interval.low > chance + _CHANCE_TOLERANCE):
        return
    if not margin.interval.low > 0 or length_score.value - chance >= (peak.value - chance) / 2:
        yield Finding(
            "length",
            f"Text length alone predicts the label: it scores {_format_score(length_score)}, and chance is "
            f"{chance:.3f}. The 95% interval of the best layer's margin over it is {margin.interval.low:+.3f} to "
            f"{margin.interval.high:+.3f}. Match the lengths across labels.",
        )


def check_layer_subset(
    curve: Curve, concept_depth: DepthEstimate | None, layers: list[int] | None
) -> Iterator[Finding]:
    """Yield a finding if `concept_depth` was estimated without the last layer, which the setting `layers` omits."""
    if concept_depth and layers and not curve.includes_last_layer:
        yield Finding(
            "layer_subset",
            f"No layer after layer {curve.layers[-1]} was probed. The concept depth is relative to the probed layers' "
            "scores, and is too early if a later layer scores higher. Omit `layers` to estimate it for the model.",
        )


def check_edited_layers(curve: Curve) -> Iterator[Finding]:
    """Yield a finding if the causal curve lacks the last layer, without which the use depth is undefined."""
    if not curve.includes_last_layer:
        yield Finding(
            "layer_subset",
            "use_depth is null, because it is relative to the largest effect, which is usually in the last layer. "
            f"Add layer {curve.layer_count - 1} to `layers`.",
        )


def check_depth_precision(
    evaluation: Evaluation, examples: LabelledExamples, concept_depth: DepthEstimate | None
) -> Iterator[Finding]:
    """Yield a finding if there are few test groups, or if `concept_depth` varies widely between resamples."""
    group_count = len(np.unique(evaluation.test.groups))
    if group_count < _MIN_TEST_GROUP_COUNT:
        yield Finding(
            "few_test_rows",
            f"The test set has only {group_count} independent rows or groups. Depth estimates and confidence "
            f"intervals are unreliable with fewer than {_MIN_TEST_GROUP_COUNT}." + examples.explain_merged_groups(),
        )
    elif concept_depth and concept_depth.layer_interval and concept_depth.absent is not None:
        low, high = concept_depth.layer_interval
        # More test rows would not remove the unprobed layers at the start of the interval.
        first_probed_layer = next(layer for layer in evaluation.curve.layers if layer >= low)
        if not concept_depth.is_stable or high - first_probed_layer > max(2, evaluation.curve.layer_count / 3):
            text = f"The test set is too small to estimate the concept depth: its 95% interval is layer {low} to {high}"
            if concept_depth.absent >= 0.005:
                text += f", and it is undefined in {concept_depth.absent:.0%} of the bootstrap resamples"
            yield Finding("few_test_rows", f"{text}.")


def check_data_quality(
    data: PreparedData, near_duplicates: NearDuplicateResult | None, peak: Peak, truncated_count: int
) -> Iterator[Finding]:
    """Yield findings for conflicting labels, train-test leakage, excluded rows and truncated texts."""
    yield from _check_label_conflicts(data.rows)
    yield from _check_split_overlap(data)
    yield from _check_near_duplicates(near_duplicates, peak)
    yield from _check_excluded_rows(data.rows)
    yield from _check_span_boundaries(data.rows)
    if truncated_count:
        method = "at the end"
        if data.rows.conversations is not None:
            method = "by removing their oldest messages or, if necessary, the end of their longest message"
        yield Finding("truncated", f"{truncated_count:,} texts exceeded the token limit and were truncated {method}.")


def _check_label_conflicts(examples: LabelledExamples) -> Iterator[Finding]:
    has_conflict = pd.Series(examples.targets).groupby(examples.duplicate_ids).nunique() > 1
    if has_conflict.any():
        duplicates = examples.select_rows(np.flatnonzero(examples.duplicate_ids == has_conflict.idxmax()))
        yield Finding(
            "conflicting_labels",
            f"Duplicate rows have conflicting labels for {has_conflict.sum():,} of the texts "
            f"(for example, {_format_conflicting_rows(duplicates)}).",
        )


def _check_split_overlap(data: PreparedData) -> Iterator[Finding]:
    test_row_count = len(data.test_indices)

    def count_overlapping_rows(ids: np.ndarray) -> int:
        return sum(int(np.isin(ids[split.test], ids[split.train]).sum()) for split in data.splits)

    if group_overlap_count := count_overlapping_rows(data.rows.groups):
        yield Finding(
            "shared_across_split",
            f"The training and test sets overlap: {group_overlap_count:,} of {test_row_count:,} test rows have the "
            f"same group as a training row, and {count_overlapping_rows(data.rows.duplicate_ids):,} have the same "
            "text. This can bias the scores in either direction.",
        )
    if data.activation_ids is not None and (activation_overlap_count := count_overlapping_rows(data.activation_ids)):
        yield Finding(
            "shared_vectors",
            f"{activation_overlap_count:,} of {test_row_count:,} test rows have the same activations as a training "
            "row, because their tokens are identical up to the extracted position. Too many rows share a prefix to "
            "assign them all to one side of the split.",
        )


def _check_near_duplicates(near_duplicates: NearDuplicateResult | None, peak: Peak) -> Iterator[Finding]:
    if near_duplicates and near_duplicates.share >= _MIN_REPORTED_DUPLICATE_FRACTION:
        effect = "Too few other test rows remain to compute a score."
        if near_duplicates.peak_without:
            effect = (
                f"The peak is {_format_score(near_duplicates.peak_without)} without these rows, "
                f"and {peak.value:.3f} with them."
            )
        yield Finding(
            "near_copies",
            f"{near_duplicates.share:.0%} of the test rows have a near-duplicate among the training rows. {effect} "
            "Assign near-duplicates to the same group.",
        )


def _check_span_boundaries(examples: LabelledExamples) -> Iterator[Finding]:
    """Yield a finding if most spans cut a word, as inclusive, one-based or byte offsets do."""
    if examples.spans is None or examples.by_word:
        return
    texts = examples.fields[examples.span_field]
    is_partial = find_partial_word_spans(texts, examples.spans)
    if is_partial.mean() > 0.5:
        index = is_partial.argmax()
        start, end = examples.spans[index]
        yield Finding(
            "partial_words",
            f"{is_partial.mean():.0%} of the spans start or end inside a word (for example, "
            f"{texts.iloc[index][start:end][:60]!r} in {format_origin(texts.index[index])}). Span offsets must be "
            "zero-based character indices, and the end is exclusive.",
        )


def _check_excluded_rows(examples: LabelledExamples) -> Iterator[Finding]:
    if examples.unlabelled_count:
        unit = "words" if examples.by_word else "rows"
        yield Finding("unlabelled", f"{examples.unlabelled_count:,} {unit} have no label and were excluded.")
    if class_counts := examples.rare_class_counts:
        class_names = ", ".join(map(str, list(class_counts)[:_MAX_LISTED_CLASSES]))
        if len(class_counts) > _MAX_LISTED_CLASSES:
            class_names += " and more"
        yield Finding(
            "rare_classes",
            f"Classes with too few examples to split were excluded: {len(class_counts):,} of them, with "
            f"{sum(class_counts.values()):,} words in total ({class_names}).",
        )


def check_probe_fit(evaluation: Evaluation, results: Sequence[LayerResult], config: ProbeConfig) -> Iterator[Finding]:
    """Yield findings for probes that did not converge, and for above-chance layers whose C is a bound of the grid."""
    unconverged_layers = [result.layer for result in results if not result.converged]
    if unconverged_layers:
        yield Finding(
            "not_converged",
            f"The probe did not converge in {format_layer_ranges(unconverged_layers)}. "
            "Set probe.standardize=true, or use smaller values of probe.C.",
        )
    grid = get_estimator_class(config.kind).get_regularization_grid(config)
    if len(grid) == 1:
        return
    C_by_significant_layer = {
        result.layer: split_C
        for result, split_C in zip(results, evaluation.fitted.C.tolist())
        if result.intervals[evaluation.metric_name].low > evaluation.curve.chance
    }
    scope = " in at least one fit of split=kfold" if len(evaluation.split_sizes) > 1 else ""
    for bound, strength, direction in ((grid[0], "strongest", "smaller"), (grid[-1], "weakest", "larger")):
        layers_at_bound = [layer for layer, split_C in C_by_significant_layer.items() if bound in split_C]
        if layers_at_bound:
            yield Finding(
                "c_at_edge",
                f"In {format_layer_ranges(layers_at_bound)}, cross-validation selected the {strength} regularization "
                f"in the grid (C = {bound:g}){scope}. Add {direction} values to probe.C.",
            )


def check_pooling_direction(probe: Probe, examples: LabelledExamples) -> Iterator[Finding]:
    """Yield a finding if `probe` is a smooth maximum toward a positive class that was guessed."""
    if isinstance(probe, LogMeanExpProbe) and len(examples.classes) == 2 and not examples.has_positive:
        negative, positive = examples.classes
        yield Finding(
            "guessed_positive",
            f"probe.pooling=logmeanexp detects tokens of the positive class, which was guessed to be {positive!r}. If "
            f"the evidence is a few tokens in the rows of {negative!r}, the scores are too low. Set dataset.positive "
            "to the class that contains the evidence.",
        )


def check_transfer_set(
    transfer_set: TransferSet, auc: ScoresByLayer | None, spearman: ScoresByLayer | None, has_groups: bool
) -> Iterator[Finding]:
    """Yield findings for an inverted probe, unknown classes and a missing group column in `transfer_set`.

    `has_groups` is true if the training rows have named groups.
    """
    name, examples = transfer_set.name, transfer_set.all_rows
    for scores, metric_title, chance in ((auc, "AUC", 0.5), (spearman, "rank correlation", 0.0)):
        if scores and scores.at_best_layer.interval.high < chance:
            yield Finding(
                "inverted",
                f"On {name}, the probe is inverted: it ranks the rows in reverse order. Its {metric_title} "
                f"at the best layer is {_format_score(scores.at_best_layer)}.",
            )
    yield from _check_span_boundaries(examples)
    if examples.rare_class_counts:
        row_count = sum(examples.rare_class_counts.values())
        yield Finding(
            "rare_classes",
            f"{row_count:,} rows of {name} were excluded because the probes were not trained on their class.",
        )
    if has_groups and examples.group_names is None:
        yield Finding(
            "transfer_ungrouped",
            f"{name} has no group column, so its rows are excluded only if their text matches a training row.",
        )


def check_question_truncation(zero_shot_logits: ZeroShotLogits | None) -> Iterator[Finding]:
    """Yield a finding if any test text was truncated to fit into the question template."""
    if zero_shot_logits and zero_shot_logits.truncated_count:
        yield Finding(
            "truncated",
            f"{zero_shot_logits.truncated_count:,} test texts were truncated at the end to fit into dataset.question.",
        )


def report_uninformative_answers(answer_auc: ScoreWithInterval, truncated_count: int) -> Finding:
    """Return the finding that replaces the causal curve if the zero-shot answers do not separate the classes."""
    remedy = "Add few-shot examples to dataset.question, or use a larger model."
    if truncated_count:
        remedy = "Some texts were truncated: increase max_tokens, or shorten dataset.question."
    elif answer_auc.interval.high < 0.5:
        remedy = "The answers are inverted: check that dataset.answers has the same order as dataset.classes."
    return Finding(
        "cannot_do_task",
        "The causal curve was not computed, because the model's zero-shot answers do not separate the classes: "
        f"their AUC is {_format_score(answer_auc)}. {remedy}",
    )


def _format_conflicting_rows(duplicates: LabelledExamples) -> str:
    """Return the source locations of two rows of `duplicates` that have different labels."""
    origins = sorted(duplicates.fields.index[[duplicates.targets.argmin(), duplicates.targets.argmax()]])
    (first_source, first_row), (second_source, second_row) = origins
    if first_source == second_source:
        return f"rows {first_row} and {second_row}"
    return " and ".join(map(format_origin, origins))


def _format_score(score: ScoreWithInterval) -> str:
    return f"{score.value:.3f} ({score.interval.low:.3f} to {score.interval.high:.3f})"


def format_layer_ranges(layers: list[int]) -> str:
    """Format ascending layer indices, abbreviating consecutive ones, as in "layers 0, 2 to 5"."""
    ranges = np.split(layers, np.flatnonzero(np.diff(layers) > 1) + 1)
    parts = [
        f"{indices[0]} to {indices[-1]}" if len(indices) > 2 else ", ".join(map(str, indices)) for indices in ranges
    ]
    return f"{'layers' if len(layers) > 1 else 'layer'} {', '.join(parts)}"
