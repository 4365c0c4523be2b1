"""The feature matrix that all probes of a layer share, and the preconditioner that is built from its spectrum."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from probing.probes.optim.matrices import MatrixStack, create_matrix_stack


def choose_rank(row_count: int, feature_count: int) -> int:
    """Return the number of eigenvectors in the preconditioner.

    More than 80 cost more time than they save in iterations. The exception is many rows of few features, for which the
    search selects a large C.
    """
    return feature_count if 16 * feature_count <= row_count and feature_count <= 1024 else min(feature_count, 80)


@dataclass(frozen=True)
class FeatureMatrix:
    """The centered features X of each layer, with the leading eigenpairs of X^T X.

    Weights and their gradients are [layers, probes, outputs, features + 1], with the intercept last.
    """

    matrix: MatrixStack  # [layers, rows, features]
    eigenvectors: MatrixStack  # [layers, rank, features]
    eigenvalues: Tensor  # [layers, rank], in decreasing order.
    row_count: int
    feature_count: int

    @classmethod
    def from_tensor(cls, features: Tensor, rank: int | None = None) -> Self:
        """Compute the leading `rank` eigenpairs for centered features [layers, rows, features]."""
        _, row_count, feature_count = features.shape
        matrix, rank = create_matrix_stack(features), rank or choose_rank(row_count, feature_count)
        if feature_count <= min(rank, row_count):
            eigenvalues, rotation = torch.linalg.eigh(features.mT @ features)
            eigenvectors = rotation.mT
        else:  # Subspace iteration, initialized with a sample of the rows (Halko, Martinsson and Tropp 2011).
            # All layers use the same sample, so that a layer's probes do not depend on the other layers in the batch.
            sample_indices = torch.randperm(row_count, generator=torch.Generator().manual_seed(0))[:rank]
            sketch = matrix.multiply_transposed(_orthonormalize_rows(features[:, sample_indices]))
            basis, triangular = torch.linalg.qr(matrix.multiply_left(_orthonormalize_rows(sketch)).mT)
            eigenvalues, rotation = torch.linalg.eigh(triangular @ triangular.mT)
            eigenvectors = (basis @ rotation).mT
        eigenvector_stack = create_matrix_stack(eigenvectors.flip(1).contiguous())
        return cls(matrix, eigenvector_stack, eigenvalues.flip(1).clamp_min(0), row_count, feature_count)

    def select_layers(self, layers: Tensor) -> Self:
        """Return the features at the indices `layers`."""
        matrix, eigenvectors = self.matrix.select_layers(layers), self.eigenvectors.select_layers(layers)
        return replace(self, matrix=matrix, eigenvectors=eigenvectors, eigenvalues=self.eigenvalues[layers])

    def get_principal_axes(self, count: int) -> Tensor:
        """Return the first `count` principal axes, [layers, count, features]."""
        return self.eigenvectors.to_dense()[:, :count]

    def compute_logits(self, weights: Tensor) -> Tensor:
        """Return the logits [layers, probes, outputs, rows] for `weights`."""
        return _apply_flattened(self.matrix.multiply_transposed, weights[..., :-1]).add_(weights[..., -1:])

    def compute_gradient(self, residuals: Tensor) -> Tensor:
        """Apply the transpose of `compute_logits` to residuals [layers, probes, outputs, rows]."""
        return torch.cat([_apply_flattened(self.matrix.multiply_left, residuals), residuals.sum(-1, keepdim=True)], -1)

    def precondition_gradient(self, gradient: Tensor, curvature: Tensor, penalty: Tensor) -> Tensor:
        """Multiply `gradient` by the inverse of the approximate Hessian `curvature * X^T X + penalty * I`.

        The approximation assumes that every row has its output's mean `curvature`, and that all eigenvalues beyond the
        rank equal the last computed one.
        """
        coef_gradient, intercept_gradient = gradient[..., :-1], gradient[..., -1:]
        leading_scale = (curvature * self.eigenvalues[:, None, None] + penalty).reciprocal()
        tail_scale = (curvature * self.eigenvalues[:, None, None, -1:] + penalty).reciprocal()
        coordinates = _apply_flattened(self.eigenvectors.multiply_transposed, coef_gradient)
        coef_step = _apply_flattened(self.eigenvectors.multiply_left, coordinates * (leading_scale - tail_scale))
        coef_step.addcmul_(coef_gradient, tail_scale)
        return torch.cat([coef_step, intercept_gradient / (curvature * self.row_count)], -1)


def _apply_flattened(multiply: Callable[[Tensor], Tensor], left: Tensor) -> Tensor:
    """Call `multiply` with the probe and output axes of `left` merged, so that a layer needs one matrix product."""
    return multiply(left.flatten(1, 2)).unflatten(1, left.shape[1:3])


def _orthonormalize_rows(matrices: Tensor) -> Tensor:
    """Return an orthonormal basis of the row space of each of matrices [layers, rows, columns]."""
    return torch.linalg.qr(matrices.mT).Q.mT
