"""Dataset layouts (label columns, text pairs, one file per class, predefined splits) read into common columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from probing.config.schema import METADATA_SETTINGS, DatasetConfig, as_list
from probing.data.examples import Examples
from probing.data.io.files import strip_compression_suffix
from probing.data.io.sources import read_table
from probing.data.io.tables import MissingColumnError, check_row_count
from probing.data.parsing import cells, words
from probing.data.parsing.cells import normalize_keyword, normalize_text
from probing.data.parsing.conversations import contains_conversations, is_message, join_preference_messages
from probing.data.parsing.metadata import MetadataCells
from probing.data.parsing.texts import CONVERSATION_COLUMNS, has_word_labels, parse_examples
from probing.data.prompts import is_identity_template
from probing.runtime.errors import ProbingError

_TRAINING_NAMES = {"train", "training", "tr", "trn"}
_VALIDATION_NAMES = {"validation", "valid", "val", "va", "dev", "development"}
_TEST_NAMES = {"test", "testing", "te", "tst"}
_BOOLEAN_VALUES = dict.fromkeys(("true", "1", "1.0", "yes"), True) | dict.fromkeys(("false", "0", "0.0", "no"), False)


@dataclass(frozen=True)
class LabelledColumns:
    """Examples with their unparsed label and group strings, indexed by each row's origin."""

    source: str
    examples: Examples  # Contains the fields that the templates refer to.
    labels: pd.Series
    groups: pd.Series | None = None
    is_test: np.ndarray | None = None
    source_row_ids: np.ndarray | None = None  # Equal for the paired texts, or the words, of one source row.
    metadata: Sequence[MetadataCells] = ()
    shared_labels: Sequence[pd.Series] = ()  # The columns of `dataset.shared_labels`, one of which is `labels`.

    @classmethod
    def from_cells(
        cls,
        source: str,
        examples: Examples,
        labels: pd.Series,
        groups: pd.Series | None,
        is_test: np.ndarray | None,
        pair_ids: np.ndarray | None = None,
    ) -> Self:
        """Build the columns from one cell per source row. A sentence is expanded into one row per word."""
        sentence_indices = examples.sentence_indices
        if sentence_indices is not None and groups is not None and any(map(words.is_list, groups)):
            raise ProbingError(
                f"{source}: {groups.name} has a value for each word, but a sentence cannot be divided between "
                "groups. Use a group column with one value per sentence."
            )
        groups = None if groups is None else cells.format_string_column(groups)
        if sentence_indices is None:
            return cls(source, examples, cells.format_label_column(labels), groups, is_test, pair_ids)
        check_row_count(source, len(sentence_indices))
        return cls(
            source,
            examples,
            labels=cells.format_label_column(words.flatten_word_labels(labels, sentence_indices)),
            groups=None if groups is None else groups.iloc[sentence_indices],
            is_test=None if is_test is None else is_test[sentence_indices],
            source_row_ids=sentence_indices,
        )

    def with_columns(self, metadata: Sequence[MetadataCells], shared_labels: Sequence[pd.Series]) -> Self:
        """Add columns that have one cell per source row. For words, a metadata cell may describe the whole sentence."""
        return replace(
            self,
            metadata=[column._replace(cells=self._format_metadata_cells(column)) for column in metadata],
            shared_labels=[cells.format_label_column(self._flatten_word_lists(column)) for column in shared_labels],
        )

    def _format_metadata_cells(self, column: MetadataCells) -> pd.Series:
        values, sentence_indices = column.cells, self.examples.sentence_indices
        if sentence_indices is not None:
            has_lists = any(map(words.is_list, values))
            values = self._flatten_word_lists(values) if has_lists else values.iloc[sentence_indices]
        is_nested = values.map(lambda value: not isinstance(value, str) and np.iterable(value))
        if is_nested.any():
            raise ProbingError(
                f"{cells.format_first_origin(is_nested)}: the column {values.name!r} of dataset.{column.setting} has "
                "several values, but must have a single string or number. Select one with a dotted column name."
            )
        return cells.format_string_column(values)

    def _flatten_word_lists(self, column: pd.Series) -> pd.Series:
        sentence_indices = self.examples.sentence_indices
        return column if sentence_indices is None else words.flatten_word_labels(column, sentence_indices)


def make_placeholder_labels(origins: pd.Index) -> pd.Series:
    """Return the label column of rows whose labels come from grading, after their responses are generated."""
    return pd.Series("", origins, object, "label")


def get_field_column(field: str, dataset: DatasetConfig) -> str:
    """Return the name of the column that provides the template field `field`."""
    return dataset.text if field == "text" else field


def read_columns(dataset: DatasetConfig, fields: Sequence[str], data_dir: str) -> LabelledColumns:
    """Read the template `fields`, labels, groups, spans and predefined split from all files of `dataset`."""
    paths, test_paths = as_list(dataset.path), as_list(dataset.test_path)
    if not paths:
        raise ProbingError("dataset.path is not set: add dataset.path=YOUR_DATA.")
    dataset = replace(dataset, label=dataset.reference or dataset.label)
    field_columns = [get_field_column(field, dataset) for field in fields]
    for name in dataset.shared_labels or [dataset.label]:
        if normalize_text(name) in map(normalize_text, field_columns) and not dataset.pair:
            raise ProbingError(f"The prompt would contain the label column {name!r}. Remove it from the template.")
    span_columns = as_list(dataset.span)
    column_names = [*field_columns, *span_columns, *filter(None, [dataset.group, dataset.split])]
    column_names += [*as_list(dataset.covariates), *as_list(dataset.subgroups), *as_list(dataset.shared_labels)]

    if dataset.pair:
        if "text" not in fields:
            raise ProbingError(
                "dataset.pair requires {text} in dataset.template, where each text of a pair is inserted."
            )
        tables = [_read_pairs(path, column_names, dataset, data_dir) for path in paths + test_paths]
    else:
        tables = _read_labelled_tables(paths, test_paths, column_names, dataset, data_dir)
    source, table = " and ".join(paths + test_paths), pd.concat(tables)
    check_row_count(source, len(table))

    is_test = None
    if test_paths:
        is_test = np.arange(len(table)) >= sum(map(len, tables[: len(paths)]))
    elif dataset.split:
        is_test = find_test_rows(cells.format_label_column(table[dataset.split]))
    texts, labels = table[field_columns], table[dataset.label]
    labels = make_placeholder_labels(labels.index) if dataset.reference else labels
    if not dataset.classes:
        words.reject_stringified_lists(texts.iloc[:, 0], labels)
    spans = table[span_columns] if span_columns else None
    tools = None
    if contains_conversations(texts.iloc[:, 0]):
        key_columns = as_list(dataset.pair) or field_columns
        tools = pd.concat(
            read_tools(path, key_columns, dataset, data_dir).reindex(file_table.index)
            for path, file_table in zip(paths + test_paths, tables)
        )
    examples = parse_examples(texts, fields, dataset.text, spans, has_word_labels(texts, labels), tools)
    if dataset.reference:
        examples = examples.with_references(table[dataset.reference])
    pair_ids = np.arange(len(table)) // 2 if dataset.pair else None
    metadata = [
        MetadataCells(setting, table[name])
        for setting in METADATA_SETTINGS
        for name in as_list(getattr(dataset, setting))
    ]
    return LabelledColumns.from_cells(
        source, examples, labels, table[dataset.group] if dataset.group else None, is_test, pair_ids
    ).with_columns(metadata, [table[name] for name in as_list(dataset.shared_labels)])


def read_tools(path: str, key_columns: Sequence[str], dataset: DatasetConfig, data_dir: str) -> pd.Series:
    """Return the column `dataset.tools` of `path`, or an empty column if it is None, or the default and absent.

    `key_columns` are columns that the file has, by which the readers identify its header and its rows.
    """
    if dataset.tools is not None:
        try:
            return read_table(path, [*key_columns, dataset.tools], dataset, data_dir)[dataset.tools]
        except MissingColumnError as error:
            if dataset.tools != DatasetConfig.tools:
                raise ProbingError(f"{error.description} Add the column, or correct dataset.tools.") from error
    return pd.Series(index=cells.build_origin_index(path, []), dtype=object)


def find_test_rows(split: pd.Series) -> np.ndarray:
    """Parse a split column into a mask of the test rows.

    Validation rows are used for training, or for testing if no row is marked as test.
    """
    values = split.map(normalize_keyword)
    is_boolean = values.isin(_BOOLEAN_VALUES).mean() > 0.5
    is_invalid = ~values.isin(_BOOLEAN_VALUES if is_boolean else _TRAINING_NAMES | _VALIDATION_NAMES | _TEST_NAMES)
    if is_invalid.any():
        allowed = "true or false" if is_boolean else "train, validation or test"
        raise ProbingError(
            f"{cells.format_first_origin(is_invalid)}: invalid split {split[is_invalid].iloc[0]!r}. Use {allowed}."
        )
    if not is_boolean:
        return values.isin(_TEST_NAMES if values.isin(_TEST_NAMES).any() else _VALIDATION_NAMES).to_numpy()

    # The name of a boolean column determines whether true means train or test.
    name_words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(split.name)).lower()))
    marks_training = bool(name_words & _TRAINING_NAMES)
    marks_test = bool(name_words & (_TEST_NAMES | _VALIDATION_NAMES | {"holdout"}))
    if marks_training == marks_test or name_words & {"not", "non"}:
        raise ProbingError(
            f"{cells.format_origin(split.index[0])}: the split {split.iloc[0]!r} could mean train or test. "
            "Use train or test, or name the column is_test or is_train."
        )
    return values.map(_BOOLEAN_VALUES).to_numpy(bool) == marks_test


def _read_pairs(path: str, column_names: list[str], dataset: DatasetConfig, data_dir: str) -> pd.DataFrame:
    """Return two consecutive rows per source row, each labelled with the name of its `dataset.pair` column."""
    pair_columns = as_list(dataset.pair)
    shared_columns = [column for column in column_names if column not in (dataset.text, dataset.label)]
    table = read_table(path, [*pair_columns, *shared_columns], dataset, data_dir)
    table = _join_shared_messages(table, path, dataset, data_dir)
    member_tables = [
        table[shared_columns].assign(**{dataset.text: table[name], dataset.label: name}) for name in pair_columns
    ]
    interleaved_indices = np.arange(2 * len(table)).reshape(2, -1).T.ravel()
    return pd.concat(member_tables).iloc[interleaved_indices]


def _join_shared_messages(table: pd.DataFrame, path: str, dataset: DatasetConfig, data_dir: str) -> pd.DataFrame:
    """Convert the `dataset.pair` columns of a preference file to whole conversations. Return other tables unchanged."""
    if not is_identity_template(dataset.template):
        return table
    pair_columns = as_list(dataset.pair)
    shared = _read_shared_messages(path, dataset, data_dir)
    has_messages = any(
        contains_conversations(table[name]) or all(map(is_message, table[name])) for name in pair_columns
    )
    if not has_messages and (shared is None or not contains_conversations(shared)):
        return table
    conversations: dict[str, list[object]] = {name: [] for name in pair_columns}
    for index, origin in enumerate(table.index):
        try:
            for name in pair_columns:
                shared_cell = None if shared is None else shared.iloc[index]
                conversations[name].append(join_preference_messages(shared_cell, table[name].iloc[index]))
        except ProbingError as error:
            raise ProbingError(f"{cells.format_origin(origin)}: {error}") from None
    return table.assign(**{name: pd.Series(values, table.index, object) for name, values in conversations.items()})


def _read_shared_messages(path: str, dataset: DatasetConfig, data_dir: str) -> pd.Series | None:
    """Return the column that precedes both responses of a pair: `dataset.text` if set, or a conventional column."""
    is_explicit = dataset.text != DatasetConfig.text
    available_columns: set[str] | None = None
    for name in [dataset.text] if is_explicit else ["prompt", *CONVERSATION_COLUMNS, "input.messages"]:
        if available_columns is None or any(f"{column}.".startswith(f"{name}.") for column in available_columns):
            try:
                return read_table(path, [*as_list(dataset.pair), name], dataset, data_dir)[name]
            except MissingColumnError as error:
                available_columns = set(map(normalize_text, error.available_columns))
    return None


def _read_labelled_tables(
    paths: list[str], test_paths: list[str], column_names: list[str], dataset: DatasetConfig, data_dir: str
) -> list[pd.DataFrame]:
    """Return one table per file. If there are several files and none has a label column, each file is a class."""
    tables, missing_label_errors = [], []
    for path in paths + test_paths:
        try:
            tables.append(read_table(path, [*column_names, dataset.label], dataset, data_dir))
        except MissingColumnError as error:
            if error.column != dataset.label or dataset.label != DatasetConfig.label or len(paths) == 1:
                raise
            missing_label_errors.append(error)
            tables.append(read_table(path, column_names, dataset, data_dir))
    if not missing_label_errors:
        return tables
    if len(missing_label_errors) < len(tables):
        raise ProbingError(
            f"{missing_label_errors[0].description} Add a label column to every file, or remove it from all."
        )
    classes = _derive_class_names(paths, bool(test_paths)) + _derive_class_names(test_paths, strip_split_name=True)
    return [table.assign(**{dataset.label: name}) for table, name in zip(tables, classes)]


def _derive_class_names(paths: list[str], strip_split_name: bool) -> list[str]:
    """Return each file's stem as its class name, or its directory's name if all stems are equal.

    With `strip_split_name`, harmful_test.json has the class "harmful".
    """
    names = [strip_compression_suffix(Path(path)).stem for path in paths]
    if strip_split_name:
        split_pattern = "|".join(_TRAINING_NAMES | _VALIDATION_NAMES | _TEST_NAMES)
        names = [re.sub(rf"(?i)^({split_pattern})[\W_]+|[\W_]+({split_pattern})$", "", name) for name in names]
    if len(names) > 1 and len(set(names)) == 1:
        return [Path(path).expanduser().absolute().parent.name for path in paths]
    return names
