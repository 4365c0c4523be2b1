"""Least-squares concept erasure (LEACE; Belrose et al. 2023), with one eraser per layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_ROWS_PER_CHUNK = 4096
_MIN_SHRINKAGE = 1e-10  # Keeps a singular covariance, such as that of LayerNorm outputs, positive definite.
_MIN_RELATIVE_STD = 1e-3  # Relative to the median feature, so that rounding noise is not scaled to unit variance.
_RANK_TOLERANCE = 1e-12  # For eigenvalues on the scale of a correlation matrix.


@dataclass(frozen=True)
class Eraser:
    """The affine map `x - (x - mean) @ dual_basis.T @ basis` of each layer: an oblique projection in low-rank form.

    On the training rows, the output has zero covariance with the concept, so no linear model predicts the concept
    better than a constant does. The map does not take the concept as an input.
    """

    basis: Tensor  # [layers, rank, features]: spans the directions in which the activations covary with the concept.
    dual_basis: Tensor  # [layers, rank, features]: computes an activation's coordinates in `basis`.
    mean: Tensor  # [layers, features]: the mean of the training rows.

    def __call__(self, activations: Tensor) -> Tensor:
        """Erase the concept from activations [layers, rows, features]. The output has at least float32 precision."""
        return activations + self.compute_update(activations)

    def compute_update(self, activations: Tensor) -> Tensor:
        """Return the vectors [layers, rows, features] that erasure adds to `activations`."""
        return (self.mean[:, None] - activations.to(self.mean.dtype)) @ self.dual_basis.mT @ self.basis

    def select_layers(self, indices: Sequence[int]) -> Self:
        """Return the erasers at `indices` of the layer axis."""
        return type(self)(*(tensor[list(indices)] for tensor in vars(self).values()))

    def to(self, device: torch.device | str) -> Self:
        """Return this eraser with its tensors on `device`."""
        return type(self)(*(tensor.to(device) for tensor in vars(self).values()))

    @classmethod
    def concatenate_layers(cls, chunks: Sequence[Self]) -> Self:
        """Concatenate `chunks` along the layer axis."""
        return cls(*(torch.cat(tensors) for tensors in zip(*(vars(chunk).values() for chunk in chunks))))


def fit_eraser(activations: Tensor, concept: Tensor, train_indices: Tensor, shrinkage: float | None = None) -> Eraser:
    """Fit LEACE at every layer on the rows in `train_indices`. No other row of either tensor is read.

    Args:
        activations: [layers, rows, features].
        concept: [rows, columns], such as one-hot labels, numbers, or both. Constant and collinear columns are ignored,
            and the eraser's rank is that of the centered training rows.
        train_indices: [training rows].
        shrinkage: The weight, from 0 to 1, of the diagonal in the covariance that whitens the activations. The default
            is the Ledoit-Wolf estimate, which keeps the edits of new rows small when there are few rows per feature.
            With 0, the result is unregularized LEACE. The training rows are erased exactly with any value.
    """
    return fit_erasers(activations, [concept.to(train_indices.device)[train_indices]], train_indices, shrinkage)[0]


def fit_erasers(
    activations: Tensor, train_concepts: Sequence[Tensor], train_indices: Tensor, shrinkage: float | None = None
) -> list[Eraser]:
    """Fit one eraser for each of `train_concepts` [training rows, columns], factorizing each covariance only once."""
    whitened = [_whiten_concept(concept.to(activations.device)) for concept in train_concepts]
    ranks, concepts = [concept.shape[1] for concept in whitened], torch.cat(whitened, 1)
    dtype = torch.promote_types(activations.dtype, torch.float32)
    layer_erasers = []
    for layer_activations in activations:
        rows = layer_activations[train_indices].to(dtype)
        std, mean = torch.std_mean(rows, 0, correction=0)
        std = std.clamp_min(_MIN_RELATIVE_STD * std.median()).double()
        std = torch.where(std > 0, std, 1)
        cross_covariance, coef = _regress_concepts(rows, mean.double(), std, concepts, shrinkage)
        erasers = []
        for basis, concept_coef in zip(cross_covariance.T.split(ranks), coef.T.split(ranks)):
            # The eigenvalues of this product are the squared canonical correlations of activations and concept.
            dual_basis = torch.linalg.pinv(concept_coef @ basis.T, atol=_RANK_TOLERANCE) @ concept_coef
            erasers.append(Eraser((basis * std)[None].to(dtype), (dual_basis / std)[None].to(dtype), mean[None]))
        layer_erasers.append(erasers)
    return [Eraser.concatenate_layers(chunks) for chunks in zip(*layer_erasers)]


def _whiten_concept(concept: Tensor) -> Tensor:
    """Return centered, uncorrelated float64 columns [rows, rank] of unit variance that span those of `concept`."""
    concept = concept[:, (concept != concept[0]).any(0)].double()
    centered = concept - concept.mean(0)
    standardized = centered / centered.square().mean(0).sqrt()
    eigenvalues, eigenvectors = torch.linalg.eigh(standardized.T @ standardized / len(concept))
    is_nonzero = eigenvalues > _RANK_TOLERANCE * len(eigenvalues)
    return standardized @ (eigenvectors[:, is_nonzero] * eigenvalues[is_nonzero].rsqrt())


def _regress_concepts(
    rows: Tensor, mean: Tensor, std: Tensor, concepts: Tensor, shrinkage: float | None
) -> tuple[Tensor, Tensor]:
    """Return Cov(X, Z) and the shrunk Cov(X)^-1 Cov(X, Z), each [features, columns], for the standardized `rows` X."""
    row_count, feature_count = rows.shape
    if row_count < feature_count:  # The Gram matrix of the rows is smaller, and has the same nonzero eigenvalues.
        standardized = (rows - mean) / std
        gram = standardized @ standardized.T / row_count
        factor = _factorize_shrunk(gram, standardized.square().sum(1), feature_count, shrinkage)
        projection = standardized.T / row_count
        return projection @ concepts, projection @ torch.cholesky_solve(concepts, factor)

    covariance = std.new_zeros(feature_count, feature_count)
    cross_covariance, squared_norms = std.new_zeros(feature_count, concepts.shape[1]), []
    for row_chunk, concept_chunk in zip(rows.split(_ROWS_PER_CHUNK), concepts.split(_ROWS_PER_CHUNK)):
        standardized = (row_chunk - mean).div_(std)
        covariance.addmm_(standardized.T, standardized, alpha=1 / row_count)
        cross_covariance.addmm_(standardized.T, concept_chunk, alpha=1 / row_count)
        squared_norms.append(standardized.norm(dim=1).square())
    factor = _factorize_shrunk(covariance, torch.cat(squared_norms), feature_count, shrinkage)
    return cross_covariance, torch.cholesky_solve(cross_covariance, factor)


def _factorize_shrunk(gram: Tensor, squared_norms: Tensor, feature_count: int, shrinkage: float | None) -> Tensor:
    """Return the Cholesky factor of `gram`, which is X'X / rows or XX' / rows, shrunk toward the identity."""
    if shrinkage is None:  # Ledoit and Wolf (2004): the sampling variance over the squared distance to the target.
        gram_norm = gram.square().sum().item()
        variance = (squared_norms.square().mean().item() - gram_norm) / len(squared_norms)
        distance = gram_norm - gram.trace().item() ** 2 / feature_count
        shrinkage = min(variance / distance, 1) if distance > 0 else 1
    shrinkage = max(shrinkage, _MIN_SHRINKAGE)
    shrunk = gram * (1 - shrinkage)
    shrunk.diagonal().add_(shrinkage)
    return torch.linalg.cholesky(shrunk)
