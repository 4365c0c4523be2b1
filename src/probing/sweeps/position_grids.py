"""Runs that differ only in `position` and `site`, arranged as the rows of a position-by-layer grid."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from probing.config.settings import get_settings
from probing.data.prompts import get_field_names
from probing.sweeps.contrasts import Contrast, GroupPair, compute_contrasts
from probing.sweeps.seed_groups import SUPERSEDED_KEYS, SeedGroup, group_by_key, partition_along_axis
from probing.tokenization.positions import Position


class PositionGrid(NamedTuple):
    sites: dict[str, dict[str, SeedGroup]]  # Indexed by site, then by position in prompt order.

    @property
    def groups(self) -> list[SeedGroup]:
        return [group for positions in self.sites.values() for group in positions.values()]

    def rank_positions(self) -> list[tuple[str, SeedGroup]]:
        """Return the (name, group) of each position that has a stable concept depth, the earliest depth first."""
        named_groups = [
            (f"{position} ({site})" if len(self.sites) > 1 else position, group)
            for site, positions in self.sites.items()
            for position, group in positions.items()
            if group.has_stable_depth
        ]
        return sorted(named_groups, key=lambda item: np.nanmean(item[1].concept_depths))


def compare_positions(grids: Sequence[PositionGrid]) -> list[Contrast]:
    """In each grid, compare every position that has a stable concept depth with the earliest, in order of depth.

    The earliest position is selected by its result, so the tests are corrected for all pairs of positions.
    """
    ranked_grids = [ranked for grid in grids if (ranked := grid.rank_positions())]
    test_count = sum(2 * math.comb(len(ranked), 2) for ranked in ranked_grids)  # A peak and a depth per pair.
    contrasts = []
    for ranked in ranked_grids:
        names = {group.labels["setting"]: name for name, group in ranked}
        pairs = [GroupPair(group, ranked[0][1]) for _, group in ranked[1:]]
        contrasts += [
            replace(contrast, variant=names[contrast.variant], baseline=names[contrast.baseline])
            for contrast in compute_contrasts(pairs, "setting", test_count)
        ]
    return contrasts


def find_position_grids(groups: Sequence[SeedGroup]) -> list[PositionGrid]:
    """Find the grids with at least two rows."""
    partitions = [
        partition
        for variants in partition_along_axis(groups, "setting")
        for partition in group_by_key(variants, _serialize_other_settings)
        if len(partition) > 1
    ]
    grids = []
    for partition in partitions:
        sites: dict[str, dict[str, SeedGroup]] = {}
        for group in sorted(partition, key=_get_prompt_order):
            spec = group.first_run.spec
            sites.setdefault(spec.site, {})[spec.position] = group
        grids.append(PositionGrid(dict(sorted(sites.items()))))
    return [grid for grid in grids if len(grid.groups) > 1]


def _serialize_other_settings(group: SeedGroup) -> str:
    settings = get_settings(group.first_run.config)
    return repr([value for key, value in settings.items() if key not in ("position", "site", *SUPERSEDED_KEYS)])


def _get_prompt_order(group: SeedGroup) -> tuple[int, int]:
    """Return a sort key: non-negative token indices, then prompt parts, the prompt mean, and negative indices."""
    spec = group.first_run.spec
    position = Position.from_spec(spec)
    parts = ["span", *get_field_names(spec.template), "text", "word"]
    parts += ["user_turns", "user", "reasoning", "assistant_turns", "assistant", "prompt", "response"]
    if position.is_generation_part and position.name == "prompt_first":
        return -1, 0
    if position.part is not None:
        part_index = parts.index(position.part, -2 if position.is_generation_part else 0)  # A field may have its name.
        return part_index, {"first": 0, "last": 2}.get(str(position.pooling), 1)
    token_index = {"first": 0, "last": -1}.get(str(position.pooling), position.pooling)
    if isinstance(token_index, str):
        return len(parts), 0
    return (-1 if token_index >= 0 else len(parts) + 1), token_index
