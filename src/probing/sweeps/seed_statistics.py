"""The mean, spread and pooled bootstrap distribution of a quantity over seeds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from probing.analysis.bootstrap import BootstrapDistribution


class SeedStatistics(NamedTuple):
    """Statistics of the values that are not NaN. A statistic is NaN if there are too few values to compute it."""

    mean: float
    std: float
    valid_count: int


class ErrorBar(NamedTuple):
    mean: float
    low: float
    high: float


def compute_seed_statistics(values: np.ndarray) -> SeedStatistics:
    """Compute the mean and the sample standard deviation of `values` [seeds], ignoring NaN."""
    valid = values[~np.isnan(values)]
    return SeedStatistics(
        mean=valid.mean() if len(valid) else math.nan,
        std=valid.std(ddof=1) if len(valid) > 1 else math.nan,
        valid_count=len(valid),
    )


def compute_error_bar(values: np.ndarray, interval: Sequence[float] | None) -> ErrorBar:
    """Compute the mean of `values` [seeds], bounded by `interval` for a single seed and by their range otherwise."""
    valid = values[~np.isnan(values)]
    if not len(valid):
        return ErrorBar(math.nan, math.nan, math.nan)
    low, high = interval if interval and len(values) == 1 else (valid.min(), valid.max())
    return ErrorBar(valid.mean(), low, high)


def pool_seeds(distributions: Sequence[BootstrapDistribution]) -> BootstrapDistribution:
    """Pool bootstrap samples across seeds in round-robin order, so that the interval includes split variance.

    The samples are not averaged, because seeds share rows and are therefore not independent evidence.
    """
    stacked = stack_distributions(distributions)
    indices = torch.arange(len(stacked.resamples))
    return BootstrapDistribution(stacked.value.mean(), stacked.resamples[indices, indices % len(distributions)])


def stack_distributions(distributions: Sequence[BootstrapDistribution]) -> BootstrapDistribution:
    """Stack scalar distributions along a new last axis, truncated to the smallest number of resamples."""
    resample_count = min(len(distribution.resamples) for distribution in distributions)
    return BootstrapDistribution(
        torch.stack([distribution.value for distribution in distributions]),
        torch.stack([distribution.resamples[:resample_count] for distribution in distributions], 1),
    )
