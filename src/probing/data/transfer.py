"""Other datasets on which a run's probes are scored, mapped to the run's classes and without its training rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from probing.config.schema import Config, DatasetConfig
from probing.data.examples import LabelledExamples
from probing.data.io.sources import read_table
from probing.data.io.tables import MissingColumnError
from probing.data.loading import load_examples
from probing.data.parsing import labels
from probing.data.parsing.cells import format_cell, normalize_text
from probing.data.parsing.numbers import parse_number
from probing.data.splitting.deduplication import normalize_group_name
from probing.data.splitting.keys import ModelKeySource, hash_examples
from probing.runtime.errors import ProbingError


class TransferSource(NamedTuple):
    """A loaded transfer dataset, whose rows still have their original classes."""

    dataset: DatasetConfig
    rows: LabelledExamples


@dataclass(frozen=True)
class TransferSet:
    """A dataset whose targets are indices into the probes' classes."""

    dataset: DatasetConfig
    all_rows: LabelledExamples
    is_training_overlap: np.ndarray  # [all rows]: True if the row's group contains a duplicate of a training row.

    @property
    def name(self) -> str:
        return str(self.dataset.name)

    @property
    def rows(self) -> LabelledExamples:
        """The rows that are scored, which exclude the overlap with the training rows."""
        return self.all_rows.select_rows(np.flatnonzero(~self.is_training_overlap))


class LabelSchema(NamedTuple):
    """The labels that the probes were trained on."""

    by_word: bool
    classes: tuple[labels.Label, ...]
    has_positive: bool
    # True if training may have dropped classes of its source. Unknown classes of other datasets are then dropped too.
    has_excluded_classes: bool


def load_transfer_source(dataset: DatasetConfig, run_rows: LabelledExamples, config: Config) -> TransferSource:
    """Load `dataset` with the whitespace, duplicate and group settings that apply to `run_rows`."""
    # Transfer rows are never rendered with `dataset.question`, so its fields are not required.
    config = replace(config, causal=False, baselines=replace(config.baselines, zero_shot=False))
    strip = run_rows.is_stripped or config.dataset.strip
    dataset = replace(dataset, strip=strip, join_copies=config.dataset.join_copies, word_spacing=run_rows.word_spacing)
    dataset = replace(dataset, covariates=None, subgroups=None, shared_labels=None)
    if run_rows.group_names is not None and not dataset.url:
        dataset = replace(dataset, group=_find_group_column(dataset, set(run_rows.group_names), config.data_dir))
    rows = load_examples(dataset, config, run_rows.classes)

    needs_spans = run_rows.spans is not None and not run_rows.by_word and config.position.startswith("span_")
    if needs_spans and rows.spans is None:
        raise ProbingError(
            f"transfer: position={config.position} requires a span in each row, but {dataset.name} has no "
            "dataset.span. Use another position or transfer dataset."
        )
    return TransferSource(dataset, rows)


def build_transfer_set(dataset: DatasetConfig, rows: LabelledExamples, schema: LabelSchema) -> TransferSet:
    """Map the classes of `rows` to those of `schema` by name, or else map positive class to positive class."""
    if rows.by_word != schema.by_word:
        actual, expected = ("word", "text") if rows.by_word else ("text", "word")
        raise ProbingError(
            f"{dataset.name} has one label per {actual}, but the probes are trained with one label per {expected}. "
            "Use the same kind of labels in both."
        )
    is_unknown = np.array(labels.match_labels(rows.classes, schema.classes, case_sensitive=schema.by_word)) < 0
    if schema.has_excluded_classes and not is_unknown.all():
        rows = rows.drop_classes(is_unknown)

    class_indices = labels.match_labels(rows.classes, schema.classes, case_sensitive=schema.by_word)
    if schema.classes and min(class_indices) >= 0 and len(set(class_indices)) == len(class_indices):
        rows = replace(rows, targets=np.array(class_indices)[rows.targets])
    elif schema.classes and not (schema.has_positive and rows.has_positive):
        raise ProbingError(
            f"{dataset.name} has the classes {list(rows.classes[:9])}, but the probes have the classes "
            f"{list(schema.classes[:9])}. Use the same labels in both, or for binary labels set dataset.positive."
        )
    return TransferSet(dataset, replace(rows, classes=schema.classes), np.zeros(len(rows), bool))


def exclude_training_overlap(
    transfer: TransferSet, training_hashes: np.ndarray, key_source: ModelKeySource | None = None
) -> TransferSet:
    """Exclude every group that contains a duplicate of a training row, as identified by `training_hashes`."""
    rows = transfer.all_rows
    is_duplicate = np.isin(hash_examples(rows, key_source, transfer.dataset.join_copies), training_hashes).any(0)
    is_excluded = np.isin(rows.groups, rows.groups[is_duplicate])
    if is_excluded.all():
        raise ProbingError(
            f"Every row of {transfer.name} has the text, the activation or the group of a training row, so no row "
            "remains to be scored. If the group names are equal only by coincidence, rename the groups."
        )
    return replace(transfer, is_training_overlap=is_excluded)


def _find_group_column(dataset: DatasetConfig, run_group_names: set[str], data_dir: str) -> str | None:
    """Return the configured group column if it exists, or else the column with the most of `run_group_names`.

    Numeric group names are ignored, because any column of IDs would match them.
    """
    path, group_column = str(dataset.path), dataset.group or "group"
    # `read_table` locates the header row by the requested columns, so one that must exist is always requested.
    required_column = dataset.pair[0] if dataset.pair else dataset.reference or dataset.label
    try:
        read_table(path, [required_column, group_column], dataset, data_dir)
        return group_column
    except MissingColumnError as error:
        candidates = [
            column
            for column in error.available_columns
            if column and normalize_text(column) != normalize_text(required_column)
        ]
    non_numeric_names = {name for name in run_group_names if parse_number(name) is None}
    table = read_table(path, [required_column, *candidates], dataset, data_dir)
    match_counts = {
        column: len(non_numeric_names.intersection(normalize_group_name(format_cell(cell)) for cell in table[column]))
        for column in candidates
    }
    best_column = max(sorted(match_counts), key=match_counts.__getitem__, default=None)
    return best_column if best_column is not None and match_counts[best_column] > 1 else None
