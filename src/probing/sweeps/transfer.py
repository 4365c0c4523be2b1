"""The scores of each dataset's probes on the other datasets, as matrices and relative to chance."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from probing.analysis.bootstrap import ScoreWithInterval
from probing.analysis.metrics import get_metric_title
from probing.analysis.transfer import TransferResult
from probing.runs.record import Run
from probing.sweeps.seed_groups import AXES, SeedGroup, group_by_key, partition_by_labels

TransferScores = dict[str, dict[str, np.ndarray]]  # Indexed by training dataset, then by test dataset: [seeds].


class TransferMatrix(NamedTuple):
    first_group: SeedGroup
    metric_title: str
    scores: TransferScores


class TransferScore(NamedTuple):
    """The score of one run's best-layer probe on one transfer dataset."""

    job_name: str
    dataset: str
    metric: str
    score: ScoreWithInterval
    chance_level: float


def find_transfer_matrices(groups: Sequence[SeedGroup]) -> Iterator[TransferMatrix]:
    """Yield the matrices of each set of groups that differ only in their dataset.

    The first matrix of a set is in AUC or rank correlation, which are comparable whatever a run's main metric is.
    A matrix for each other main metric follows.
    """
    other_axes = [axis for axis in AXES if axis != "dataset"]
    for partition in group_by_key(
        (group for group in groups if group.first_run.transfer),
        lambda group: (bool(group.first_run.dataset.classes), *map(group.labels.get, other_axes)),
    ):
        rank_metric = "auc" if partition[0].first_run.dataset.classes else "spearman"
        yield TransferMatrix(partition[0], get_metric_title(rank_metric), _collect_scores(partition, rank_metric))
        for metric_groups in partition_by_labels(partition):
            first_group = metric_groups[0]
            if (metric := first_group.first_run.metric) != rank_metric:
                yield TransferMatrix(first_group, first_group.metric_title, _collect_scores(metric_groups, metric))


def rank_transfer_scores(groups: Sequence[SeedGroup]) -> list[TransferScore]:
    """Return the score of every run on each of its transfer datasets, by descending margin over chance."""
    scores = [
        _select_score(job_name, run, result)
        for group in groups
        for job_name, run in zip(group.job_names, group.runs)
        for result in run.transfer
    ]
    return sorted(scores, key=lambda item: item.chance_level - item.score.value)


def _select_score(job_name: str, run: Run, result: TransferResult) -> TransferScore:
    """Prefer a rank metric, which is comparable across main metrics. Runs in format 1 have only the main score."""
    if result.auc:
        return TransferScore(job_name, result.dataset, "auc", result.auc.at_best_layer, 0.5)
    if result.spearman:
        return TransferScore(job_name, result.dataset, "spearman", result.spearman.at_best_layer, 0.0)
    return TransferScore(job_name, result.dataset, run.metric, result.at_best_layer, result.chance)


def _collect_scores(groups: list[SeedGroup], metric: str) -> TransferScores:
    scores = {}
    for group in groups:
        table = pd.DataFrame([_get_best_layer_scores(run, metric) for run in group.runs])
        scores[group.labels["dataset"]] = {str(name): column.to_numpy(float) for name, column in table.items()}
    return scores


def _get_best_layer_scores(run: Run, metric: str) -> dict[str, float]:
    """Return the best layer's score on each transfer dataset and on the run's test rows, indexed by dataset."""
    is_main_metric = metric == run.metric
    scores = {}
    for result in run.transfer:
        curve = result if is_main_metric else result.auc or result.spearman
        scores[result.dataset] = curve.at_best_layer.value if curve else np.nan
    best_index = run.probes.layers.index(run.best_layer)
    scores[run.dataset.name] = run.peak.value if is_main_metric else run.get_scores(metric)[best_index]
    return scores
