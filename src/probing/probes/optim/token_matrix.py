"""The standardized tokens of one layer, and the Gauss-Newton preconditioner of the probes that pool them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from probing.extraction.storage.token_rows import Segments
from probing.probes.optim.matrices import MatrixStack, create_matrix_stack

_RELATIVE_RIDGE = 1e-5  # A fraction of a Gram matrix's trace, which keeps it positive definite in float32.


@dataclass(frozen=True)
class TokenMatrix:
    """Weights are [probes, channels, features + 1], the intercept last. Logits are [probes, channels, tokens]."""

    tokens: Tensor  # [tokens, features]
    segments: Segments

    def compute_logits(self, weights: Tensor) -> Tensor:
        """Return the token logits of `weights`."""
        logits = self._stack.multiply_transposed(weights[..., :-1].flatten(0, 1)[None])
        return logits[0].unflatten(0, weights.shape[:2]).add_(weights[..., -1:])

    def compute_gradient(self, token_gradient: Tensor) -> Tensor:
        """Apply the transpose of `compute_logits`."""
        gradient = self._stack.multiply_left(token_gradient.flatten(0, 1)[None])
        return torch.cat([gradient[0].unflatten(0, token_gradient.shape[:2]), token_gradient.sum(-1, keepdim=True)], -1)

    def build_preconditioner(self, token_weights: Tensor, penalty: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function that multiplies by the inverse of `A^T A + penalty * I`, separately for each channel.

        Row i of A is the sum of row i's tokens, weighted by `token_weights` [probes or 1, channels, tokens]. The
        intercept has a penalty of 1 here. The Woodbury identity limits the work to the smaller dimension of A.
        """
        indices, starts = torch.arange(len(self.tokens), device=self.tokens.device), self.segments.offsets[:-1]
        sums = [
            functional.embedding_bag(indices, self.tokens, starts, mode="sum", per_sample_weights=weights)
            for weights in token_weights.flatten(0, 1)
        ]
        intercept_sums = self.segments.reduce_tokens(token_weights, "sum")[..., None]
        scale = functional.pad(penalty.rsqrt().expand(self.tokens.shape[1]), (0, 1), value=1)
        factor = torch.cat([torch.stack(sums).unflatten(0, token_weights.shape[:2]), intercept_sums], -1).mul_(scale)
        if factor.shape[-2] > factor.shape[-1]:
            factor = _factorize_gram(factor.mT, min_ridge=1e-6).mT
        basis = torch.linalg.solve_triangular(_factorize_gram(factor, min_ridge=1), factor, upper=False)

        def precondition(gradient: Tensor) -> Tensor:
            # [probes or 1, channels, 1 or probes, features + 1], so that a shared basis is read once.
            vectors = (gradient * scale).unflatten(0, (len(basis), -1)).transpose(1, 2)
            return (vectors - vectors @ basis.mT @ basis).transpose(1, 2).flatten(0, 1) * scale

        return precondition

    @cached_property
    def _stack(self) -> MatrixStack:
        return create_matrix_stack(self.tokens[None])


def _factorize_gram(matrices: Tensor, min_ridge: float) -> Tensor:
    """Return the lower Cholesky factor of `matrices @ matrices.mT` plus a ridge."""
    gram = matrices @ matrices.mT
    diagonal = gram.diagonal(dim1=-2, dim2=-1)
    diagonal += min_ridge + _RELATIVE_RIDGE * diagonal.sum(-1, keepdim=True)
    return torch.linalg.cholesky(gram)
