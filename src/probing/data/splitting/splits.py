"""Stratified samples, train/test splits and folds, none of which divides a group."""

__lazy_modules__ = ["sklearn.model_selection"]

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
import xxhash
from sklearn.model_selection import train_test_split

from probing.config.schema import Config
from probing.data.examples import LabelledExamples, name_target_in_errors
from probing.data.parsing.cells import format_origin
from probing.runtime.errors import ProbingError

_MIN_GROUPS_PER_CLASS = 3
_MIN_TRAINING_GROUPS_PER_CLASS = 2
_MIN_FIRST_BLOCK_GROUPS = 8
_MAX_HALVING_COUNT = 10  # Voita and Titov's first block is 0.1% of the training set.


@dataclass(frozen=True)
class Split:
    """The indices of the training and test rows, with the random assignments that fitting needs."""

    train: np.ndarray
    test: np.ndarray
    # [training rows]: the cross-validation fold that holds out each row while C and the best layer are selected.
    search_folds: np.ndarray
    # [training rows]: the position in `train` of the row whose label the control probe uses for each row.
    control_indices: np.ndarray
    # [test rows]: the same for the test rows. None if the control probe is scored against the true labels.
    test_control_indices: np.ndarray | None = None
    # [blocks - 1, training rows]: mask i selects the first i + 1 blocks of the description length's online code.
    prefix_masks: np.ndarray = field(default_factory=lambda: np.empty((0, 0), bool))
    train_groups: np.ndarray | None = None  # [training rows]. If None, each row is its own group.
    seed: int = 0  # The seed of an estimator's own random choices.

    def without_prefix_masks(self) -> Self:
        return replace(self, prefix_masks=self.prefix_masks[:0])


def make_splits(rows: LabelledExamples, config: Config) -> list[Split]:
    """Return the splits of a run.

    The probes of the last split are stored. With `split=kfold`, it is an extra split that trains on all rows.
    """
    splits = [_build_split(rows, is_test, config) for is_test in select_test_masks(rows, config)]
    return adapt_splits(splits, rows, config)


def adapt_splits(splits: list[Split], rows: LabelledExamples, config: Config) -> list[Split]:
    """Set the parts of `splits` that are specific to the target of `rows`: the control task and the prefixes."""
    if rows.by_word:
        splits = [_add_control_task(split, rows, config.seed) for split in splits]
    if not config.probe.mdl:
        return splits
    group_count = min(len(np.unique(rows.groups[split.train])) for split in splits)
    first_block_size = max(_MIN_FIRST_BLOCK_GROUPS, len(rows.classes))
    halving_count = int(np.clip(np.log2(group_count / first_block_size), 1, _MAX_HALVING_COUNT))
    return [
        replace(split, prefix_masks=_build_prefix_masks(rows.select_rows(split.train), halving_count, config.seed))
        for split in splits
    ]


def select_test_masks(rows: LabelledExamples, config: Config) -> list[np.ndarray]:
    """Return a boolean mask of the test rows of each split, and raise `ProbingError` if a split is unusable."""
    targets = rows.list_targets()
    for target_rows in targets:
        with name_target_in_errors(target_rows.target_name):
            _check_labels(target_rows)
    test_masks = _draw_test_masks(rows, config)
    for target_rows in targets:
        with name_target_in_errors(target_rows.target_name):
            _check_test_masks(target_rows, test_masks)
    return test_masks


def _check_labels(rows: LabelledExamples) -> None:
    if len(np.unique(rows.targets)) < 2:
        label = rows.classes[rows.targets[0]] if rows.classes else rows.targets[0]
        raise ProbingError(
            f"{rows.source}: every label is {label}, but a probe needs at least two classes. Check dataset.label."
        )
    _check_group_counts(rows, np.arange(len(rows)), _MIN_GROUPS_PER_CLASS, "the dataset")


def _check_test_masks(rows: LabelledExamples, test_masks: list[np.ndarray]) -> None:
    if len(np.unique(rows.targets[np.any(test_masks, axis=0)])) < 2:
        remedy = "Add rows, or use split=kfold." if rows.is_test is None else "Check which rows are marked as test."
        raise ProbingError(
            f"{rows.source}: the test set needs at least two distinct labels.{rows.explain_merged_groups()} {remedy}"
        )
    for is_test in test_masks:
        _check_group_counts(rows, np.flatnonzero(~is_test), _MIN_TRAINING_GROUPS_PER_CLASS, "the training set")
        targets = rows.targets[~is_test]
        if targets.min() == targets.max():
            raise ProbingError(
                f"{rows.source}: every training row has the target {targets[0]:g}. Add rows with other targets."
            )


def drop_rare_classes(rows: LabelledExamples, config: Config) -> LabelledExamples:
    """Drop the word-level classes that occur in too few groups to be split.

    Tagged corpora always have a few such tags. For other examples, a rare class indicates an error in the data, which
    `select_test_masks` reports.
    """
    while rows.by_word and rows.classes:
        for target_rows in rows.list_targets():
            is_rare = _find_rare_classes(target_rows, config)
            if is_rare.any() and (~is_rare).sum() >= 2:
                rows = target_rows.drop_classes(is_rare).select_target(rows.target_index)
                break
        else:
            break
    return rows


def _find_rare_classes(rows: LabelledExamples, config: Config) -> np.ndarray:
    is_rare = _count_groups_by_class(rows, np.arange(len(rows))) < _MIN_GROUPS_PER_CLASS
    for is_test in [] if is_rare.any() else _draw_test_masks(rows, config):
        is_rare |= _count_groups_by_class(rows, np.flatnonzero(~is_test)) < _MIN_TRAINING_GROUPS_PER_CLASS
    return is_rare


def sample_examples(rows: LabelledExamples, limit: int, seed: int) -> LabelledExamples:
    """Return a stratified sample of about `limit` rows that consists of whole groups."""
    if limit >= len(rows):
        return rows
    strata = rows.strata if rows.is_test is None else 2 * rows.strata + rows.is_test
    rng = np.random.default_rng([seed, *b"sample"])
    partitions = assign_stratified_groups(strata, rows.groups, [limit, len(rows) - limit], rng)
    if partitions.all():
        raise ProbingError(
            f"{rows.source}: dataset.limit={limit} is smaller than a group, and groups are never divided. "
            f"Increase dataset.limit.{rows.explain_merged_groups()}"
        )
    return rows.select_rows(np.flatnonzero(partitions == 0))


def assign_stratified_groups(
    strata: np.ndarray, groups: np.ndarray, weights: Sequence[float], rng: np.random.Generator
) -> np.ndarray:
    """Return each row's partition index, so that every stratum is divided in proportion to `weights`.

    Each group is assigned whole to the partition with the lowest load on the group's strata (the Sainte-Laguë
    apportionment method). scikit-learn's grouped splitters either ignore strata or support only equal partitions.

    `strata` is [rows] or [targets, rows]. Each target's strata are balanced, not their combinations, which may be rare.
    """
    groups, strata = np.unique(groups, return_inverse=True)[1], np.atleast_2d(strata)
    strata = strata + (strata.max() + 1) * np.arange(len(strata))[:, None]
    stratum_sizes = np.bincount(strata.ravel())
    stratum_count, group_count = len(stratum_sizes), groups.max() + 1
    pair_ids, pair_sizes = np.unique(groups * stratum_count + strata, return_counts=True)
    # For each group, its strata and the fraction of each stratum's rows that it contains.
    group_fractions: list[list[tuple[int, float]]] = [[] for _ in range(group_count)]
    for pair_id, fraction in zip(pair_ids.tolist(), (pair_sizes / stratum_sizes[pair_ids % stratum_count]).tolist()):
        group_fractions[pair_id // stratum_count].append((pair_id % stratum_count, fraction))

    assigned_fractions = [[0.0] * stratum_count for _ in weights]
    partitions = np.empty(group_count, int)
    # Large groups tend to be assigned first, which leaves small groups to balance the partitions. The order is still
    # randomized, because otherwise a small sample would depend on the group sizes more than on the seed.
    for group in np.argsort(-np.bincount(groups) * rng.random(group_count)).tolist():
        fractions = group_fractions[group]
        loads = [
            sum(fraction * (assigned[stratum] + fraction / 2) for stratum, fraction in fractions) / weight
            for assigned, weight in zip(assigned_fractions, weights)
        ]
        partitions[group] = partition = loads.index(min(loads))
        for stratum, fraction in fractions:
            assigned_fractions[partition][stratum] += fraction
    return partitions[groups]


def _draw_test_masks(rows: LabelledExamples, config: Config) -> list[np.ndarray]:
    rng = np.random.default_rng([config.seed, *b"split"])
    if rows.is_test is not None:
        return [rows.is_test]
    if config.split == "paper":
        test_indices = train_test_split(np.argsort(rows.paper_order), test_size=config.test_size, random_state=42)[1]
        return [np.isin(np.arange(len(rows)), test_indices)]
    if config.split == "kfold":
        folds = assign_stratified_groups(rows.strata, rows.groups, [1] * config.folds, rng)
        return [folds == fold for fold in np.unique(folds)] + [np.zeros(len(rows), bool)]
    return [assign_stratified_groups(rows.strata, rows.groups, [1 - config.test_size, config.test_size], rng) == 1]


def _build_split(rows: LabelledExamples, is_test: np.ndarray, config: Config) -> Split:
    train, test = np.flatnonzero(~is_test), np.flatnonzero(is_test)
    training_rows = rows.select_rows(train)  # The folds and the control labels must not depend on a test row.
    # With word-level labels, one rare tag does not reduce the number of folds.
    if rows.by_word:
        max_fold_count = len(np.unique(training_rows.groups))
    else:
        max_fold_count = min(int(_count_groups_by_class(target, train).min()) for target in rows.list_targets())
    fold_count = min(config.probe.search_folds, max_fold_count)
    rng = np.random.default_rng([config.seed, *b"search"])
    partitions = assign_stratified_groups(training_rows.strata, training_rows.groups, [1] * fold_count, rng)
    folds = np.unique(partitions, return_inverse=True)[1]
    return Split(train, test, folds, rng.permutation(len(train)), train_groups=training_rows.groups, seed=config.seed)


def _add_control_task(split: Split, rows: LabelledExamples, seed: int) -> Split:
    indices = _draw_control_task(rows, rows.targets[split.train], seed)
    return replace(split, control_indices=indices[split.train], test_control_indices=indices[split.test])


def _build_prefix_masks(training_rows: LabelledExamples, halving_count: int, seed: int) -> np.ndarray:
    """Shuffle the groups and return masks [halving_count, training rows] of prefixes that double in size.

    The first prefix contains every class, because a probe cannot encode a class that it was not trained on.
    """
    groups = np.unique(training_rows.groups, return_inverse=True)[1]
    random_ranks = np.random.default_rng([seed, *b"blocks"]).permutation(groups.max() + 1)
    first_rank_by_class = np.unique(pd.Series(random_ranks[groups]).groupby(training_rows.targets).min())
    ranks = np.where(np.isin(random_ranks, first_rank_by_class), -1, random_ranks).argsort(kind="stable").argsort()
    prefix_sizes = np.maximum(len(ranks) // 2 ** np.arange(halving_count, 0, -1), len(first_rank_by_class))
    return ranks[groups] < prefix_sizes[:, None]


def _draw_control_task(rows: LabelledExamples, training_targets: np.ndarray, seed: int) -> np.ndarray:
    """Return, for each row, the index of the training row that provides its control label.

    As in Hewitt and Liang (2019), all occurrences of a word type get the label of one random training row.
    """
    type_ids, word_types = rows.factorize_span_texts()
    quantiles = np.array([xxhash.xxh3_64_intdigest(word.encode(), seed) >> 11 for word in word_types]) / 2**53
    return np.argsort(training_targets, kind="stable")[(quantiles * len(training_targets)).astype(int)][type_ids]


def _count_groups_by_class(rows: LabelledExamples, indices: np.ndarray) -> np.ndarray:
    """Count the groups that contain each class among the rows at `indices`. Regression counts as one class."""
    targets = rows.targets[indices] if rows.classes else np.zeros(len(indices), int)
    class_count = max(len(rows.classes), 1)
    return np.bincount(np.unique(rows.groups[indices] * class_count + targets) % class_count, minlength=class_count)


def _check_group_counts(rows: LabelledExamples, indices: np.ndarray, min_count: int, subset_name: str) -> None:
    group_counts = _count_groups_by_class(rows, indices)
    rarest_class = int(group_counts.argmin())
    if group_counts[rarest_class] >= min_count:
        return
    subject = f"the class {rows.classes[rarest_class]!r}" if rows.classes else "the data"
    origins = rows.fields.index[rows.targets == rarest_class] if rows.classes else []
    location = format_origin(min(origins)) if len(origins) else rows.source
    remedy = " Correct the label, add rows, or check dataset.group, dataset.split and dataset.limit."
    raise ProbingError(
        f"{location}: {subject} is too small to split. It has {group_counts[rarest_class]} distinct rows or groups in "
        f"{subset_name}, and at least {min_count} are required.{rows.explain_merged_groups() or remedy}"
    )
