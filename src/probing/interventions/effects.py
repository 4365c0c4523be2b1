"""Statistics of the causal curve, which measures whether the model's answer depends on a class direction.

The answer score is the log-odds of the positive class's answer. An effect is the mean change of that score toward the
opposite class, divided by the distance between the classes' mean scores: 0 is no change, and 1 is the full distance.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from probing.analysis.bootstrap import Bootstrap, BootstrapDistribution, Interval, ScoreWithInterval
from probing.analysis.depth.points import DepthEstimate, find_first_index

# The token positions of the question prompt at which interventions are applied. The use depth refers to "last".
INTERVENTION_POSITIONS = ("text_last", "last")


@dataclass(frozen=True)
class PositionEffects:
    """The causal curve at one token position, with one list entry per layer."""

    auc: list[float]  # The AUC of the test rows' projections onto the class direction.
    effect: list[float]
    effect_interval: list[Interval]
    null_band: list[Interval]  # The interval of the effect of random orthogonal directions.


@dataclass(frozen=True)
class CausalResult:
    """The causal curve of a run. The field names are keys of results.json."""

    answer_auc: ScoreWithInterval  # The AUC of the answer scores without intervention.
    use_depth: DepthEstimate | None
    positions: dict[str, PositionEffects]
    rows: int  # The number of test rows that received interventions.


@dataclass(frozen=True)
class EffectDistributions:
    """The bootstrap distributions of the effects, each with values of shape [positions, layers]."""

    direction: BootstrapDistribution  # The effect of the class direction.
    orthogonal: BootstrapDistribution  # The effect of random orthogonal directions with the same norm.

    def summarize_position(self, position: str, aucs: Tensor) -> PositionEffects:
        """Return the curve at `position`. `aucs`, [layers], is the class direction's AUC at that position."""
        index = INTERVENTION_POSITIONS.index(position)
        intervals, null_bands = (
            [Interval(*bounds) for bounds in distribution.compute_interval()[index].tolist()]
            for distribution in (self.direction, self.orthogonal)
        )
        return PositionEffects(aucs.tolist(), self.direction.value[index].tolist(), intervals, null_bands)


def compute_class_distance(answer_scores: Tensor, targets: Tensor, sample_weight: Tensor) -> Tensor:
    """Return the positive rows' mean answer score minus the negative rows', for `sample_weight` [resamples, rows]."""
    positive_mean, negative_mean = (
        sample_weight[:, mask] @ answer_scores[mask] / sample_weight[:, mask].sum(1)
        for mask in (targets == 1, targets == 0)
    )
    return positive_mean - negative_mean


def compute_effects(
    score_changes: Tensor, sampled_indices: np.ndarray, answer_scores: Tensor, targets: Tensor, bootstrap: Bootstrap
) -> EffectDistributions:
    """Convert per-row changes of the answer score into effects.

    Args:
        score_changes: [sampled rows, positions, layers, 2], for the class direction and the orthogonal direction.
        sampled_indices: The indices of the test rows that received interventions.
        answer_scores: The answer scores of all test rows without intervention, [rows].
        targets: The classes of all test rows, [rows].
        bootstrap: The resamples of all test rows.
    """
    signed_changes = score_changes * (1 - 2 * targets[sampled_indices]).view(-1, 1, 1, 1)

    def compute_weighted_effects(sample_weight: Tensor) -> Tensor:
        sample_weight = sample_weight.double().cpu()
        row_weights = sample_weight[:, sampled_indices] / sample_weight[:, sampled_indices].sum(1, keepdim=True)
        class_distance = compute_class_distance(answer_scores, targets, sample_weight)
        row_weights /= torch.where(class_distance > 0, class_distance, torch.nan)[:, None]
        return torch.tensordot(row_weights, signed_changes, dims=1)

    observed_effects = compute_weighted_effects(torch.ones(1, len(answer_scores)))[0]
    effects = BootstrapDistribution(observed_effects, bootstrap(compute_weighted_effects))
    return EffectDistributions(direction=effects[0], orthogonal=effects[1])


def locate_use_layer(effects: EffectDistributions, layers: list[int]) -> BootstrapDistribution:
    """Return the first layer with a strong effect at the last token. All resamples use the observed null band."""
    null_band = effects.orthogonal.compute_interval()[-1]

    def locate_layer(effect: Tensor) -> Tensor:
        index = find_first_index(_is_strong_effect(effect[..., -1, :], null_band))
        return torch.where(index.isnan(), torch.nan, torch.tensor(layers).double()[index.nan_to_num(0).long()])

    return effects.direction.apply_statistic(locate_layer)


def _is_strong_effect(effect: Tensor, null_band: Tensor) -> Tensor:
    """Return where `effect` [..., layers] is positive, above `null_band` [layers, 2] and at least half its maximum."""
    return (effect > null_band[:, 1].clamp_min(0)) & (effect >= effect.amax(-1, keepdim=True) / 2)
