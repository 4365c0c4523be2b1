"""Scoring of stored probes on new labelled rows, with the same rules as a run's transfer sets."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from probing.analysis.diagnostics.findings import Finding, check_transfer_set
from probing.analysis.diagnostics.lengths import check_input_lengths
from probing.analysis.metrics import get_task_metrics
from probing.analysis.transfer import score_rows
from probing.config.schema import DatasetConfig
from probing.data.layouts import LabelledColumns
from probing.data.loading import build_examples
from probing.data.parsing import labels
from probing.data.scale import check_log_targets
from probing.data.splitting.keys import ActivationHashes, find_duplicate_ids
from probing.data.transfer import LabelSchema, TransferSet, build_transfer_set, exclude_training_overlap
from probing.inference.runner import ProbeRunner
from probing.runs.evaluation_result import EvaluationResult
from probing.runs.record import Run


def inherit_dataset_config(run: Run, dataset: DatasetConfig) -> DatasetConfig:
    """Return `dataset` with the template, whitespace and duplicate settings of the run's training data."""
    return replace(
        dataset, template=run.spec.template, strip=run.spec.strip, join_copies=run.config.dataset.join_copies
    )


def build_evaluation_set(
    run: Run, columns: LabelledColumns, dataset: DatasetConfig, activation_hashes: np.ndarray | None = None
) -> TransferSet:
    """Map new rows to the run's classes and exclude duplicates of its training rows, without loading a model.

    If the caller passed activations instead of texts, `activation_hashes` [rows] identifies the equal rows.
    """
    activation_ids, key_source = None, None
    if activation_hashes is not None:
        activation_ids, key_source = find_duplicate_ids(activation_hashes), ActivationHashes(activation_hashes)
    rows = build_examples(columns, dataset, run.config, activation_ids, run.dataset.classes)
    if run.scale == "log":
        check_log_targets(rows)
    training_dataset, classes = run.config.dataset, tuple(run.dataset.classes)
    has_explicit_positive = bool(training_dataset.positive or training_dataset.pair)
    schema = LabelSchema(
        by_word=run.spec.by_word and activation_ids is None,  # Activations are not grouped into sentences.
        classes=classes,
        has_positive=has_explicit_positive or labels.order_classes("", list(map(str, classes)), None)[1],
        has_excluded_classes=run.spec.by_word or bool(training_dataset.classes),
    )
    return exclude_training_overlap(build_transfer_set(dataset, rows, schema), run.arrays.trained, key_source)


def evaluate_logits(
    run: Run, evaluation_set: TransferSet, logits: Tensor, layers: list[int], runner: ProbeRunner | None
) -> EvaluationResult:
    """Score `logits` [layers, source rows, outputs], whose rows are in source order and include excluded rows.

    If `runner` is not None, rows that its model cannot distinguish from a training row are excluded too.
    """
    if runner:
        extractor = runner.create_extractor(evaluation_set.all_rows, layers)
        evaluation_set = exclude_training_overlap(evaluation_set, run.arrays.trained, extractor)
    rows = evaluation_set.rows
    metric_names = [
        name
        for name, metric in get_task_metrics(bool(rows.classes)).items()
        if metric.weighted and (name == run.metric or metric.has_enough(torch.tensor(rows.targets), logits.shape[-1]))
    ]
    best_index = layers.index(run.best_layer) if run.best_layer in layers else 0
    scores = score_rows(logits[:, rows.source_indices], rows, metric_names, run.probes.decoder, best_index, run.config)
    findings = [
        *check_transfer_set(evaluation_set, scores.get("auc"), scores.get("spearman"), run.dataset.has_groups),
        *_check_evaluation_inputs(run, evaluation_set, runner),
    ]
    if runner and run.spec.is_token_pooled:
        findings += check_input_lengths(run.probes.probe, extractor.count_selected_tokens(rows))
    return EvaluationResult(layers, scores, len(rows), int(evaluation_set.is_training_overlap.sum()), findings)


def _check_evaluation_inputs(run: Run, evaluation_set: TransferSet, runner: ProbeRunner | None) -> Iterator[Finding]:
    all_rows, excluded_count = evaluation_set.all_rows, evaluation_set.is_training_overlap.sum()
    if runner and runner.model_difference:
        yield Finding("other_weights", f"{runner.model_difference} The probes were scored on it without refitting.")
    if excluded_count:
        yield Finding(
            "trained_on",
            f"{excluded_count:,} of {len(all_rows):,} rows were excluded, because they have the text, the activation "
            "or the group of a training row.",
        )
    if all_rows.unlabelled_count:
        yield Finding("unlabelled", f"{all_rows.unlabelled_count:,} rows have no label and were excluded.")
    if not len(run.arrays.trained) or all_rows.texts is None:
        yield Finding(
            "trained_unknown",
            "Overlap with the training texts could not be checked, because these rows have no texts or the run "
            "stores no hashes of its training rows.",
        )
    elif run.original_format_version < 3 and runner and _can_share_activations(run, runner):
        yield Finding(
            "trained_unknown",
            "Rows that differ from a training row only after the probed token have its activation, but could not be "
            "excluded, because release 0.2.0 stored no hashes of activations. Retrain the probes to exclude them.",
        )


def _can_share_activations(run: Run, runner: ProbeRunner) -> bool:
    """Return whether the run's rows have keys of the kind "activation"."""
    return not (run.spec.position == "last" or run.spec.by_word or runner.loader.is_encoder)
