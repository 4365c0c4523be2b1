"""The sections of a sweep. Each section compares the groups that differ on one axis."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, pairwise
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from probing.analysis.depth.differences import Difference, compute_difference
from probing.config.validation import CHOICES
from probing.sweeps.checkpoint_series import CheckpointSeries
from probing.sweeps.contrasts import Contrast, GroupPair, compute_contrasts, match_runs
from probing.sweeps.position_grids import PositionGrid
from probing.sweeps.ranking import compute_mean_depths
from probing.sweeps.seed_groups import SeedGroup, group_by_key, partition_along_axis, partition_by_architecture
from probing.sweeps.training_steps import parse_training_step

TitleFormatter = Callable[[SeedGroup, str], str]  # Formats a group's title without its label on an axis.

_MAX_CHANCE_RANGE = 0.05  # Chance levels within this range are represented by their mean.
_MAX_SIMILAR_SIZE_RATIO = 1.5  # Models with one nominal size differ by less: "7B" models have 6.7 to 8.5 billion.


class Panel(NamedTuple):
    """Groups that are plotted or tabulated together."""

    title: str
    groups: list[SeedGroup]

    @property
    def shared_chance_level(self) -> float | None:
        """The mean chance level of the groups, or None if their levels differ too much for one value."""
        levels = [group.mean_chance_level for group in self.groups]
        return float(np.mean(levels)) if np.ptp(levels) < _MAX_CHANCE_RANGE else None


@dataclass(frozen=True)
class PairedDifference:
    """The variant minus the baseline, for two runs with the same seed and test rows."""

    title: str  # The labels that the two runs share.
    variant: str
    baseline: str
    seed: int
    peak: Difference | None
    concept_depth: Difference | None


@dataclass(frozen=True)
class Section:
    """The groups that answer one question: the panels that plot them, and the pairs that are compared."""

    name: str  # The stem of the figure's file name, and the anchor on the report page.
    axis: str  # The axis on which the groups of a panel or pair differ.
    panels: list[Panel]
    pairs: list[GroupPair]
    format_title: TitleFormatter

    @cached_property
    def contrasts(self) -> list[Contrast]:
        """The differences between labels, averaged over the pairs and seeds."""
        return compute_contrasts(self.pairs, self.axis)

    @cached_property
    def differences(self) -> list[PairedDifference]:
        """The difference within each pair, for each seed that has matching runs."""
        return [
            PairedDifference(
                title=self.format_title(pair.variant, self.axis),
                variant=pair.variant.labels[self.axis],
                baseline=pair.baseline.labels[self.axis],
                seed=variant.config.seed,
                peak=compute_difference(variant.curve.peak, baseline.curve.peak),
                concept_depth=compute_difference(variant.resampled_depth, baseline.resampled_depth),
            )
            for pair in self.pairs
            for variant, baseline in match_runs(pair, self.axis)
        ]


class Sections(NamedTuple):
    """All sections of a sweep. A section for which the sweep has no runs has no panels and no pairs."""

    checkpoints: Section
    datasets: Section
    sizes: Section
    families: Section
    weights: Section
    models: Section
    noise: Section
    precision: Section
    prompt: Section
    setting: Section
    unmatched: Section


class Ablation(NamedTuple):
    """An axis on which each group is compared with a baseline group, or with all others if there is no baseline."""

    axis: str
    baseline_labels: Sequence[object]  # In order of preference. Other labels follow in alphabetical order.

    def get_sort_key(self, group: SeedGroup) -> tuple[int, str]:
        """Return a key that sorts the baseline first."""
        label, preferred = group.labels[self.axis], self.baseline_labels
        return preferred.index(label) if label in preferred else len(preferred), label


NOISE_ABLATION = Ablation("noise", ["none"])
PRECISION_ABLATION = Ablation("precision", CHOICES["precision"])
_PROMPT_ABLATION = Ablation("prompt", [])
_SETTING_ABLATION = Ablation("setting", ["standard"])


def build_sections(
    groups: list[SeedGroup],
    final_groups: list[SeedGroup],
    checkpoint_series: list[CheckpointSeries],
    position_grids: list[PositionGrid],
    format_title: TitleFormatter,
) -> Sections:
    """Build the ablation sections from all `groups`, and the model and dataset sections from `final_groups`."""
    checkpoints = _build_checkpoint_section(checkpoint_series, format_title)
    sizes, families = _build_size_section(final_groups, format_title), _build_family_section(final_groups, format_title)
    weights = _build_weights_section(final_groups, format_title)
    sections = (
        checkpoints,
        _build_dataset_section(final_groups, format_title),
        sizes,
        families,
        weights,
        _build_model_section(final_groups, [*checkpoints.pairs, *sizes.pairs, *families.pairs], format_title),
        _build_ablation_section(NOISE_ABLATION, groups, format_title),
        _build_ablation_section(PRECISION_ABLATION, groups, format_title),
        _build_ablation_section(_PROMPT_ABLATION, groups, format_title),
        _build_setting_section(groups, position_grids, format_title),
    )
    return Sections(*sections, unmatched=_build_unmatched_section(groups, sections, format_title))


def _build_checkpoint_section(all_series: list[CheckpointSeries], format_title: TitleFormatter) -> Section:
    """Compare the last checkpoint of each series with its first. There is one panel per series, in order."""
    panels = [Panel(_format_series_title(series, format_title), list(series.values())) for series in all_series]
    pairs = [GroupPair(panel.groups[-1], panel.groups[0]) for panel in panels]
    return Section("training", "model", panels, pairs, format_title)


def _build_dataset_section(groups: list[SeedGroup], format_title: TitleFormatter) -> Section:
    """Compare all pairs of datasets with a stable concept depth. The baseline has the earlier mean depth."""
    partitions, mean_depths = partition_along_axis(groups, "dataset"), compute_mean_depths(groups)
    pairs = []
    for partition in partitions:
        stable_groups = [group for group in partition if group.has_stable_depth]
        pairs += _list_all_pairs(sorted(stable_groups, key=lambda group: -mean_depths[group.labels["dataset"]]))
    return Section("rq1", "dataset", _build_panels(partitions, "dataset", format_title), pairs, format_title)


def _build_size_section(groups: list[SeedGroup], format_title: TitleFormatter) -> Section:
    """Compare each model with the smallest model of its family."""
    families = [family for family in _list_families(groups) if len(partition_by_architecture(family)) > 1]
    pairs = [
        GroupPair(group, smallest) for smallest, *larger in map(_sort_by_size, families) for group in reversed(larger)
    ]
    panels = _build_panels(families, "model", format_title)
    return Section("rq2", "model", panels, pairs, format_title)


def _build_family_section(groups: list[SeedGroup], format_title: TitleFormatter) -> Section:
    """Compare models of similar size from different families. The baseline is the smaller model."""
    matches = [match for models in partition_along_axis(groups, "model") for match in _match_sizes(models)]
    # Two models can occur together in several panels, but form only one pair.
    unique_pairs = {
        (id(pair.variant), id(pair.baseline)): pair
        for match in matches
        for pair in _list_all_pairs(sorted(match, key=lambda group: -group.parameter_count))
        if _compute_size_ratio(*pair) <= _MAX_SIMILAR_SIZE_RATIO
    }
    panels = _build_panels(matches, "model", format_title)
    return Section("rq3", "model", panels, list(unique_pairs.values()), format_title)


def _build_model_section(
    groups: list[SeedGroup], compared_pairs: list[GroupPair], format_title: TitleFormatter
) -> Section:
    """Compare each model with the next smaller one, unless they are in `compared_pairs` or differ only in weights."""
    compared_ids = {frozenset(map(id, pair)) for pair in compared_pairs}
    pairs, plotted_partitions = [], []
    for models in partition_along_axis(groups, "model"):
        families = _partition_by_family(models)
        family_indices = {id(group): index for index, family in enumerate(families) for group in family}
        new_pairs = [
            GroupPair(larger, smaller)
            for smaller, larger in pairwise(_sort_by_size(models))
            if {id(larger), id(smaller)} not in compared_ids
            and (larger.architecture, family_indices[id(larger)]) != (smaller.architecture, family_indices[id(smaller)])
        ]
        pairs += new_pairs
        if new_pairs and len(families) > 1:  # The size section already plots a single family.
            plotted_partitions.append(models)
    return Section("models", "model", _build_panels(plotted_partitions, "model", format_title), pairs, format_title)


def _build_weights_section(groups: list[SeedGroup], format_title: TitleFormatter) -> Section:
    """Compare models of the same family and architecture, such as a base model and its fine-tunes."""
    partitions = [partition for family in _list_families(groups) for partition in partition_by_architecture(family)]
    panels = _build_panels(partitions, "model", format_title)
    return Section("weights", "model", panels, _list_baseline_pairs(partitions), format_title)


def _build_ablation_section(ablation: Ablation, groups: list[SeedGroup], format_title: TitleFormatter) -> Section:
    axis = ablation.axis
    partitions = [sorted(partition, key=ablation.get_sort_key) for partition in partition_along_axis(groups, axis)]
    panels = _build_panels(partitions, axis, format_title)
    if ablation.baseline_labels:
        pairs = _list_baseline_pairs(partitions)
    else:  # With an arbitrary baseline, the contrasts would depend on the alphabetical order of the labels.
        pairs = [pair for partition in partitions for pair in _list_all_pairs(partition[::-1])]
    return Section(axis, axis, panels, pairs, format_title)


def _build_setting_section(
    groups: list[SeedGroup], position_grids: list[PositionGrid], format_title: TitleFormatter
) -> Section:
    """Compare the other settings, except for the pairs of positions that the ranking of their grid covers."""
    section = _build_ablation_section(_SETTING_ABLATION, groups, format_title)
    ranked_ids = [{id(group) for _, group in grid.rank_positions()} for grid in position_grids]
    pairs = [pair for pair in section.pairs if not any(set(map(id, pair)) <= ids for ids in ranked_ids)]
    return replace(section, pairs=pairs)


def _build_unmatched_section(
    groups: list[SeedGroup], sections: Iterable[Section], format_title: TitleFormatter
) -> Section:
    """Create a separate panel for each group that is in no panel of `sections`."""
    plotted_ids = {id(group) for section in sections for panel in section.panels for group in panel.groups}
    panels = [Panel(format_title(group, "dataset"), [group]) for group in groups if id(group) not in plotted_ids]
    return Section("rest", "dataset", panels, [], format_title)


def _build_panels(partitions: list[list[SeedGroup]], axis: str, format_title: TitleFormatter) -> list[Panel]:
    return [Panel(format_title(partition[0], axis), partition) for partition in partitions if len(partition) > 1]


def _format_series_title(series: CheckpointSeries, format_title: TitleFormatter) -> str:
    """Format the name that the checkpoints share, without the step number, followed by their other labels."""
    step, group = next((step, group) for group in series.values() if (step := parse_training_step(group.first_run)))
    names = ["/".join(PurePath(name).parts[-2:]) for name in reversed(step.lineage) if name]
    return f"{' '.join(names)}…, {format_title(group, 'model')}"


def _list_all_pairs(groups: list[SeedGroup]) -> list[GroupPair]:
    """Pair each group with every later group as its baseline."""
    return [GroupPair(variant, baseline) for variant, baseline in combinations(groups, 2)]


def _list_baseline_pairs(partitions: list[list[SeedGroup]]) -> list[GroupPair]:
    """Pair each group with the first group of its partition as its baseline."""
    return [GroupPair(variant, baseline) for baseline, *variants in partitions for variant in variants]


def _sort_by_size(groups: list[SeedGroup]) -> list[SeedGroup]:
    return sorted(groups, key=lambda group: group.parameter_count)


def _list_families(groups: list[SeedGroup]) -> list[list[SeedGroup]]:
    """Partition `groups` so that the groups in a partition are models of one family with otherwise equal labels."""
    return [family for models in partition_along_axis(groups, "model") for family in _partition_by_family(models)]


def _partition_by_family(groups: list[SeedGroup]) -> list[list[SeedGroup]]:
    """Partition by `model.family`. A model without that setting joins a configured family with its architecture."""
    configured = {group.architecture: family for group in groups if (family := group.first_run.config.model.family)}

    def get_family(group: SeedGroup) -> str | None:
        run = group.first_run
        return run.config.model.family or configured.get(group.architecture) or run.model.family

    return group_by_key(groups, get_family)


def _match_sizes(groups: list[SeedGroup]) -> list[list[SeedGroup]]:
    """Match each model with the model of nearest size in every family, and return the maximal matches.

    Models match only if their parameter counts are known and differ by at most `_MAX_SIMILAR_SIZE_RATIO`.
    """
    groups = [group for group in groups if group.parameter_count]
    families = _partition_by_family(groups)
    nearest = [[_find_nearest_size(group, family) for family in families] for group in groups]
    candidates = [
        [candidate for candidate in match if _compute_size_ratio(group, candidate) <= _MAX_SIMILAR_SIZE_RATIO]
        for group, match in zip(groups, nearest)
    ]
    matches = {frozenset(map(id, match)): match for match in candidates if len(match) > 1}
    return [match for ids, match in matches.items() if not any(ids < other_ids for other_ids in matches)]


def _find_nearest_size(group: SeedGroup, candidates: list[SeedGroup]) -> SeedGroup:
    return min(candidates, key=lambda candidate: _compute_size_ratio(group, candidate))


def _compute_size_ratio(first: SeedGroup, second: SeedGroup) -> float:
    return max(first.parameter_count / second.parameter_count, second.parameter_count / first.parameter_count)
