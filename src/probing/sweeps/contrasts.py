"""Differences in peak and concept depth between two labels of an axis, averaged over datasets, models and seeds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from probing.analysis.bootstrap import BootstrapDistribution
from probing.runs.record import Run
from probing.sweeps.seed_groups import SeedGroup, group_by_key
from probing.sweeps.seed_statistics import pool_seeds, stack_distributions
from probing.sweeps.significance import DifferenceEstimate, adjust_p_values


class GroupPair(NamedTuple):
    variant: SeedGroup
    baseline: SeedGroup


@dataclass(frozen=True)
class Contrast:
    """The variant minus the baseline. Each difference is a mean over the pairs in which it is defined."""

    variant: str
    baseline: str
    pairs: list[GroupPair]
    peak: DifferenceEstimate | None
    depth: DifferenceEstimate | None  # The concept depth, as a fraction of the model's depth.
    depth_pair_count: int  # The number of pairs in which both groups have a concept depth.
    scope: str = ""  # Which of the sweep's runs are compared, if `variant` and `baseline` do not identify them.

    @property
    def differences(self) -> dict[str, DifferenceEstimate]:
        """The differences that are defined, indexed by their `quantity` in contrasts.csv."""
        differences = {"peak": self.peak, "concept_depth": self.depth}
        return {quantity: difference for quantity, difference in differences.items() if difference}

    @property
    def is_significant(self) -> bool:
        return any(difference.is_significant for difference in self.differences.values())


def compute_contrasts(pairs: Sequence[GroupPair], axis: str, test_count: int | None = None) -> list[Contrast]:
    """Compute a contrast for each combination of metric and two labels on `axis` that has matching runs.

    The p-values of all peaks and depths are corrected as one family. If `pairs` were selected by their results,
    `test_count` must be the number of tests that they were selected from.
    """
    contrasts = []
    for partition in group_by_key(
        pairs, lambda pair: (pair.variant.metric_title, pair.variant.labels[axis], pair.baseline.labels[axis])
    ):
        peaks = _compute_pair_differences(partition, axis, lambda run: run.curve.peak)
        depths = _compute_pair_differences(partition, axis, lambda run: run.resampled_depth)
        variant, baseline = (group.labels[axis] for group in partition[0])
        peak, depth = _average_differences(peaks), _average_differences(depths)
        contrasts.append(Contrast(variant, baseline, partition, peak, depth, len(depths)))
    return _correct_contrasts([contrast for contrast in contrasts if contrast.peak], test_count)


def match_runs(pair: GroupPair, axis: str) -> list[tuple[Run, Run]]:
    """Return the (variant, baseline) runs of `pair` that have the same seed and the same test rows.

    With `axis="dataset"` the test rows need not match, because the resamples of two datasets are independent.
    """
    return [
        (variant, baseline)
        for variant, baseline in product(pair.variant.runs, pair.baseline.runs)
        if variant.config.seed == baseline.config.seed
        and (axis == "dataset" or variant.dataset.test_hash == baseline.dataset.test_hash)
    ]


def _correct_contrasts(contrasts: Sequence[Contrast], test_count: int | None) -> list[Contrast]:
    p_values = [difference.p_value for contrast in contrasts for difference in contrast.differences.values()]
    adjusted_p_values = iter(adjust_p_values(p_values, test_count or len(p_values)))

    def correct_difference(difference: DifferenceEstimate | None) -> DifferenceEstimate | None:
        return replace(difference, p_value=next(adjusted_p_values)) if difference else None

    return [
        replace(contrast, peak=correct_difference(contrast.peak), depth=correct_difference(contrast.depth))
        for contrast in contrasts
    ]


def _compute_pair_differences(
    pairs: Sequence[GroupPair], axis: str, get_quantity: Callable[[Run], BootstrapDistribution]
) -> list[BootstrapDistribution]:
    """Return the difference in a quantity, pooled over seeds, for each of `pairs` in which it is defined."""
    pooled = []
    for pair in pairs:
        by_seed = [get_quantity(variant) - get_quantity(baseline) for variant, baseline in match_runs(pair, axis)]
        defined = [
            difference
            for difference in by_seed
            if not difference.value.isnan() and difference.compute_missing_fraction() < 1
        ]
        if defined:
            pooled.append(pool_seeds(defined))
    return pooled


def _average_differences(differences: Sequence[BootstrapDistribution]) -> DifferenceEstimate | None:
    if not differences:
        return None
    mean = stack_distributions(differences).apply_statistic(lambda values: values.nanmean(-1))
    return DifferenceEstimate.from_distribution(mean)
