"""The default estimator: L2-regularized logistic regression, or ridge regression for numeric targets."""

from typing import override

import torch
from torch import Tensor

from probing.probes.estimator import BatchFitResult, Estimator
from probing.probes.linear import LinearProbe
from probing.probes.optim.search import SearchResult, search_regularization
from probing.probes.optim.solver import Problem, solve_problem


class LogisticEstimator(Estimator):
    """An estimator that solves all layers and probes of a batch as one L-BFGS problem on shared features."""

    probe_class = LinearProbe

    @override
    def fit(self, labels: Tensor, masks: Tensor, C: Tensor, warm_start: Tensor | None = None) -> BatchFitResult:
        data = self.standardized
        targets = torch.stack([data.encode_labels(probe_labels) for probe_labels in labels])
        penalty = (1 / C).float()[:, None, None, None].expand(-1, len(masks), 1, 1)
        problem = Problem(data.features, self.loss, targets, masks[:, None].float(), penalty)
        state = problem.build_initial_state()
        if warm_start is not None:
            state = problem.build_state(torch.stack([warm_start, *state.weights.unbind(1)[1:]], 1))
        solution = solve_problem(problem, state)
        return BatchFitResult(
            probes=[data.build_linear_probe(weights) for weights in solution.weights.unbind(1)],
            objective=solution.objective.double() * data.target_scale**2,
            converged=solution.converged,
        )

    @override
    def search_regularization(self, fold_masks: Tensor) -> SearchResult:
        """Select C along a warm-started regularization path, which skips the fits that cannot change the result."""
        data, grid = self.standardized, self.get_regularization_grid(self.config)
        return search_regularization(data.features, self.loss, data.targets, fold_masks, grid, self.max_probe_count)
