"""Cross-validated selection of each layer's C along a warm-started regularization path.

C increases along the grid, and each coarse fit starts from the previous solution. A layer leaves the path once it
clearly overfits, which skips the largest values of C, whose fits are by far the slowest. Only near ties are then
solved to a fine tolerance.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from probing.probes.optim.features import FeatureMatrix
from probing.probes.optim.losses import Loss
from probing.probes.optim.solver import Problem, SolverState, solve_problem

_COARSE_TOLERANCE, _FINE_TOLERANCE = 1e-2, 1e-4
# Both ratios are relative to the lowest held-out loss.
OVERFIT_RATIO = 1.1  # After a smaller increase, the loss may still decrease at a larger C.
_NEAR_TIE_RATIO = 1.02


class SearchResult(NamedTuple):
    """The selected C of each layer, and the cross-validation results at that C."""

    C: Tensor  # [layers]
    loss: Tensor  # [layers]: the mean loss on the held-out rows.
    fold_logits: Tensor  # [layers, folds, rows]: the first output of each fold's probe.
    converged: Tensor  # [layers]
    warm_start: Tensor | None = None  # Initial weights for the final fit, in the estimator's own layout.


def search_regularization(
    features: FeatureMatrix,
    loss: Loss,
    targets: Tensor,
    fold_masks: Tensor,
    candidates: Sequence[float],
    max_probe_count: int,
    target_count: int = 1,
) -> SearchResult:
    """Select the C with the lowest held-out loss for each layer. The warm start is the mean of the folds' weights.

    Args:
        features: The standardized training rows.
        loss: The loss of the task.
        targets: [outputs, rows], or [layers, outputs, rows] for the features of `repeat_features`.
        fold_masks: [folds, rows], True for the rows that each fold trains on.
        candidates: The values of C, in increasing order.
        max_probe_count: The maximum number of folds that are solved in one batch.
        target_count: The number of consecutive layers that are the targets of one layer of the model.
    """
    device, fold_count = targets.device, len(fold_masks)
    grid = torch.tensor(candidates, dtype=torch.float64, device=device)
    all_layers = torch.arange(len(features.eigenvalues), device=device)
    unit_penalty = targets.new_ones(len(all_layers), fold_count, 1, 1)
    problem = Problem(features, loss, targets.unsqueeze(-3), fold_masks[:, None].float(), unit_penalty)
    state, converged = problem.build_initial_state(), torch.ones_like(all_layers, dtype=torch.bool)
    losses = targets.new_full((len(all_layers), len(grid)), torch.inf)
    path_weights = state.weights[:, None].repeat(1, len(grid), 1, 1, 1)

    def solve_folds(grid_index: int, layers: Tensor, tolerance: float, max_loss: Tensor | None = None) -> None:
        """Advance `state` to the optimum at `grid[grid_index]` for `layers`, and record their weights and losses."""
        grid_problem = replace(problem, penalty=unit_penalty / grid[grid_index].float(), max_held_out_loss=max_loss)
        losses[layers, grid_index] = 0
        for folds in torch.arange(fold_count, device=device).split(max_probe_count):
            subproblem = grid_problem.select_probes(layers, folds)
            solution = solve_problem(subproblem, state.select_probes(layers, folds), tolerance)
            state.assign_probes(layers, folds, SolverState(solution.weights, solution.logits))
            losses[layers, grid_index] += solution.held_out_loss.sum(1)
            converged[layers] &= solution.converged.all(1)
        path_weights[layers, grid_index] = state.weights[layers]

    active_layers = all_layers
    for grid_index in range(len(grid)):
        max_loss = OVERFIT_RATIO * losses.amin(1)
        solve_folds(grid_index, active_layers, _COARSE_TOLERANCE, max_loss.view(-1, 1, 1, 1))
        active_layers = active_layers[losses[active_layers, grid_index] <= max_loss[active_layers]]
        if not len(active_layers):
            break

    for grid_index, is_near_tie in enumerate(_find_near_ties(losses.unflatten(0, (-1, target_count))).flatten(0, 1).T):
        if is_near_tie.any():
            layers = all_layers[is_near_tie]
            weights = path_weights[layers, grid_index]
            state.weights[layers] = weights
            state.logits[layers] = features.select_layers(layers).compute_logits(weights)
            solve_folds(grid_index, layers, _FINE_TOLERANCE)

    best_loss, best_indices = losses.min(1)
    best_weights = path_weights[all_layers, best_indices]
    return SearchResult(
        C=grid[best_indices],
        loss=best_loss / features.row_count,
        fold_logits=features.compute_logits(best_weights[:, :, :1])[:, :, 0],
        converged=converged,
        warm_start=best_weights.mean(1),
    )


def _find_near_ties(losses: Tensor) -> Tensor:
    """Mark the losses [layers, targets, grid] that are near their target's minimum, or nearly tied in their layer."""
    is_near_layer_minimum = losses <= _NEAR_TIE_RATIO * losses.amin(2, keepdim=True)
    is_near_global_minimum = losses <= _NEAR_TIE_RATIO * losses.amin((0, 2), keepdim=True)
    return is_near_global_minimum | (is_near_layer_minimum & (is_near_layer_minimum.sum(2, keepdim=True) > 1))
