"""Rankings of datasets, by difficulty and by concept depth."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from probing.sweeps.seed_groups import SeedGroup, group_by_key, partition_along_axis


@dataclass(frozen=True)
class RankedDataset:
    """The scores of a dataset, averaged over models and seeds."""

    name: str
    category: str | None
    zero_shot: float
    zero_shot_auc: float
    peak: float
    normalized_gain: float  # (peak - chance) / (1 - chance)
    concept_depths: np.ndarray  # [runs], not averaged.


class DifficultyRanking(NamedTuple):
    sort_field: str  # The field of RankedDataset by which `datasets` is sorted.
    datasets: list[RankedDataset]


def rank_by_difficulty(groups: Sequence[SeedGroup]) -> DifficultyRanking:
    """Rank datasets from easiest to hardest, using only the models that ran on all of them.

    The paper ranks by zero-shot accuracy. This prefers zero-shot AUC, because label bias lowers the accuracy of a
    model that separates the classes. If a dataset has no zero-shot score, the ranking uses the normalized gain.
    """
    dataset_count = len({group.labels["dataset"] for group in groups})
    complete_groups = [
        group
        for model_groups in partition_along_axis(groups, "dataset")
        if len(model_groups) == dataset_count
        for group in model_groups
    ]
    datasets = [_average_dataset_scores(partition) for partition in _partition_by_dataset(complete_groups)]
    available_fields = (
        field
        for field in ("zero_shot_auc", "zero_shot")
        if not np.isnan([getattr(dataset, field) for dataset in datasets]).any()
    )
    sort_field = next(available_fields, "normalized_gain")
    return DifficultyRanking(sort_field, sorted(datasets, key=attrgetter(sort_field), reverse=True))


def compute_mean_depths(groups: Sequence[SeedGroup]) -> dict[str, float]:
    """Average each dataset's concept depth over the groups in which it is stable. The earliest dataset is first."""
    depths = {
        partition[0].labels["dataset"]: float(np.mean([np.nanmean(group.concept_depths) for group in partition]))
        for partition in _partition_by_dataset([group for group in groups if group.has_stable_depth])
    }
    return dict(sorted(depths.items(), key=lambda item: item[1]))


def _partition_by_dataset(groups: Sequence[SeedGroup]) -> list[list[SeedGroup]]:
    return group_by_key(groups, lambda group: group.labels["dataset"])


def _average_dataset_scores(groups: Sequence[SeedGroup]) -> RankedDataset:
    peaks = np.concatenate([group.peaks for group in groups])
    chance_levels = np.concatenate([group.chance_levels for group in groups])
    return RankedDataset(
        name=groups[0].labels["dataset"],
        category=groups[0].first_run.config.dataset.category,
        zero_shot=np.concatenate([group.zero_shot_scores for group in groups]).mean(),
        zero_shot_auc=np.concatenate([group.zero_shot_aucs for group in groups]).mean(),
        peak=peaks.mean(),
        normalized_gain=np.mean((peaks - chance_levels) / (1 - chance_levels)),
        concept_depths=np.concatenate([group.concept_depths for group in groups]),
    )
