"""Conversion of string columns to `LabelledExamples`: row selection, label parsing and grouping of duplicates."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from probing.config.schema import Config, DatasetConfig, as_list
from probing.data.examples import LabelledExamples, SharedTarget, name_target_in_errors
from probing.data.layouts import LabelledColumns, read_columns
from probing.data.parsing import labels, numbers
from probing.data.parsing.cells import format_first_origin, format_origin, normalize_text
from probing.data.parsing.metadata import parse_metadata_column
from probing.data.prompts import check_not_empty, get_field_names, join_fields
from probing.data.responses import format_reference
from probing.data.splitting.deduplication import factorize_sorted, merge_groups, normalize_group_name
from probing.data.splitting.keys import compute_data_keys, merge_duplicates
from probing.data.splitting.splits import sample_examples
from probing.runtime.errors import ProbingError
from probing.runtime.files import hash_json


@dataclass(frozen=True)
class _ParsedLabels:
    """The source indices of the selected rows, and their targets."""

    source_indices: np.ndarray
    targets: np.ndarray
    classes: tuple[labels.Label, ...] = ()
    has_positive: bool = False
    class_ranks: np.ndarray | int = 0  # The index of each row's class in `dataset.classes`.

    def select_rows(self, mask: np.ndarray) -> "_ParsedLabels":
        arrays: dict[str, Any] = {
            name: value[mask] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return replace(self, **arrays)


def load_examples(
    dataset: DatasetConfig, config: Config, known_classes: Sequence[labels.Label] = ()
) -> LabelledExamples:
    """Read the files of `dataset` and return their labelled examples."""
    columns = read_columns(dataset, get_required_fields(dataset, config), config.data_dir)
    return build_examples(columns, dataset, config, known_classes=known_classes)


def get_required_fields(dataset: DatasetConfig, config: Config) -> list[str]:
    """Return the field names of `dataset.template`, and of `dataset.question` if the run uses it."""
    question_fields = get_field_names(str(dataset.question)) if config.needs_zero_shot_logits else []
    return list(dict.fromkeys(get_field_names(dataset.template) + question_fields))


def build_examples(
    columns: LabelledColumns,
    dataset: DatasetConfig,
    config: Config,
    activation_ids: np.ndarray | None = None,
    known_classes: Sequence[labels.Label] = (),
) -> LabelledExamples:
    """Parse the labels, group the duplicates, sort the rows, and sample `dataset.limit` of them.

    If `columns` has no texts, `activation_ids` [source rows] identifies the duplicates instead. `known_classes` are the
    classes of trained probes: a label that matches one is never taken for a missing value or a continuous target.
    """
    if columns.examples.is_ungraded and not config.generates_responses:
        raise ProbingError(
            f"{dataset.name} has references, so its labels come from grading the model's responses. Add "
            "generation=greedy or generation=sample."
        )
    is_unlabelled, parsed_targets = _parse_label_columns(columns, dataset, config.task == "regression", known_classes)
    parsed = parsed_targets[0]  # With several targets, the first one determines the row order for all.
    indices, source_row_count = parsed.source_indices, len(columns.labels)

    group_names = None
    if columns.groups is not None:
        group_names = _parse_group_names(columns.groups.iloc[indices])
        user_groups = factorize_sorted(group_names)
        if dataset.join_copies:
            group_names = np.array([normalize_group_name(name) for name in group_names], object)
    else:
        user_groups = np.arange(len(indices)) if columns.source_row_ids is None else columns.source_row_ids[indices]

    raw_examples = columns.examples.select_rows(indices)
    is_stripped = raw_examples.should_strip() if dataset.strip == "auto" else bool(dataset.strip)
    examples = raw_examples.strip_whitespace() if is_stripped else raw_examples
    span_bounds = [] if examples.spans is None else list(examples.spans.T)
    if activation_ids is None:
        prompt_fields = get_field_names(dataset.template)
        check_not_empty(examples.fields[prompt_fields])
        texts = np.array(join_fields(examples.fields[prompt_fields]), object)
        keys = compute_data_keys(texts, group_names, dataset.join_copies)
        content_ids = factorize_sorted(keys["text"])
        raw_text_ids = factorize_sorted(join_fields(raw_examples.fields[prompt_fields]))
        order = np.lexsort((user_groups, parsed.targets, *span_bounds, raw_text_ids, content_ids))
    else:
        texts, keys = None, compute_data_keys(None, group_names, dataset.join_copies)
        content_ids, order = activation_ids[indices], np.arange(len(indices))
    is_test = None if columns.is_test is None else columns.is_test[indices]

    # The content hash includes the groups after merging exact duplicates only.
    exact_groups = merge_groups(content_ids, user_groups)
    test_flags = np.zeros(len(order)) if is_test is None else is_test
    hashed_columns = [raw_examples.fields.to_numpy(), parsed.targets, exact_groups, test_flags, *span_bounds]
    if raw_examples.conversations is not None:  # Transcripts omit tool calls.
        hash_keys = [conversation.format_hash_key() for conversation in raw_examples.conversations]
        hashed_columns.append(np.array(hash_keys, object))
    if examples.references is not None:
        hashed_columns.append(np.array(list(map(format_reference, examples.references)), object))
    duplicate_ids = content_ids
    if span_bounds:
        duplicate_ids = np.unique([content_ids, *span_bounds], axis=1, return_inverse=True)[1].ravel()
    rows = LabelledExamples(
        **vars(examples),
        source=columns.source,
        content_hash=hash_json([parsed.classes, *(column[order].tolist() for column in hashed_columns)]),
        source_row_count=source_row_count,
        unlabelled_count=int(is_unlabelled.sum()),
        classes=parsed.classes,
        has_positive=parsed.has_positive,
        is_stripped=is_stripped,
        texts=texts,
        source_indices=indices,
        paper_order=parsed.class_ranks * source_row_count + indices,
        targets=parsed.targets,
        group_names=group_names,
        user_groups=user_groups,
        groups=merge_duplicates(exact_groups, keys),
        duplicate_ids=duplicate_ids,
        is_test=is_test,
        metadata=tuple(parse_metadata_column(column, indices) for column in columns.metadata),
    ).select_rows(order)
    names = as_list(dataset.shared_labels) if columns.shared_labels else []
    if not names:
        return sample_examples(rows, dataset.limit, config.seed) if dataset.limit else rows

    # Every target influences the split, so each one's hash covers all of them.
    shared_hash = hash_json(
        [rows.content_hash, *([other.classes, other.targets[order].tolist()] for other in parsed_targets)]
    )
    rows = _attach_targets(rows, names, parsed_targets, shared_hash)
    if dataset.limit:
        rows = _attach_targets(sample_examples(rows, dataset.limit, config.seed), names, parsed_targets, shared_hash)
    return rows.select_target(names.index(dataset.label))


def relabel_examples(
    rows: LabelledExamples,
    cells: pd.Series,
    dataset: DatasetConfig,
    config: Config,
    known_classes: Sequence[labels.Label] = (),
) -> LabelledExamples:
    """Replace the labels of `rows` by `cells`, which are parsed like the label column of a file."""
    columns = LabelledColumns(rows.source, rows, cells)
    is_unlabelled, (parsed,) = _parse_label_columns(columns, dataset, config.task == "regression", known_classes)
    return replace(
        rows.select_rows(parsed.source_indices),
        targets=parsed.targets,
        classes=parsed.classes,
        has_positive=parsed.has_positive,
        unlabelled_count=int(is_unlabelled.sum()),
    )


def _attach_targets(
    rows: LabelledExamples, names: Sequence[str], parsed_targets: Sequence[_ParsedLabels], shared_hash: str
) -> LabelledExamples:
    shared_targets = []
    for name, parsed in zip(names, parsed_targets):
        targets = np.full(rows.source_row_count, -1, parsed.targets.dtype)
        targets[rows.source_indices] = parsed.targets[np.searchsorted(parsed.source_indices, rows.source_indices)]
        content_hash = hash_json([shared_hash, name])
        shared_targets.append(SharedTarget(name, parsed.classes, parsed.has_positive, content_hash, targets))
    return replace(rows, shared_targets=tuple(shared_targets))


def _parse_label_columns(
    columns: LabelledColumns, dataset: DatasetConfig, is_regression: bool, known_classes: Sequence[labels.Label]
) -> tuple[np.ndarray, list[_ParsedLabels]]:
    """Return a mask of the rows that lack any label, and each label column on the rows that all of them select."""
    if columns.examples.is_ungraded:  # All rows are selected, and share a placeholder class until `relabel_examples`.
        indices = np.arange(len(columns.labels))
        return np.zeros(len(indices), bool), [_ParsedLabels(indices, np.zeros_like(indices), classes=("",))]
    variants = {column.name: replace(columns, labels=column) for column in columns.shared_labels} or {None: columns}
    is_unlabelled, parsed_targets = np.zeros(len(columns.labels), bool), []
    for name, variant in variants.items():
        with name_target_in_errors(name):
            is_unlabelled |= _find_unlabelled_rows(variant, dataset, is_regression, known_classes).to_numpy()
    if is_unlabelled.all():
        raise ProbingError(f"{columns.source}: no row has all of the labels {list(variants)}. Probe them separately.")
    for name, variant in variants.items():
        with name_target_in_errors(name):
            parsed_targets.append(
                _parse_labels(variant, np.flatnonzero(~is_unlabelled), dataset, is_regression, known_classes)
            )
    indices = reduce(np.intersect1d, [parsed.source_indices for parsed in parsed_targets])
    if not len(indices):
        raise ProbingError(f"{columns.source}: no row has one of dataset.classes in all of {list(variants)}.")
    return is_unlabelled, [parsed.select_rows(np.isin(parsed.source_indices, indices)) for parsed in parsed_targets]


def _find_unlabelled_rows(
    columns: LabelledColumns, dataset: DatasetConfig, is_regression: bool, known_classes: Sequence[labels.Label]
) -> pd.Series:
    """Return a mask of the rows without a label, and raise `ProbingError` unless they may be skipped."""
    is_unlabelled = labels.find_unlabelled(columns.labels, dataset, is_regression, columns.examples.by_word)
    if known_classes:
        is_unlabelled &= np.array(labels.match_labels(columns.labels, known_classes, columns.examples.by_word)) < 0
    if is_unlabelled.all():
        raise ProbingError(f"{columns.source}: no row has a label. Check dataset.label or dataset.hub_split.")
    is_invalid = is_unlabelled
    if columns.examples.by_word:
        # A word may have no label (a noun has no tense): it stays in its sentence but is not probed.
        missing_forms = columns.labels[is_unlabelled].unique()
        valid_forms = [form for form in missing_forms if labels.normalize_label(form) in ("", labels.IGNORE_INDEX)]
        is_invalid = is_unlabelled & ~columns.labels.isin(valid_forms)
    if is_invalid.any() and not dataset.skip_unlabelled:
        label = columns.labels[is_invalid].iloc[0].strip()
        problem = f"the label {label!r} looks missing" if label else "the label is empty"
        alternative = " If it is a class, list all classes in dataset.classes." if label and not is_regression else ""
        raise ProbingError(
            f"{format_first_origin(is_invalid)}: {problem}. Add a label, or skip all {is_unlabelled.sum():,} "
            f"unlabelled rows with dataset.skip_unlabelled=true.{alternative}"
        )
    return is_unlabelled


def _parse_labels(
    columns: LabelledColumns,
    indices: np.ndarray,
    dataset: DatasetConfig,
    is_regression: bool,
    known_classes: Sequence[labels.Label],
) -> _ParsedLabels:
    """Parse the labels at `indices`, and select rows according to `dataset.classes` and `dataset.per_class`."""
    cells = columns.labels.iloc[indices]
    if is_regression:
        targets = numbers.parse_targets(cells)
        _reject_total_row(columns.examples.fields.iloc[indices[-1]], targets)
        return _ParsedLabels(indices, targets)

    case_sensitive = columns.examples.by_word
    known_indices = dict.fromkeys(labels.match_labels(cells.unique(), known_classes, case_sensitive))
    known_names = [] if -1 in known_indices else [str(known_classes[index]) for index in known_indices]
    class_names = dataset.classes or known_names or labels.find_classes(columns.source, cells, case_sensitive)
    labels.check_class_count(columns.source, len(class_names))
    class_indices = pd.Series(labels.match_labels(cells, class_names, case_sensitive))
    is_selected = class_indices >= 0
    if dataset.per_class:
        is_selected &= class_indices.groupby(class_indices).cumcount() < dataset.per_class
    selected_class_indices = class_indices[is_selected].to_numpy()

    # Each class is named by its most frequent surface form.
    selected_labels = pd.Series(cells.str.strip().to_numpy()[is_selected])
    surface_forms = selected_labels.groupby(selected_class_indices).agg(lambda forms: forms.mode()[0])
    for class_index, name in enumerate(class_names):
        if class_index not in surface_forms:
            raise ProbingError(f"{columns.source} has no label {name!r}. Correct dataset.classes or dataset.label.")
    positive = dataset.positive if dataset.positive is not None else next(iter(as_list(dataset.pair)), None)
    ordered_names, has_positive = labels.order_classes(columns.source, surface_forms.tolist(), positive)
    return _ParsedLabels(
        source_indices=indices[is_selected],
        targets=np.array([ordered_names.index(name) for name in surface_forms])[selected_class_indices],
        classes=labels.convert_class_types(ordered_names),
        has_positive=has_positive,
        class_ranks=selected_class_indices if dataset.classes or dataset.per_class else 0,
    )


def _reject_total_row(last_row: pd.Series, targets: np.ndarray) -> None:
    """Raise `ProbingError` if the last row is a spreadsheet's total of the other targets."""
    is_named_total = any(re.fullmatch(r"(grand )?(total|sum)s?:?", normalize_text(text)) for text in last_row)
    if is_named_total and np.isclose(targets[-1], targets[:-1].sum(), rtol=1e-3):
        raise ProbingError(f"{format_origin(last_row.name)}: this is the total of the preceding rows. Delete the row.")


def _parse_group_names(cells: pd.Series) -> np.ndarray:
    names = cells.map(normalize_text)
    if (names == "").any():
        raise ProbingError(f"{format_first_origin(names == '')}: the group is empty. Add a group or delete the row.")
    return names.to_numpy(object)
