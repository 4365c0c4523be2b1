"""The fits of one split for several targets, as one batch of logistic or ridge probes on shared features."""

from collections.abc import Sequence

import torch
from torch import Tensor

from probing.config.schema import ProbeConfig
from probing.data.splitting.splits import Split
from probing.probes.cross_validation import SplitFitResult
from probing.probes.estimators.logistic import LogisticEstimator
from probing.probes.optim.features import FeatureMatrix, choose_rank
from probing.probes.optim.losses import SquaredError
from probing.probes.optim.repeated import repeat_features
from probing.probes.optim.search import search_regularization
from probing.probes.optim.solver import Problem, solve_problem
from probing.probes.standardization import StandardizedData, standardize_rows

# With this many targets, the iterations that a preconditioner of twice the rank saves outweigh its computation.
_MIN_HIGH_RANK_TARGET_COUNT = 4


def standardize_for_targets(
    activations: Tensor, row_indices: Tensor, target_count: int, rescale: bool
) -> StandardizedData:
    """Standardize the `row_indices` of activations [layers, rows, features]. `with_labels` then adds each target."""
    rows, mean, scale = standardize_rows(activations, row_indices, rescale)
    rank = choose_rank(*rows.shape[1:])
    if target_count >= _MIN_HIGH_RANK_TARGET_COUNT:
        rank = min(2 * rank, rows.shape[2])
    return StandardizedData(
        FeatureMatrix.from_tensor(rows, rank), SquaredError(), torch.empty(0), mean, scale, 0.0, 1.0
    )


def fit_shared_split(
    targets: Sequence[StandardizedData], splits: Sequence[Split], config: ProbeConfig, max_probe_count: int
) -> list[SplitFitResult]:
    """Return the result of `fit_split` for each target, each with its own C and control, but without prefix probes.

    Args:
        targets: The training rows of each target. They share their features, and have the same loss.
        splits: The split of each target. They differ only in their control labels.
        config: The probe settings.
        max_probe_count: The maximum number of probes per layer and target in one batch.
    """
    first, target_count = targets[0], len(targets)
    layer_count, device = len(first.feature_mean), first.feature_mean.device
    features = repeat_features(first.features, target_count)
    # [layers * targets, true labels and control labels, outputs, training rows]
    encoded = torch.stack(
        [torch.stack([data.targets, data.targets[:, split.control_indices]]) for data, split in zip(targets, splits)]
    ).repeat(layer_count, 1, 1, 1)

    folds = torch.as_tensor(splits[0].search_folds, device=device)
    fold_masks = folds != torch.arange(int(folds.max()) + 1, device=device)[:, None]
    grid = LogisticEstimator.get_regularization_grid(config)
    search = search_regularization(features, first.loss, encoded[:, 0], fold_masks, grid, max_probe_count, target_count)

    # A probe and its control are separate layers of this problem, so that each leaves the batch when it converges.
    problem = Problem(
        features.select_layers(torch.arange(len(encoded)).repeat_interleave(2)),
        first.loss,
        targets=encoded.flatten(0, 1)[:, None],
        sample_weight=torch.ones_like(encoded[0, :1, :1]),
        penalty=(1 / search.C).float().repeat_interleave(2).view(-1, 1, 1, 1),
    )
    initial_weights = problem.build_initial_state().weights
    assert search.warm_start is not None
    initial_weights[::2, 0] = search.warm_start
    solution = solve_problem(problem, problem.build_state(initial_weights))
    weights, objective, converged = (
        tensor[:, 0].unflatten(0, (-1, 2)) for tensor in (solution.weights, solution.objective, solution.converged)
    )

    pca_projection, results = first.build_pca_projection(), []
    for index, data in enumerate(targets):
        layers = slice(index, None, target_count)
        results.append(
            SplitFitResult(
                probe=data.build_linear_probe(weights[layers, 0]),
                control=data.build_linear_probe(weights[layers, 1]),
                pca_projection=pca_projection,
                fold_logits=search.fold_logits[layers],
                prefix_probes=[],
                C=search.C[layers],
                search_loss=search.loss[layers],
                objective=objective[layers, 0].double() * data.target_scale**2,
                converged=search.converged[layers] & converged[layers].all(1),
            )
        )
    return results
