"""Paired differences between two runs that share their test rows and bootstrap resamples."""

from dataclasses import dataclass

import numpy as np
import torch

from probing.analysis.bootstrap import BootstrapDistribution, ScoreWithInterval
from probing.analysis.depth.curve import Curve
from probing.analysis.depth.points import find_earliest_onset, locate_concept_layer
from probing.config.schema import PointsConfig


@dataclass(frozen=True)
class Difference(ScoreWithInterval):
    """The difference of a statistic between two runs, with its confidence interval."""

    absent: float  # The fraction of resamples in which the statistic is undefined for either run.


def compute_relative_depth(curve: Curve, config: PointsConfig, run_identity: str) -> BootstrapDistribution:
    """Return the concept depth as a fraction of the layer count, which is comparable between models.

    If unprobed layers precede a resample's layer, the resample takes either end of that range at random. The choice is
    seeded by `run_identity`, so that this uncertainty does not cancel in the difference between two runs.
    """
    layer = locate_concept_layer(curve, config)
    rng = np.random.default_rng(list(run_identity.encode()))
    uses_earliest = torch.tensor(rng.random(len(layer.resamples)) < 0.5)
    resamples = torch.where(uses_earliest, find_earliest_onset(layer.resamples, curve.layers), layer.resamples)
    return BootstrapDistribution(layer.value / curve.layer_count, resamples / curve.layer_count)


def compute_difference(variant: BootstrapDistribution, reference: BootstrapDistribution) -> Difference | None:
    """Return `variant - reference`, or None if its observed value or all of its resamples are undefined."""
    difference = variant - reference
    if difference.value.isnan() or difference.compute_missing_fraction() == 1:
        return None
    score = difference.to_score()
    return Difference(score.value, score.interval, difference.compute_missing_fraction())
