"""The statistics of the erasure curve. Losses are means over the scored tokens, in nats."""

__lazy_modules__ = ["scipy.special"]  # Loading a finished run does not need it.

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from probing.analysis.bootstrap import Bootstrap, BootstrapDistribution, Interval, ScoreWithInterval


@dataclass(frozen=True)
class ErasureResult:
    """The erasure curve of a run, with one list entry per probed layer. The field names are keys of results.json."""

    loss: str  # "cross_entropy", "kl_divergence", or "mixed" if it depends on the row.
    base_loss: float  # The loss without erasure. A KL divergence contributes 0.
    loss_increase: list[float]
    loss_increase_interval: list[Interval]
    control_band: list[Interval]  # The 95% prediction interval for an eraser that is fitted on shuffled labels.
    rows: int  # The number of test rows that were edited.

    @property
    def is_above_control(self) -> np.ndarray:
        """Return, for each layer, whether the interval of its loss increase is above both 0 and the control band."""
        return np.array(self.loss_increase_interval)[:, 0] > np.array(self.control_band)[:, 1].clip(0)

    @property
    def peak_index(self) -> int:
        """The index of the largest loss increase."""
        return int(np.argmax(self.loss_increase))

    @property
    def peak(self) -> ScoreWithInterval:
        """The largest loss increase, with its layer's interval."""
        return ScoreWithInterval(self.loss_increase[self.peak_index], self.loss_increase_interval[self.peak_index])


def resample_mean_increase(
    increases: Tensor, token_counts: Tensor, test_indices: np.ndarray, bootstrap: Bootstrap
) -> BootstrapDistribution:
    """Return the loss increase per token, [layers], with its distribution over resamples of the test groups.

    Args:
        increases: [prompts, layers], summed over each prompt's scored tokens.
        token_counts: [prompts], the number of scored tokens.
        test_indices: [prompts], the index among the test rows of a row of each prompt.
        bootstrap: The resamples of all test rows.
    """

    def compute_weighted_mean(sample_weight: Tensor) -> Tensor:
        prompt_weights = sample_weight[:, test_indices].double().cpu()
        return prompt_weights @ increases / (prompt_weights @ token_counts)[:, None]

    return BootstrapDistribution(increases.sum(0) / token_counts.sum(), bootstrap(compute_weighted_mean))


def compute_control_band(increases: Tensor, token_counts: Tensor, shuffle_indices: Tensor) -> Tensor:
    """Return Student's 95% prediction interval, [layers, 2], for the loss increase under one more label shuffle.

    Each shuffle was applied to its own subset of the prompts, as `shuffle_indices` [prompts] specifies. The interval
    therefore includes the variance between shuffles, and overstates the variance between prompts.
    """
    membership = (shuffle_indices == shuffle_indices.unique()[:, None]).double()
    means, shuffle_count = membership @ increases / (membership @ token_counts)[:, None], len(membership)
    if shuffle_count < 2:
        return torch.full((increases.shape[1], 2), torch.nan, dtype=torch.float64)
    half_width = stdtrit(shuffle_count - 1, 0.975) * (1 + 1 / shuffle_count) ** 0.5 * means.std(0)
    center = increases.sum(0) / token_counts.sum()
    return torch.stack([center - half_width, center + half_width], 1)
