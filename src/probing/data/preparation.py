"""The data stages of a run: validation, which needs no model, then grouping and splitting, which need its tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from probing.config.schema import Config, DatasetConfig
from probing.data.examples import LabelledExamples, name_target_in_errors
from probing.data.question import validate_question
from probing.data.scale import check_log_targets, choose_scale
from probing.data.splitting.deduplication import factorize_sorted, merge_groups
from probing.data.splitting.keys import ModelKeySource, compute_model_keys, hash_examples, merge_duplicates
from probing.data.splitting.splits import Split, adapt_splits, drop_rare_classes, make_splits, select_test_masks
from probing.data.transfer import (
    LabelSchema,
    TransferSet,
    TransferSource,
    build_transfer_set,
    exclude_training_overlap,
    load_transfer_source,
)
from probing.runtime.errors import ProbingError

# Merging rows with equal activations must not create a group with more than this fraction of the rows.
_MAX_MERGED_GROUP_FRACTION = 0.25


@dataclass(frozen=True)
class ValidatedData:
    """The data of a run before tokenization. The run identity is computed from it."""

    rows: LabelledExamples
    transfer_sources: Sequence[TransferSource] = ()
    # The duration of the generation stage, which adds the responses: loading the model, and the rest.
    load_seconds: float = 0.0
    generate_seconds: float = 0.0


@dataclass(frozen=True)
class PreparedData:
    """The data of a run with its final groups and splits."""

    rows: LabelledExamples
    splits: list[Split]  # The probes of the last split are stored. With split=kfold, it trains on all rows.
    transfers: list[TransferSet]
    scale: str | None = None  # The scale on which a regression target is fitted.
    # The sorted hashes of the duplicate keys of the last split's training rows.
    training_hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    # [rows]: equal for rows with the same activation. It is set only if their groups could not be merged.
    activation_ids: np.ndarray | None = None

    @property
    def test_indices(self) -> np.ndarray:
        """The indices of the test rows of all splits, concatenated in split order."""
        return np.concatenate([split.test for split in self.splits])


def validate_data(
    rows: LabelledExamples, config: Config, transfer_datasets: Sequence[DatasetConfig] = ()
) -> ValidatedData:
    """Drop rare word-level classes, load the transfer datasets, and raise `ProbingError` if the data is unusable.

    This imports neither torch nor a tokenizer, so that a command rejects a bad file quickly.
    """
    if config.needs_zero_shot_logits:
        validate_question(rows, config)
    rows = drop_rare_classes(rows, config)
    transfer_sources = [load_transfer_source(dataset, rows, config) for dataset in transfer_datasets]
    if not any(examples.is_ungraded for examples in (rows, *(source.rows for source in transfer_sources))):
        check_splittable(rows, transfer_sources, config)
    return ValidatedData(rows, transfer_sources)


def needs_split_for_extraction(config: Config) -> bool:
    """Return True if the rows to extract depend on the split, as transfer rows and zero-shot questions do."""
    return bool(config.transfer) or config.needs_zero_shot_logits


def prepare_data(
    rows: LabelledExamples,
    config: Config,
    transfer_sources: Sequence[TransferSource] = (),
    key_source: ModelKeySource | None = None,
) -> PreparedData:
    """Merge the groups of duplicate rows, split them, and exclude the training rows from each transfer set.

    `key_source` identifies the rows that the model cannot distinguish, such as texts that are equal after truncation.
    Noise is added later, so it affects neither the groups nor the splits.
    """
    join_copies, activation_ids = config.dataset.join_copies, None
    if key_source and join_copies:
        rows, activation_ids = _merge_equal_activations(rows, transfer_sources, key_source, config)
    rows = replace(rows, groups=merge_duplicates(rows.groups, compute_model_keys(rows, key_source, join_copies)))
    rows = drop_rare_classes(rows, config)  # Merging can leave a class with too few groups.
    splits = make_splits(rows, config)
    training_hashes = np.unique(hash_examples(rows.select_rows(splits[-1].train), key_source, join_copies))
    transfers = _build_transfer_sets(transfer_sources, rows, training_hashes, key_source)
    _check_scale(rows, transfers, config)
    scale = choose_scale(config.dataset.scale, rows)
    return PreparedData(rows, splits, transfers, scale, training_hashes, activation_ids)


def prepare_targets(
    validated_targets: Sequence[ValidatedData], config: Config, key_source: ModelKeySource
) -> list[PreparedData]:
    """Group and split the rows once, and return the prepared data of each target that shares them."""
    shared, prepared_targets = prepare_data(validated_targets[0].rows, config, key_source=key_source), []
    for validated in validated_targets:
        rows = shared.rows.select_target(validated.rows.target_index)
        with name_target_in_errors(rows.target_name):
            transfers = _build_transfer_sets(validated.transfer_sources, rows, shared.training_hashes, key_source)
            _check_scale(rows, transfers, config)
        splits, scale = adapt_splits(shared.splits, rows, config), choose_scale(config.dataset.scale, rows)
        prepared_targets.append(replace(shared, rows=rows, splits=splits, transfers=transfers, scale=scale))
    return prepared_targets


def _merge_equal_activations(
    rows: LabelledExamples, transfer_sources: Sequence[TransferSource], key_source: ModelKeySource, config: Config
) -> tuple[LabelledExamples, np.ndarray | None]:
    """Merge the groups of rows with the same activation, because a probe could otherwise memorize their labels.

    Merging may leave no usable split, for example when the probed token is a common first word. In that case this
    returns the rows unchanged, with their activation IDs for the diagnostics.
    """
    activation_keys = key_source.compute_activation_keys(rows)
    if activation_keys is None:
        return rows, None
    activation_ids = factorize_sorted(activation_keys)
    merged_rows = replace(rows, groups=merge_groups(rows.groups, activation_ids))
    if np.array_equal(merged_rows.groups, rows.groups):
        return rows, None
    max_group_size = max(_MAX_MERGED_GROUP_FRACTION * len(rows), int(np.bincount(rows.groups).max()))
    if np.bincount(merged_rows.groups).max() > max_group_size:
        return rows, activation_ids
    try:
        check_splittable(merged_rows, transfer_sources, config)
    except ProbingError:
        return rows, activation_ids
    return merged_rows, None


def check_splittable(rows: LabelledExamples, transfer_sources: Sequence[TransferSource], config: Config) -> None:
    """Raise `ProbingError` unless the current groups allow usable splits and leave rows in every transfer set."""
    is_test = select_test_masks(rows, config)[-1]
    transfers = []
    if transfer_sources:
        training_hashes = hash_examples(rows.select_rows(np.flatnonzero(~is_test)), None, config.dataset.join_copies)
        transfers = _build_transfer_sets(transfer_sources, rows, training_hashes, None)
    _check_scale(rows, transfers, config)


def _check_scale(rows: LabelledExamples, transfers: Sequence[TransferSet], config: Config) -> None:
    if config.dataset.scale == "log":
        for examples in (rows, *(transfer.rows for transfer in transfers)):
            check_log_targets(examples)


def _build_transfer_sets(
    transfer_sources: Sequence[TransferSource],
    rows: LabelledExamples,
    training_hashes: np.ndarray,
    key_source: ModelKeySource | None,
) -> list[TransferSet]:
    schema = LabelSchema(rows.by_word, rows.classes, rows.has_positive, has_excluded_classes=rows.by_word)
    return [
        exclude_training_overlap(
            build_transfer_set(source.dataset, source.rows, schema),
            training_hashes,
            key_source.with_template(source.dataset.template) if key_source else None,
        )
        for source in transfer_sources
    ]
