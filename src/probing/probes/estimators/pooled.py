"""The estimator of token-pooled probes."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, override

import torch
from torch import Tensor

from probing.extraction.storage.token_rows import TokenRows
from probing.probes.estimator import BatchFitResult, Estimator
from probing.probes.optim.pooled_solver import (
    TEMPERATURE,
    PooledProblem,
    pool_attention,
    pool_log_mean_exp,
    solve_pooled_problem,
)
from probing.probes.optim.search import OVERFIT_RATIO, SearchResult
from probing.probes.optim.solver import TOLERANCE
from probing.probes.optim.token_matrix import TokenMatrix
from probing.probes.pooled import AttentionProbe, LogMeanExpProbe, PooledProbe
from probing.probes.standardization import StandardizedData, standardize_rows

# For probes that are scored but not stored. It is tighter than the linear search's, because a small gradient says less
# about an objective that is not convex.
SCORING_TOLERANCE = 1e-3


class _PathPoint(NamedTuple):
    """The folds' probes at one value of C."""

    C: float
    held_out_loss: float
    weights: Tensor  # [folds, channels, features + 1]
    logits: Tensor  # [folds, outputs, training rows]
    converged: Tensor  # [folds]


@dataclass(frozen=True)
class PooledEstimator(Estimator):
    """An estimator that solves the probes of a batch as columns of one problem on the tokens of a single layer.

    `activations` holds each row's mean token, which serves only the principal components.
    """

    probe_class = PooledProbe

    token_rows: TokenRows = field(kw_only=True)

    @override
    def fit(self, labels: Tensor, masks: Tensor, C: Tensor, warm_start: Tensor | None = None) -> BatchFitResult:
        problem = self.build_problem(labels, masks, C.item())
        weights = problem.build_initial_weights()
        tolerance = weights.new_full((len(masks), 1, 1), TOLERANCE)
        if warm_start is not None:
            weights[0] = warm_start
            tolerance[1:] = SCORING_TOLERANCE  # The control. Fitting random labels precisely takes the most iterations.
        state, converged = solve_pooled_problem(problem, weights, tolerance)
        return BatchFitResult(
            probes=[self.build_probe(weights) for weights in state.weights.split(1)],
            objective=state.objective.view(1, -1).double() * self.standardized.target_scale**2,
            converged=converged[None],
        )

    @override
    def search_regularization(self, fold_masks: Tensor) -> SearchResult:
        """Select C along a warm-started regularization path, which ends once the probes clearly overfit."""
        path: list[_PathPoint] = []
        for C in self.get_regularization_grid(self.config):
            max_loss = OVERFIT_RATIO * min((point.held_out_loss for point in path), default=torch.inf)
            path.append(self._solve_folds(fold_masks, C, path[-1].weights if path else None, max_loss))
            if path[-1].held_out_loss > max_loss:
                break
        best = min(path, key=lambda point: point.held_out_loss)
        return SearchResult(
            C=fold_masks.new_tensor([best.C], dtype=torch.float64),
            loss=best.logits.new_tensor([best.held_out_loss / len(self.train_indices)]),
            fold_logits=best.logits[None, :, 0],
            converged=best.converged.all()[None],
            warm_start=best.weights.mean(0),
        )

    def build_problem(self, labels: Tensor, masks: Tensor, C: float) -> PooledProblem:
        """Return the problem for `labels` and `masks`, which are [probes, training rows]."""
        features, data = self._training_tokens
        targets = torch.stack([data.encode_labels(probe_labels) for probe_labels in labels])
        pooling = pool_attention if self.config.pooling == "attention" else pool_log_mean_exp
        sample_weight, penalty = masks[:, None].float(), targets.new_tensor(1 / C)
        return PooledProblem(features, pooling, self.loss, targets, sample_weight, penalty)

    def build_probe(self, weights: Tensor) -> PooledProbe:
        """Convert the solver's weights [1, channels, features + 1] to a probe on raw activations."""
        features, data = self._training_tokens
        max_token_count = features.segments.token_counts.max()[None]
        if self.config.pooling == "attention":
            values, keys = weights.chunk(2, 1)
            linear = data.build_linear_probe(values)
            return AttentionProbe(linear.weight, linear.bias, max_token_count, keys[..., :-1] / data.feature_scale)
        linear = data.build_linear_probe(weights)
        temperature = weights.new_tensor([TEMPERATURE * float(data.target_scale)])
        return LogMeanExpProbe(linear.weight, linear.bias, max_token_count, temperature)

    @cached_property
    def _training_tokens(self) -> tuple[TokenMatrix, StandardizedData]:
        """The standardized tokens of the training rows, and the statistics that invert the standardization."""
        segments, token_indices = self.token_rows.segments.select_rows(self.train_indices)
        tokens, mean, scale = standardize_rows(self.token_rows.tokens, token_indices, self.config.standardize)
        return TokenMatrix(tokens[0], segments), replace(self.standardized, feature_mean=mean, feature_scale=scale)

    def _solve_folds(self, fold_masks: Tensor, C: float, start: Tensor | None, max_loss: float) -> _PathPoint:
        """Fit all folds coarsely from the weights `start`, and stop early above the held-out loss `max_loss`."""
        labels, held_out_loss, batches = self.labels[self.train_indices], 0.0, []
        for folds in torch.arange(len(fold_masks), device=labels.device).split(self.max_probe_count):
            problem = self.build_problem(labels.expand(len(folds), -1), fold_masks[folds], C)
            problem = replace(problem, shares_preconditioner=True)
            weights = problem.build_initial_weights() if start is None else start[folds]
            state, converged = solve_pooled_problem(problem, weights, SCORING_TOLERANCE, max_loss)
            held_out_loss += problem.compute_held_out_loss(state).item()
            batches.append((state.weights, state.logits, converged))
        return _PathPoint(C, held_out_loss, *map(torch.cat, zip(*batches)))
