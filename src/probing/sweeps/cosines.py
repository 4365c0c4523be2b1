"""Cosine similarity between the mean-difference directions of runs on the same model."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from probing.runs.migrations.format_2_directions import describe_invalid_directions
from probing.runs.record import Run
from probing.runtime.console import get_logger
from probing.sweeps.seed_groups import SeedGroup, find_varying_axes, group_by_key

logger = get_logger(__name__)


class MeanCosine(NamedTuple):
    """The cosine similarity of a pair of directions, averaged over the layers at which both runs are above chance."""

    space: str  # The model and site, from the `where` column of the cosine table.
    first: str
    second: str
    value: float
    layer_count: int


class _LayerCosines(NamedTuple):
    first: SeedGroup
    second: SeedGroup
    values: np.ndarray  # [layers]


def build_cosine_table(groups: Sequence[SeedGroup]) -> pd.DataFrame:
    """Build the table of cosines.csv, with a row for each layer of each pair of groups on the same model."""
    rows = []
    has_several_sites = len({group.first_run.spec.site for group in groups}) > 1
    for pairs in _compute_layer_cosines(groups):
        members = [group for pair in pairs for group in (pair.first, pair.second)]
        varying_axes = find_varying_axes(members)
        run = members[0].first_run
        space = str(run.config.model.id) if "model" in varying_axes else members[0].labels["model"]
        if has_several_sites:
            space += f": {run.spec.site}"
        for first, second, cosines in pairs:
            names = [group.name or ", ".join(group.format_labels(varying_axes)) or "plain" for group in (first, second)]
            is_above_chance = _find_layers_above_chance(first.first_run) & _find_layers_above_chance(second.first_run)
            rows += [
                (space, *names, *row) for row in zip(run.probes.layers, cosines.tolist(), is_above_chance.tolist())
            ]
    return pd.DataFrame(rows, columns=["where", "first", "second", "layer", "cosine", "above_chance"])


def compute_mean_cosines(table: pd.DataFrame) -> list[MeanCosine]:
    """Average each pair's cosine in a cosine table over the layers, and sort the pairs by descending magnitude.

    Only layers with `above_chance` count, because the direction of a layer at chance is sampling noise. A pair
    without such a layer is omitted.
    """
    cosines = table[table["above_chance"].astype(bool)].groupby(["where", "first", "second"], sort=False)["cosine"]
    means = [MeanCosine(*row) for row in cosines.agg(["mean", "size"]).reset_index().itertuples(index=False)]
    return sorted(means, key=lambda mean: -abs(mean.value))


def rank_pairs_by_alignment(table: pd.DataFrame) -> list[tuple[tuple[str, str], pd.DataFrame]]:
    """Split the cosine table of one model and site into (names, rows) per pair, the most aligned pair first."""

    def get_sort_key(item: tuple[tuple[str, str], pd.DataFrame]) -> tuple[float, float]:
        _, rows = item
        return -np.nan_to_num(abs(rows["cosine"][rows["above_chance"]].mean())), -rows["cosine"].abs().mean()

    return sorted(table.groupby(["first", "second"], sort=False), key=get_sort_key)


def _find_layers_above_chance(run: Run) -> np.ndarray:
    """Return a mask [layers] of the layers at which the interval of the main score is above chance."""
    return run.get_intervals(run.metric)[:, 0] > run.chance


def _compute_layer_cosines(groups: Sequence[SeedGroup]) -> list[list[_LayerCosines]]:
    """Compare, in each activation space, all pairs of groups that have one direction per layer and are not equal."""
    messages = [describe_invalid_directions(group.first_run) for group in groups]
    for message in dict.fromkeys(filter(None, messages)):
        logger.warning(f"The cosine table omits a run. {message}")
    candidates = [
        (group, directions.difference[:, 0])  # [layers, features]
        for group, message in zip(groups, messages)
        if not message and (directions := group.first_run.probes.directions) and directions.difference.shape[1] == 1
    ]
    pairs_by_space = [
        [
            _LayerCosines(first, second, torch.cosine_similarity(first_direction, second_direction, eps=1e-30).numpy())
            for (first, first_direction), (second, second_direction) in combinations(partition, 2)
            if not torch.equal(first_direction, second_direction)
        ]
        for partition in group_by_key(candidates, lambda item: _get_activation_space(item[0].first_run))
    ]
    return [pairs for pairs in pairs_by_space if pairs]


def _get_activation_space(run: Run) -> tuple[object, ...]:
    """Return a key that is equal for runs whose activations share a basis.

    Activations that were supplied without a model are assumed to share a basis if their `model.id` is equal.
    """
    model = run.model
    weights = (
        (model.revision or model.fingerprint, model.adapter_revision) if model.fingerprint else run.config.model.id
    )
    return weights, model.width, run.spec.site, tuple(run.probes.layers)
