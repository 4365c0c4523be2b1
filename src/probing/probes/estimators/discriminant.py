"""Linear discriminant analysis with a fitted temperature, for more classes than a softmax regression scales to."""

import torch
from torch import Tensor

from probing.probes.optim.losses import Loss

_BISECTION_ITERATIONS = 20


def fit_discriminant(features: Tensor, labels: Tensor, loss: Loss, C: Tensor) -> tuple[Tensor, Tensor]:
    """Fit a softmax model whose logits are the log class fractions plus a multiple of the discriminant scores.

    The multiple minimizes the objective of losses.py. Its iterations use the scores, not the features.

    Args:
        features: [layers, rows, features], centered.
        labels: [rows], class indices.
        loss: The softmax loss.
        C: [layers], the inverse regularization strength.

    Returns:
        The weights [layers, classes, features + 1] with the intercept last, and the objective [layers].
    """
    targets = loss.encode_labels(labels).float().contiguous()
    class_means = targets @ features / targets.sum(1, keepdim=True).clamp_min(1)
    coef = torch.linalg.solve(_estimate_covariance(features - class_means[:, labels]), class_means.mT.double()).mT
    intercept = -(coef * class_means).sum(-1, keepdim=True) / 2
    scores = coef.float() @ features.mT + intercept.float()
    log_prior = loss.fit_intercept_only(targets, torch.ones_like(targets[:1]))
    penalty = (coef.square().sum((1, 2)) / C).float()[:, None, None]

    def compute_objective(scale: Tensor) -> Tensor:
        row_losses = loss.compute_loss(torch.addcmul(log_prior, scores, scale), targets)
        return row_losses.sum(-1, keepdim=True) + penalty * scale.square() / 2

    # The objective is convex in the scale. Above `high`, the penalty alone exceeds the objective at a scale of 0.
    low = torch.zeros_like(penalty)
    high = torch.where(penalty > 0, (2 * compute_objective(low) / penalty).sqrt(), 0)
    for _ in range(_BISECTION_ITERATIONS):
        middle = (low + high) / 2
        residuals = loss.predict(torch.addcmul(log_prior, scores, middle)).sub_(targets)
        is_increasing = residuals.mul_(scores).sum((1, 2), keepdim=True) + penalty * middle > 0
        low, high = torch.where(is_increasing, low, middle), torch.where(is_increasing, middle, high)
    return torch.cat([low * coef, low * intercept + log_prior], -1), compute_objective(low)[:, 0, 0]


def _estimate_covariance(residuals: Tensor) -> Tensor:
    """Return the covariance of `residuals` [layers, rows, features] with OAS shrinkage (Chen et al. 2010).

    Adding 1 / rows to the diagonal keeps it invertible if every class has a single row.
    """
    _, row_count, feature_count = residuals.shape
    covariance = (residuals.mT @ residuals).double() / row_count
    mean_variance = covariance.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
    mean_square = covariance.square().mean((1, 2), keepdim=True)
    denominator = (row_count + 1) * (mean_square - mean_variance.square() / feature_count)
    shrinkage = torch.where(denominator > 0, (mean_square + mean_variance.square()) / denominator, 1).clamp_max(1)
    identity = torch.eye(feature_count, dtype=torch.float64, device=residuals.device)
    return (1 - shrinkage) * covariance + (shrinkage * mean_variance + 1 / row_count) * identity
