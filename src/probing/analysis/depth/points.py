"""Depth metrics: the jump, converging and settling points of Jin et al. 2025, and the concept depth.

`scores` has the shape [..., layers]. The `locate_` functions return a layer as a float, or NaN if no layer qualifies.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from probing.analysis.bootstrap import BootstrapDistribution
from probing.analysis.depth.curve import Curve
from probing.config.schema import PointsConfig

_TIE_TOLERANCE = 1e-9  # Accuracies are ratios of counts, so 0.55 / 0.50 must compare equal to 1.1.
_PLATEAU_TOLERANCE = 2.0  # In standard errors.


@dataclass(frozen=True)
class DepthEstimate:
    """The layer that a depth metric selects, with its uncertainty. The field names are keys of results.json."""

    layer: int
    depth: float  # A fraction of the model's layer count.
    interval: list[float] | None = None  # The confidence interval of `depth`.
    layer_interval: list[int] | None = None
    absent: float | None = None  # The fraction of resamples in which no layer qualifies.
    # True for the settling point of a curve that still changes at its last layer. `layer` is then a lower bound.
    censored: bool = False

    @property
    def is_stable(self) -> bool:
        """Return whether the depth is defined in at least 75% of the resamples."""
        return not self.absent or self.absent <= 0.25


@dataclass(frozen=True)
class DepthMetrics:
    """The four depth metrics of a curve. A metric is None if no layer qualifies."""

    jump_point: DepthEstimate | None = None
    converging_point: DepthEstimate | None = None
    settling_point: DepthEstimate | None = None
    concept_depth: DepthEstimate | None = None

    def to_dict(self) -> dict[str, DepthEstimate | None]:
        """Return the estimates keyed by field name."""
        return dict(vars(self))


def compute_variation_rates(scores: Tensor) -> Tensor:
    """Return each layer's score divided by the previous layer's, with NaN at layer 0.

    `scores` must include all of the model's layers, both here and for the jump, converging and settling points.
    """
    return torch.nn.functional.pad(scores[..., 1:] / scores[..., :-1], (1, 0), value=torch.nan)


def locate_jump_layer(scores: Tensor, config: PointsConfig) -> Tensor:
    """Return the first layer whose variation rate is at least `config.jump`."""
    return find_first_index(compute_variation_rates(scores) >= config.jump - _TIE_TOLERANCE)


def locate_converging_layer(scores: Tensor, config: PointsConfig) -> Tensor:
    """Return the last layer whose variation rate differs from 1 by less than `config.converge`."""
    return _find_last_index((compute_variation_rates(scores) - 1).abs() < config.converge - _TIE_TOLERANCE)


def locate_settling_layer(scores: Tensor, config: PointsConfig) -> Tensor:
    """Return the layer after the last relative change of at least `config.converge`, clamped to the final layer."""
    return (_find_last_index(_is_changing(scores, config)).nan_to_num(1) + 1).clamp_max(scores.shape[-1] - 1)


def compute_plateau(scores: Tensor, standard_error: Tensor, tolerance: Tensor | float = _PLATEAU_TOLERANCE) -> Tensor:
    """Return the mean score from the first to the last layer within `tolerance` standard errors of the maximum.

    The maximum over many layers is biased upward by sampling variance, so using it would overestimate the concept depth
    of a weak, flat curve.
    """
    is_near_maximum = scores >= scores.amax(-1, keepdim=True) - tolerance * standard_error - _TIE_TOLERANCE
    first_index, last_index = find_first_index(is_near_maximum), _find_last_index(is_near_maximum)
    indices = torch.arange(scores.shape[-1])
    is_on_plateau = (indices >= first_index[..., None]) & (indices <= last_index[..., None])
    return (scores * is_on_plateau).sum(-1) / is_on_plateau.sum(-1)


def locate_concept_index(scores: Tensor, top_score: Tensor, chance: float, config: PointsConfig) -> Tensor:
    """Return the first index whose score reaches the fraction `config.concept` of the range `chance` to `top_score`."""
    threshold = chance + config.concept * (top_score - chance)
    return find_first_index(scores >= threshold[..., None] - _TIE_TOLERANCE)


def locate_concept_layer(curve: Curve, config: PointsConfig) -> BootstrapDistribution:
    """Return the distribution of the concept depth's layer, which is NaN unless the peak's interval is above chance."""
    # Use the largest standard error of any layer. That of the top-scoring layer is too small if the layer classifies
    # the few rows of a rare class correctly by chance.
    standard_error = curve.scores.compute_standard_error().nan_to_num(0).max()
    # A resample has no confidence interval, so the observed peak's margin of error is applied to it.
    margin = curve.peak.value - curve.peak.compute_interval()[0]

    def locate_layer(scores: Tensor, peak: Tensor, tolerance: Tensor | float) -> Tensor:
        top_score = compute_plateau(scores, standard_error, tolerance) if config.plateau else scores.amax(-1)
        index = locate_concept_index(scores, top_score, curve.chance, config)
        is_defined = (peak - margin > curve.chance + _TIE_TOLERANCE) & ~index.isnan()
        return torch.where(is_defined, torch.tensor(curve.layers).double()[index.nan_to_num(0).long()], torch.nan)

    # A weak curve that rises slowly is indistinguishable from a flat one, so its plateau is underestimated. Every
    # second resample uses half the tolerance, so that the interval includes this bias.
    is_even = torch.arange(len(curve.peak.resamples)) % 2 == 0
    tolerances = torch.where(is_even, _PLATEAU_TOLERANCE, _PLATEAU_TOLERANCE / 2)[:, None]
    observed_layer = locate_layer(curve.scores.value, curve.peak.value, _PLATEAU_TOLERANCE)
    return BootstrapDistribution(observed_layer, locate_layer(curve.scores.resamples, curve.peak.resamples, tolerances))


def compute_paper_points(scores: BootstrapDistribution, config: PointsConfig) -> DepthMetrics:
    """Return the jump, converging and settling points. `scores` must include all of the model's layers."""

    def estimate_depth(
        locate_layer: Callable[[Tensor, PointsConfig], Tensor], layer_offset: int = 0
    ) -> DepthEstimate | None:
        layer = scores.apply_statistic(lambda values: locate_layer(values, config))
        return to_depth_estimate(layer, scores.value.shape[-1], layer_offset)

    # The paper numbers layers from 1 in its plots of this point, and from 0 elsewhere.
    settling_point = estimate_depth(locate_settling_layer, layer_offset=1)
    assert settling_point is not None
    return DepthMetrics(
        jump_point=estimate_depth(locate_jump_layer),
        converging_point=estimate_depth(locate_converging_layer),
        settling_point=replace(settling_point, censored=bool(_is_changing(scores.value, config)[-1])),
    )


def estimate_depths_from_accuracies(
    accuracies: Tensor, chance: float, test_row_count: int, config: PointsConfig
) -> DepthMetrics:
    """Return the depth metrics of `accuracies`, [layers], when per-row predictions are unavailable.

    The standard errors are binomial, and the estimates have no confidence intervals.
    """
    empty_resamples, max_accuracy = torch.empty(0, len(accuracies)), accuracies.max()
    plateau = compute_plateau(accuracies, (max_accuracy * (1 - max_accuracy) / test_row_count).sqrt())
    concept_depth = None
    if plateau - 1.96 * (plateau * (1 - plateau) / test_row_count).sqrt() > chance + _TIE_TOLERANCE:
        index = locate_concept_index(accuracies, plateau if config.plateau else max_accuracy, chance, config)
        concept_depth = to_depth_estimate(BootstrapDistribution(index, empty_resamples[:, 0]), len(accuracies))
    paper_points = compute_paper_points(BootstrapDistribution(accuracies, empty_resamples), config)
    return replace(paper_points, concept_depth=concept_depth)


def to_depth_estimate(layer: BootstrapDistribution, layer_count: int, layer_offset: int = 0) -> DepthEstimate | None:
    """Summarize the distribution of a layer, or return None if the observed layer is NaN.

    The depth is `(layer + layer_offset) / layer_count`.
    """
    if layer.value.isnan():
        return None
    estimate = DepthEstimate(int(layer.value), (int(layer.value) + layer_offset) / layer_count)
    if not len(layer.resamples):
        return estimate
    estimate = replace(estimate, absent=layer.compute_missing_fraction())
    if estimate.absent == 1:
        return estimate
    bounds = layer.compute_interval("nearest").int().tolist()
    return replace(estimate, interval=[(bound + layer_offset) / layer_count for bound in bounds], layer_interval=bounds)


def estimate_onset_depth(layer: BootstrapDistribution, curve: Curve) -> DepthEstimate | None:
    """Summarize the first probed layer with some property. The interval includes the unprobed layers before it."""
    estimate = to_depth_estimate(layer, curve.layer_count)
    if estimate is None or estimate.layer_interval is None:
        return estimate
    low, high = estimate.layer_interval
    bounds = [int(find_earliest_onset(torch.tensor(float(low)), curve.layers)), high]
    return replace(estimate, interval=[bound / curve.layer_count for bound in bounds], layer_interval=bounds)


def find_earliest_onset(layer: Tensor, probed_layers: list[int]) -> Tensor:
    """Map each probed layer to the layer after the previous one of `probed_layers`, or to 0. NaN is preserved."""
    layers = torch.tensor([-1, *probed_layers], dtype=layer.dtype)
    return torch.where(layer.isnan(), layer, layers[torch.searchsorted(layers, layer.nan_to_num(0)) - 1] + 1)


def find_first_index(mask: Tensor) -> Tensor:
    """Return the index of the first true element along the last axis of `mask`, or NaN if there is none."""
    return torch.where(mask.any(-1), mask.int().argmax(-1).double(), torch.nan)


def _is_changing(scores: Tensor, config: PointsConfig) -> Tensor:
    return (compute_variation_rates(scores) - 1).abs() >= config.converge - _TIE_TOLERANCE


def _find_last_index(mask: Tensor) -> Tensor:
    return mask.shape[-1] - 1 - find_first_index(mask.flip(-1))
