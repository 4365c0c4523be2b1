"""Standardization of the training rows, and conversion of fitted weights back to the raw activation space."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from probing.probes.linear import LinearProbe
from probing.probes.optim.features import FeatureMatrix
from probing.probes.optim.losses import Loss

_PCA_COMPONENT_COUNT = 50


@dataclass(frozen=True)
class StandardizedData:
    """Standardized training rows, with the statistics that invert the standardization."""

    features: FeatureMatrix  # (activations - feature_mean) / feature_scale
    loss: Loss
    train_labels: Tensor  # [training rows]
    feature_mean: Tensor  # [layers, 1, features]
    feature_scale: Tensor  # [layers, 1, features]
    target_mean: Tensor | float  # 0 for classification.
    target_scale: Tensor | float  # 1 for classification.

    @classmethod
    def from_activations(
        cls, activations: Tensor, labels: Tensor, row_indices: Tensor, loss: Loss, rescale: bool
    ) -> Self:
        """Standardize the `row_indices` of activations [layers, rows, features] and labels [rows]."""
        features, mean, scale = standardize_rows(activations, row_indices, rescale)
        labels = labels[row_indices]
        return cls(FeatureMatrix.from_tensor(features), loss, labels, mean, scale, *_compute_target_statistics(labels))

    def with_labels(self, train_labels: Tensor, loss: Loss) -> Self:
        """Return the same features with the labels [training rows] of another target."""
        target_mean, target_scale = _compute_target_statistics(train_labels)
        return replace(self, loss=loss, train_labels=train_labels, target_mean=target_mean, target_scale=target_scale)

    @property
    def targets(self) -> Tensor:
        """The encoded training labels, [outputs, training rows]."""
        return self.encode_labels(self.train_labels)

    def encode_labels(self, labels: Tensor) -> Tensor:
        """Convert labels [training rows] to standardized float32 targets [outputs, training rows]."""
        return ((self.loss.encode_labels(labels) - self.target_mean) / self.target_scale).float().contiguous()

    def build_linear_probe(self, weights: Tensor) -> LinearProbe:
        """Convert the solver's weights [layers, outputs, features + 1] to a probe on raw activations."""
        weights = weights.double() * self.target_scale
        return self._to_raw_space(weights[..., :-1], weights[..., -1] + self.target_mean)

    def build_pca_projection(self) -> LinearProbe:
        """Return the map from raw activations to the leading principal components of the training rows."""
        return self._to_raw_space(self.features.get_principal_axes(_PCA_COMPONENT_COUNT), 0.0)

    def _to_raw_space(self, coef: Tensor, intercept: Tensor | float) -> LinearProbe:
        weight = (coef / self.feature_scale).float()
        return LinearProbe(weight, intercept - (weight.double() * self.feature_mean).sum(-1))


def _compute_target_statistics(labels: Tensor) -> tuple[Tensor | float, Tensor | float]:
    # Ridge weights are linear in the targets, so the targets can be standardized to a range that suits float32.
    return (labels.mean(), labels.std().clamp_min(1e-300)) if labels.is_floating_point() else (0.0, 1.0)


def standardize_rows(activations: Tensor, row_indices: Tensor, rescale: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the standardized rows [layers, rows, features] in float32, and their mean and scale [layers, 1, features].

    With `rescale=False` the rows are only centered, which changes nothing but the unpenalized intercept.
    """
    features = torch.empty(len(activations), len(row_indices), activations.shape[2], device=activations.device)
    mean, scale = torch.empty_like(features[:, :1]), torch.ones_like(features[:, :1])
    for layer, layer_features in enumerate(features):  # Looping over layers avoids a second copy of all activations.
        layer_features.copy_(activations[layer].index_select(0, row_indices))
        mean[layer] = layer_features.mean(0)
        layer_features -= mean[layer]
        if rescale:
            std = layer_features.square().mean(0).sqrt()
            # The std of a constant feature is rounding error, which must not be amplified.
            scale[layer] = torch.where(std > 2e-6 * mean[layer].abs(), std, 1)
            layer_features /= scale[layer]
    return features, mean, scale
