"""Bootstrap tests of differences, with Holm's correction for the number of tests."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from probing.analysis.bootstrap import BootstrapDistribution, ScoreWithInterval

_FAMILY_WISE_ERROR_RATE = 0.05
_ZERO_TOLERANCE = 1e-9  # The rounding error that can remain when differences cancel in a mean.


@dataclass(frozen=True)
class DifferenceEstimate(ScoreWithInterval):
    """A difference with its uncorrected 95% interval, and its two-sided p-value after any correction."""

    p_value: float

    @classmethod
    def from_distribution(cls, distribution: BootstrapDistribution) -> Self:
        """Summarize the distribution of a scalar difference. The p-value is not yet corrected."""
        score = distribution.to_score()
        return cls(score.value, score.interval, compute_p_value(distribution))

    @property
    def margin(self) -> float:
        """The distance from zero to the interval, which is negative if the interval contains zero."""
        return max(self.interval.low, -self.interval.high)

    @property
    def excludes_zero(self) -> bool:
        """Whether the interval excludes zero by more than rounding error."""
        return self.margin > _ZERO_TOLERANCE

    @property
    def is_significant(self) -> bool:
        return self.p_value <= _FAMILY_WISE_ERROR_RATE and self.excludes_zero


def compute_p_value(difference: BootstrapDistribution) -> float:
    """Return the two-sided percentile p-value of a scalar difference, over the resamples in which it is defined.

    Counting cannot give a value below 2 / (resamples + 1), which a large family of tests requires. If no resample
    reaches zero, the normal approximation is therefore used where it is smaller.
    """
    resamples, value = difference.resamples[~difference.resamples.isnan()], difference.value.item()
    if abs(value) <= _ZERO_TOLERANCE:
        return 1.0
    tail_count = int((math.copysign(1, value) * resamples <= _ZERO_TOLERANCE).sum())
    p_value = min(1.0, 2 * (tail_count + 1) / (len(resamples) + 1))
    if tail_count or len(resamples) < 2:
        return p_value
    standard_error = max(resamples.std().item(), _ZERO_TOLERANCE)
    return min(p_value, math.erfc(abs(value) / standard_error / math.sqrt(2)))


def adjust_p_values(p_values: Sequence[float], test_count: int) -> list[float]:
    """Apply Holm's correction for a family of `test_count` tests. Tests not in `p_values` count as having p = 1."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * (test_count - np.arange(len(order))))
    return [min(1.0, p_value) for p_value in adjusted.tolist()]
