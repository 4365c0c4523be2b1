"""Confidence intervals from a cluster bootstrap, which resamples the test groups with replacement."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

_CHUNK_ELEMENTS = 2**21  # The target size of the [resamples, rows] weight matrix that a statistic receives.
# A statistic sorts its rows once per chunk, so time is quadratic in the row count unless the chunk count is bounded.
# Larger chunks would be slower, because the allocator returns temporaries of over 32 MB to the operating system.
_MIN_CHUNK_RESAMPLES = 32


class Interval(NamedTuple):
    """The bounds of a 95% confidence interval."""

    low: float
    high: float


@dataclass(frozen=True)
class ScoreWithInterval:
    """A scalar statistic and its confidence interval. Undefined values are NaN."""

    value: float
    interval: Interval


@dataclass(frozen=True)
class BootstrapDistribution:
    """The observed value of a statistic, and its value in each resample. Undefined values are NaN."""

    value: Tensor  # [...]
    resamples: Tensor  # [resamples, ...]

    def compute_interval(self, interpolation: str = "linear") -> Tensor:
        """Return the 95% percentile interval, [..., 2], of the resamples in which the statistic is defined."""
        quantiles = torch.tensor([0.025, 0.975], dtype=torch.float64)
        return self.resamples.double().nanquantile(quantiles, dim=0, interpolation=interpolation).movedim(0, -1)

    def to_score(self) -> ScoreWithInterval:
        """Return the observed value and the interval of a scalar statistic."""
        return ScoreWithInterval(self.value.item(), Interval(*self.compute_interval().tolist()))

    def compute_standard_error(self) -> Tensor:
        """Return the standard deviation over the resamples in which the statistic is defined."""
        return (self.resamples - self.resamples.nanmean(0)).square().nanmean(0).sqrt()

    def compute_missing_fraction(self) -> float:
        """Return the fraction of resampled values that are NaN."""
        return self.resamples.isnan().double().mean().item()

    def apply_statistic(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Apply `function` to the observed value and to the resamples. It must broadcast over leading axes."""
        return type(self)(function(self.value), function(self.resamples))

    def __getitem__(self, index: int) -> Self:
        """Select `index` along the last axis."""
        return self.apply_statistic(lambda values: values[..., index])

    def __sub__(self, other: Self) -> Self:
        """Return the difference, which is paired if both distributions have the same groups and seed.

        If the resample counts differ, the longer sequence is truncated, because the shorter one is a prefix of it.
        """
        resample_count = min(len(self.resamples), len(other.resamples))
        return type(self)(self.value - other.value, self.resamples[:resample_count] - other.resamples[:resample_count])


class Bootstrap:
    """A fixed set of resamples of `groups`, [rows]. All statistics share it, so their differences are paired."""

    def __init__(self, groups: np.ndarray, resample_count: int, seed: int, device: torch.device | None = None) -> None:
        unique_groups, group_indices = np.unique(groups, return_inverse=True)
        group_count = len(unique_groups)
        rng = np.random.default_rng([seed, *b"bootstrap"])
        resamples = (rng.integers(group_count, size=group_count) for _ in range(resample_count))
        group_weights = [np.bincount(resample, minlength=group_count).astype(np.uint8) for resample in resamples]
        self._group_weights = torch.as_tensor(np.stack(group_weights), device=device)
        self._group_indices = torch.as_tensor(group_indices, device=device)

    @property
    def device(self) -> torch.device:
        return self._group_indices.device

    def __call__(self, statistic: Callable[[Tensor], Tensor]) -> Tensor:
        """Evaluate `statistic`, which maps sample weights [resamples, rows] to [resamples, ...], on all resamples."""
        chunks = self._group_weights.split(max(_MIN_CHUNK_RESAMPLES, _CHUNK_ELEMENTS // len(self._group_indices)))
        weights = (chunk.gather(1, self._group_indices.expand(len(chunk), -1)).float() for chunk in chunks)
        return torch.cat([statistic(sample_weight) for sample_weight in weights]).double().cpu()
