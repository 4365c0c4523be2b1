"""The metric registries. A metric has a value function, and a weighted form that scores all resamples at once.

The value function takes one layer's logits [rows, outputs] and the targets [rows]. The weighted form takes logits
[layers, rows, outputs], the targets, and `sample_weight` [resamples, rows], which counts how often each resample
contains each row. It returns [resamples, layers], with NaN where the metric is undefined for a resample.
"""

# Importing torchmetrics takes seconds, and loading a finished run does not need it.
__lazy_modules__ = ["torchmetrics.functional"]

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torchmetrics.functional as torchmetrics
from torch import Tensor

from probing.analysis import monitor_metrics
from probing.probes.decoding import predict_class
from probing.runtime.errors import ProbingError

_MAX_MAJORITY_FRACTION = 0.6  # Above this majority class fraction, accuracy hides a signal.
_MIN_POSITIVE_COUNT = 5


class Metric(NamedTuple):
    """An entry of `CLASSIFICATION` or `REGRESSION`. The module docstring gives the tensor shapes.

    Attributes:
        value: Computes the metric from one layer's logits and the targets.
        weighted: Computes the metric for all resamples and layers. It is required for confidence intervals.
        chance: Computes the chance level from the targets. `metric=` accepts metrics that have `weighted` and `chance`.
        title: The display name. It defaults to the capitalized registry key.
        of_decisions: Whether the decision thresholds are subtracted from the logits, so that they give the run's
            predicted class.
        has_enough: Takes the targets and the output count, and returns whether there are enough rows to estimate the
            metric. If there are not, the metric is reported as null.
        deviation: For a metric that is the norm of a vector, computes the norm of the difference between each
            resample's vector and the observed one. It has the signature of `weighted`, and gives the lower bound.
    """

    value: Callable[[Tensor, Tensor], Tensor]
    weighted: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    chance: Callable[[Tensor], float] | None = None
    title: str = ""
    of_decisions: bool = False
    has_enough: Callable[[Tensor, int], bool] = lambda targets, output_count: True
    deviation: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None


def get_task_metrics(has_classes: bool) -> dict[str, Metric]:
    """Return the metric registry for classification if `has_classes` is true, and for regression otherwise."""
    return CLASSIFICATION if has_classes else REGRESSION


def choose_metric(requested: str, targets: np.ndarray, has_classes: bool, protocol: str) -> str:
    """Validate the `metric` setting and resolve "auto". Return the name of the run's main metric."""
    allowed = [name for name, metric in get_task_metrics(has_classes).items() if metric.weighted and metric.chance]
    if requested != "auto" and requested not in allowed:
        task = "classification" if has_classes else "regression"
        raise ProbingError(f"metric={requested} is invalid for task={task}. Use one of auto, {', '.join(allowed)}.")
    if requested != "auto":
        return requested
    if not has_classes:
        return "r2"
    is_balanced = np.bincount(targets).max() / len(targets) <= _MAX_MAJORITY_FRACTION
    return "accuracy" if is_balanced or protocol == "paper" else "balanced_accuracy"


def get_metric_title(name: str) -> str:
    """Return the display name of the metric `name`, which need not be registered."""
    metric = CLASSIFICATION.get(name) or REGRESSION.get(name)
    return metric.title if metric and metric.title else name.replace("_", " ").capitalize()


def compute_majority_rate(targets: Tensor) -> float:
    """Return the fraction of `targets` that belong to the most frequent class."""
    return int(targets.bincount().max()) / len(targets)


def _get_scored_classes(logits: Tensor, targets: Tensor) -> list[int]:
    """Return the classes that F1, AUC and average precision average over: the positive class, or all in `targets`."""
    return [1] if logits.shape[-1] == 1 else targets.unique().tolist()


def _compute_class_scores(logits: Tensor) -> Tensor:
    """Return scores [..., classes] that rank rows as the class probabilities do, without saturating at 0 or 1."""
    if logits.shape[-1] == 1:
        return torch.cat([-logits, logits], -1)
    return logits.log_softmax(-1)


def _compute_f1(logits: Tensor, targets: Tensor) -> Tensor:
    class_f1 = torchmetrics.f1_score(
        predict_class(logits), targets, "multiclass", num_classes=max(2, logits.shape[-1]), average=None
    )
    return class_f1[_get_scored_classes(logits, targets)].mean()


def _compute_confusion_matrix(logits: Tensor, targets: Tensor) -> Tensor:
    """Return counts in float64, because the thresholds of the depth metrics are defined on exact ratios of counts."""
    return torchmetrics.confusion_matrix(
        predict_class(logits), targets, "multiclass", num_classes=max(2, logits.shape[-1])
    ).double()


def _compute_accuracy(logits: Tensor, targets: Tensor) -> Tensor:
    return _compute_confusion_matrix(logits, targets).trace() / len(targets)


def _compute_balanced_accuracy(logits: Tensor, targets: Tensor) -> Tensor:
    confusion_matrix = _compute_confusion_matrix(logits, targets)
    return (confusion_matrix.diagonal() / confusion_matrix.sum(1)).nanmean()


def _make_ranking_metric(function_name: str) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a value function that averages the binary torchmetrics function `function_name` over classes.

    It passes normalized ranks, because torchmetrics applies a sigmoid to scores outside [0, 1], which creates ties.
    """

    def compute_value(logits: Tensor, targets: Tensor) -> Tensor:
        if targets.min() == targets.max():
            return torch.tensor(torch.nan)
        class_scores, class_values = _compute_class_scores(logits), []
        binary_metric = getattr(torchmetrics.classification, function_name)
        for class_index in _get_scored_classes(logits, targets):
            ranks = class_scores[:, class_index].unique(return_inverse=True)[1].double() / len(targets)
            class_values.append(binary_metric(ranks, (targets == class_index).long()))
        return torch.stack(class_values).mean().clamp_max(1)  # Float32 rounding can give a value above 1.

    return compute_value


def _compute_r2(logits: Tensor, targets: Tensor) -> Tensor:
    # Standardize, because torchmetrics treats small sums of squares as zero, and loses precision if the mean is large.
    mean, std = targets.mean(), targets.std()
    if not std > 0:
        return torch.tensor(torch.nan)
    return torchmetrics.r2_score((logits[:, 0] - mean) / std, (targets - mean) / std)


def _compute_spearman(logits: Tensor, targets: Tensor) -> Tensor:
    return torchmetrics.spearman_corrcoef(logits[:, 0], targets)


def _compute_weighted_accuracy(logits: Tensor, targets: Tensor, sample_weight: Tensor) -> Tensor:
    correct_counts = sample_weight @ (predict_class(logits) == targets).float().T  # Counts are exact in float32.
    return correct_counts.double() / sample_weight.sum(1, keepdim=True)


def _compute_weighted_balanced_accuracy(logits: Tensor, targets: Tensor, sample_weight: Tensor) -> Tensor:
    class_rows = [(targets == class_index).nonzero()[:, 0] for class_index in targets.unique()]
    recalls = [
        _compute_weighted_accuracy(logits[:, rows], targets[rows], sample_weight.index_select(1, rows))
        for rows in class_rows
    ]
    return torch.stack(recalls).nanmean(0)


def _compute_weighted_r2(logits: Tensor, targets: Tensor, sample_weight: Tensor) -> Tensor:
    sample_weight, centered = sample_weight.double(), targets - targets.mean()
    total_squares = sample_weight @ centered.square() - (sample_weight @ centered).square() / sample_weight.sum(1)
    total_squares = torch.where(total_squares > 1e-12 * centered.square().sum(), total_squares, torch.nan)
    return 1 - sample_weight @ (logits[..., 0] - targets).square().T / total_squares[:, None]


def _compute_weighted_f1(logits: Tensor, targets: Tensor, sample_weight: Tensor) -> Tensor:
    predicted_classes, class_f1 = predict_class(logits).T, []
    for class_index in _get_scored_classes(logits, targets):
        is_predicted, is_target = (predicted_classes == class_index).float(), (targets == class_index).float()[:, None]
        true_positives = sample_weight @ (is_predicted * is_target)
        class_f1.append(2 * true_positives / (sample_weight @ (is_predicted + is_target)))
    return torch.stack(class_f1).nanmean(0)


def _compute_weighted_auc(logits: Tensor, targets: Tensor, sample_weight: Tensor) -> Tensor:
    """Return the fraction of positive-negative pairs that are ranked correctly, counting ties half (Mann-Whitney)."""
    class_scores, row_weights, class_aucs = _compute_class_scores(logits), sample_weight.T.contiguous(), []
    for class_index in _get_scored_classes(logits, targets):
        positives, negatives = (targets == class_index).nonzero()[:, 0], (targets != class_index).nonzero()[:, 0]
        positive_weights, discordant_counts = row_weights[positives], []
        for scores in class_scores[..., class_index]:
            thresholds = scores[positives]
            strict_thresholds = thresholds.nextafter(torch.full_like(thresholds, torch.inf))
            false_positives = _sum_weights_above(
                scores, negatives, row_weights, torch.stack([thresholds, strict_thresholds])
            )
            discordant_counts.append(false_positives.mul_(positive_weights).sum((0, 1)) / 2)
        pair_counts = positive_weights.sum(0) * (sample_weight.sum(1) - positive_weights.sum(0))
        class_aucs.append(1 - torch.stack(discordant_counts, 1) / pair_counts[:, None])
    return torch.stack(class_aucs).nanmean(0).clamp(0, 1)


def _compute_weighted_average_precision(logits: Tensor, targets: Tensor, sample_weight: Tensor) -> Tensor:
    """Return the mean, over the positive rows, of the precision with that row's score as the threshold."""
    class_scores, row_weights, class_precisions = _compute_class_scores(logits), sample_weight.T.contiguous(), []
    for class_index in _get_scored_classes(logits, targets):
        positives, negatives = (targets == class_index).nonzero()[:, 0], (targets != class_index).nonzero()[:, 0]
        positive_weights, precision_sums = row_weights[positives], []
        for scores in class_scores[..., class_index]:
            true_positives = _sum_weights_above(scores, positives, row_weights, scores[positives])
            false_positives = _sum_weights_above(scores, negatives, row_weights, scores[positives])
            predicted_positives = false_positives.add_(true_positives).clamp_min_(1)
            precision_sums.append(true_positives.div_(predicted_positives).mul_(positive_weights).sum(0))
        class_precisions.append(torch.stack(precision_sums, 1) / positive_weights.sum(0)[:, None])
    return torch.stack(class_precisions).nanmean(0)


def _sum_weights_above(scores: Tensor, row_indices: Tensor, row_weights: Tensor, thresholds: Tensor) -> Tensor:
    """Sum the weights of the rows in `row_indices` whose score is at or above each threshold.

    `scores` is [rows], `row_weights` is [rows, resamples], and the result is [*thresholds.shape, resamples].
    `embedding_bag` sums the rows between consecutive thresholds, and rows below the lowest threshold are not read.
    """
    negated_scores, order = (-scores[row_indices]).sort()
    bag_ends, bag_indices = torch.searchsorted(negated_scores, -thresholds, right=True).unique(return_inverse=True)
    offsets = torch.nn.functional.pad(bag_ends, (1, 0))
    top_rows = row_indices[order[: offsets[-1]]]
    bag_sums = torch.nn.functional.embedding_bag(top_rows, row_weights, offsets, mode="sum", include_last_offset=True)
    return torch.nn.functional.embedding(bag_indices, bag_sums.cumsum_(0))


def _compute_weighted_spearman(logits: Tensor, targets: Tensor, sample_weight: Tensor) -> Tensor:
    mean_rank = sample_weight.sum(1, keepdim=True) / 2
    target_ranks, correlations = _compute_midranks(targets, sample_weight) - mean_rank, []
    weighted_target_ranks = sample_weight * target_ranks
    target_norm = (weighted_target_ranks * target_ranks).sum(1).sqrt()
    for layer_logits in logits:
        predicted_ranks = _compute_midranks(layer_logits[:, 0], sample_weight) - mean_rank
        predicted_norm = (sample_weight * predicted_ranks.square()).sum(1).sqrt()
        correlations.append((weighted_target_ranks * predicted_ranks).sum(1) / target_norm / predicted_norm)
    return torch.stack(correlations, 1)


def _compute_midranks(values: Tensor, sample_weight: Tensor) -> Tensor:
    """Return weighted ranks [resamples, rows]: the weight of all smaller values plus half the weight of equal ones."""
    sorted_values, order = values.contiguous().sort()
    sorted_weights = sample_weight.gather(1, order.expand_as(sample_weight))
    cumulative_weights = torch.nn.functional.pad(sorted_weights.cumsum(1), (1, 0))
    tie_bounds = (torch.searchsorted(sorted_values, values.contiguous(), right=right) for right in (False, True))
    min_ranks, max_ranks = (cumulative_weights.gather(1, bound.expand(len(sample_weight), -1)) for bound in tie_bounds)
    return (min_ranks + max_ranks) / 2


def _require_binary_counts(
    min_negatives: int = 0, min_positives: int = 0, min_rows: int = 0
) -> Callable[[Tensor, int], bool]:
    """Return a `Metric.has_enough` predicate that requires a binary task with at least these row counts."""

    def has_enough_rows(targets: Tensor, output_count: int) -> bool:
        row_count, positive_count = len(targets), int(targets.sum())
        return (
            output_count == 1
            and positive_count >= min_positives
            and row_count - positive_count >= min_negatives
            and row_count >= min_rows
        )

    return has_enough_rows


def _compute_uniform_chance(targets: Tensor) -> float:
    return 1 / len(targets.unique())


def _compute_prevalence(targets: Tensor) -> float:
    return targets.double().mean().item() if targets.max() <= 1 else _compute_uniform_chance(targets)


# Every registered metric is written to results.json, layers.csv and TensorBoard.
CLASSIFICATION = {
    "accuracy": Metric(_compute_accuracy, _compute_weighted_accuracy, compute_majority_rate, of_decisions=True),
    "balanced_accuracy": Metric(
        _compute_balanced_accuracy, _compute_weighted_balanced_accuracy, _compute_uniform_chance, of_decisions=True
    ),
    "f1": Metric(_compute_f1, _compute_weighted_f1, title="F1", of_decisions=True),
    "auc": Metric(_make_ranking_metric("binary_auroc"), _compute_weighted_auc, lambda _: 0.5, "AUC"),
    "average_precision": Metric(
        _make_ranking_metric("binary_average_precision"),
        _compute_weighted_average_precision,
        _compute_prevalence,
        has_enough=lambda targets, output_count: output_count > 1 or int(targets.sum()) >= _MIN_POSITIVE_COUNT,
    ),
    "recall_at_1pct_fpr": Metric(
        monitor_metrics.compute_recall_at_fpr,
        monitor_metrics.compute_weighted_recall_at_fpr,
        title="Recall at 1% false positives",
        has_enough=_require_binary_counts(min_negatives=100, min_positives=_MIN_POSITIVE_COUNT),
    ),
    "calibration_error": Metric(
        monitor_metrics.compute_calibration_error,
        monitor_metrics.compute_weighted_calibration_error,
        has_enough=_require_binary_counts(min_rows=100),
        deviation=monitor_metrics.compute_calibration_deviation,
    ),
}
REGRESSION = {
    "r2": Metric(_compute_r2, _compute_weighted_r2, lambda _: 0.0, "R²"),
    "spearman": Metric(_compute_spearman, _compute_weighted_spearman, lambda _: 0.0, "Spearman's correlation"),
}
