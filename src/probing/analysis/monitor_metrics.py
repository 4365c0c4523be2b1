"""Metrics for a binary probe that is used as a monitor. The tensor shapes are documented in metrics.py."""

# Importing torchmetrics takes seconds, and loading a finished run does not need it.
__lazy_modules__ = ["torchmetrics.functional"]

import numpy as np
import torch
import torchmetrics.functional as torchmetrics
from torch import Tensor

CALIBRATION_BINS = 10  # The number of equal-width probability bins.
_MAX_FALSE_POSITIVE_RATE = 0.01


def compute_recall_at_fpr(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the highest recall at a false positive rate of at most 1%."""
    # torchmetrics applies a sigmoid to scores outside [0, 1], which rounds large logits into ties. Ranks avoid that.
    ranks = logits[:, 0].unique(return_inverse=True)[1] / len(targets)
    false_positive_rates, recalls, _ = torchmetrics.classification.binary_roc(ranks, targets)
    return recalls[false_positive_rates <= _MAX_FALSE_POSITIVE_RATE + 1e-9].max()


def compute_weighted_recall_at_fpr(logits: Tensor, targets: Tensor, sample_weight: Tensor) -> Tensor:
    """Return the weighted fraction of positives that outscore the first negative beyond a 1% false positive rate."""
    positive_weights, negative_weights = (
        sample_weight.index_select(1, (targets == label).nonzero()[:, 0]) for label in (1, 0)
    )
    negative_totals = negative_weights.sum(1, keepdim=True).double()
    max_false_positives = (_MAX_FALSE_POSITIVE_RATE * negative_totals + 1e-9).floor().float()
    # A sampled negative has a weight of at least 1, so the cutoff is almost always among the top-scoring negatives.
    # The extra candidates allow for negatives with weight 0.
    candidate_count = 4 * int(max_false_positives.max()) + 32
    layer_recalls = []
    for scores in logits[..., 0]:
        negative_scores, order = scores[targets == 0].sort(descending=True)
        false_positives = negative_weights[:, order[:candidate_count]].cumsum(1)
        if (false_positives[:, -1:] <= max_false_positives).any():
            false_positives = negative_weights[:, order].cumsum(1)
        cutoff_indices = (false_positives <= max_false_positives).sum(1, keepdim=True).clamp_max(len(order) - 1)
        # A positive outscores the negatives from its bin's index on. The last bin is below every resample's cutoff.
        cutoff_scores = negative_scores[: int(cutoff_indices.max()) + 1]
        bin_indices = torch.searchsorted(-cutoff_scores, -scores[targets == 1], right=True)
        bin_weights = positive_weights.new_zeros(len(sample_weight), len(cutoff_scores) + 1)
        bin_weights.scatter_add_(1, bin_indices.expand_as(positive_weights), positive_weights)
        true_positives = bin_weights.cumsum(1).gather(1, cutoff_indices)[:, 0]
        layer_recalls.append(true_positives / positive_weights.sum(1))
    return torch.stack(layer_recalls, 1)


def compute_calibration_error(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the expected calibration error of the positive class's probability."""
    probabilities = logits[:, 0].sigmoid().clamp_max(1 - 1e-9)  # torchmetrics puts exactly 1 in an additional bin.
    return torchmetrics.classification.binary_calibration_error(probabilities, targets, CALIBRATION_BINS)


def compute_weighted_calibration_error(logits: Tensor, targets: Tensor, sample_weight: Tensor) -> Tensor:
    """Return the expected calibration error for each resample and layer."""
    return _compute_residual_norm(logits, targets, sample_weight, subtracts_observed=False)


def compute_calibration_deviation(logits: Tensor, targets: Tensor, sample_weight: Tensor) -> Tensor:
    """Return the L1 distance between each resample's residuals by probability bin and the observed ones."""
    return _compute_residual_norm(logits, targets, sample_weight, subtracts_observed=True)


def _compute_residual_norm(logits: Tensor, targets: Tensor, sample_weight: Tensor, subtracts_observed: bool) -> Tensor:
    """Return the L1 norm [resamples, layers] of the residuals, summed per bin and divided by the total weight."""
    row_weights, weight_totals, layer_errors = sample_weight.double(), sample_weight.sum(1, keepdim=True), []
    for probabilities in logits[..., 0].double().sigmoid():
        bin_indices = (probabilities * CALIBRATION_BINS).long().clamp_max(CALIBRATION_BINS - 1)
        binned_residuals = torch.nn.functional.one_hot(bin_indices) * (targets - probabilities)[:, None]
        observed_residuals = binned_residuals.mean(0) if subtracts_observed else 0
        layer_errors.append((row_weights @ binned_residuals / weight_totals - observed_residuals).abs().sum(1))
    return torch.stack(layer_errors, 1)


def compute_precision_recall_curve(is_positive: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the recall and the precision at each threshold that increases the recall, starting from recall 0."""
    thresholds = np.unique(probabilities[is_positive])[::-1]
    true_positives, predicted_positives = (
        len(scores) - np.sort(scores).searchsorted(thresholds) for scores in (probabilities[is_positive], probabilities)
    )
    return np.r_[0, true_positives / is_positive.sum()], np.r_[1, true_positives / predicted_positives]


def compute_calibration_curve(
    is_positive: np.ndarray, probabilities: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean probability, the fraction of positives and the row count of each non-empty calibration bin."""
    bin_indices = np.minimum(probabilities * CALIBRATION_BINS // 1, CALIBRATION_BINS - 1)
    _, inverse, row_counts = np.unique(bin_indices, return_inverse=True, return_counts=True)
    return np.bincount(inverse, probabilities) / row_counts, np.bincount(inverse, is_positive) / row_counts, row_counts
