"""The losses for binary, multi-class and regression probes.

A probe minimizes `sum of row losses + |coef|^2 / (2 * C)`, with an unpenalized intercept. Logits and targets are
[..., outputs, rows]. For each loss, the gradient with respect to the logits is `predict(logits) - targets`.
"""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional


class Loss(Protocol):
    """A loss with the derivatives that the solver needs."""

    def encode_labels(self, labels: Tensor) -> Tensor:
        """Convert labels [rows] to targets [outputs, rows]."""

    def predict(self, logits: Tensor) -> Tensor:
        """Convert logits to probabilities, or to regression values."""

    def fit_intercept_only(self, targets: Tensor, sample_weight: Tensor) -> Tensor:
        """Return constant logits [..., outputs, 1] that approximately fit the rows with nonzero `sample_weight`."""

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return each row's loss, [..., 1, rows]."""

    def compute_hessian_diagonal(self, predictions: Tensor) -> Tensor:
        """Return the diagonal of each row's Hessian with respect to its logits."""

    def compute_hessian_product(self, predictions: Tensor, logit_direction: Tensor) -> Tensor:
        """Multiply each row's Hessian by `logit_direction`."""


class BinaryCrossEntropy:
    """The loss of logistic regression, whose single output is the logit of the positive class."""

    def encode_labels(self, labels: Tensor) -> Tensor:
        return labels[None]

    def predict(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def fit_intercept_only(self, targets: Tensor, sample_weight: Tensor) -> Tensor:
        return ((targets @ sample_weight.mT + 0.5) / (sample_weight.sum(-1, keepdim=True) + 1)).logit()

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return functional.softplus(logits * (1 - 2 * targets))

    def compute_hessian_diagonal(self, predictions: Tensor) -> Tensor:
        return torch.addcmul(predictions, predictions, predictions, value=-1)

    def compute_hessian_product(self, predictions: Tensor, logit_direction: Tensor) -> Tensor:
        return self.compute_hessian_diagonal(predictions).mul_(logit_direction)


class SoftmaxCrossEntropy(BinaryCrossEntropy):
    """The loss of multinomial logistic regression, with one output per class."""

    def __init__(self, class_count: int) -> None:
        self.class_count = class_count

    def encode_labels(self, labels: Tensor) -> Tensor:
        return functional.one_hot(labels, self.class_count).T

    def predict(self, logits: Tensor) -> Tensor:
        return logits.softmax(-2)

    def fit_intercept_only(self, targets: Tensor, sample_weight: Tensor) -> Tensor:
        log_counts = (targets @ sample_weight.mT + 0.5).log()
        return log_counts - log_counts.mean(-2, keepdim=True)

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return -(logits.log_softmax(-2) * targets).sum(-2, keepdim=True)

    def compute_hessian_product(self, predictions: Tensor, logit_direction: Tensor) -> Tensor:
        return (logit_direction - (predictions * logit_direction).sum(-2, keepdim=True)).mul_(predictions)


class SquaredError:
    """The loss of ridge regression. scikit-learn's `alpha` equals 1 / C."""

    def encode_labels(self, labels: Tensor) -> Tensor:
        return labels[None]

    def predict(self, logits: Tensor) -> Tensor:
        return logits

    def fit_intercept_only(self, targets: Tensor, sample_weight: Tensor) -> Tensor:
        """Return the mean target, without rounding error if all targets are equal.

        In that case the optimal objective is 0, which no iteration could reach within a relative tolerance.
        """
        minimum = targets.masked_fill(sample_weight == 0, torch.inf).amin(-1, keepdim=True)
        return minimum + (targets - minimum) @ sample_weight.mT / sample_weight.sum(-1, keepdim=True)

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (logits - targets).square() / 2

    def compute_hessian_diagonal(self, predictions: Tensor) -> Tensor:
        return torch.ones_like(predictions)

    def compute_hessian_product(self, predictions: Tensor, logit_direction: Tensor) -> Tensor:
        return logit_direction.clone()


def create_loss(class_count: int) -> Loss:
    """Return the loss for `class_count` classes, where 0 means regression."""
    if class_count == 0:
        return SquaredError()
    return BinaryCrossEntropy() if class_count == 2 else SoftmaxCrossEntropy(class_count)
