"""Parsing of the `texts`, `labels`, `groups`, `span` and `split` arguments of an API call."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from more_itertools import always_iterable
from torch import Tensor

from probing.api.columns import INPUT_SOURCE, are_column_names, has_column, select_column, to_column, to_row_lists
from probing.api.metadata import check_covariates_exclude_labels, parse_metadata_options
from probing.api.types import Groups, Labels, Texts
from probing.config.presets import resolve_transfer_datasets
from probing.config.schema import Config, DatasetConfig, as_list
from probing.data.examples import Examples
from probing.data.layouts import LabelledColumns, find_test_rows, make_placeholder_labels
from probing.data.parsing import cells
from probing.data.parsing.conversations import CONVERSATION_VERSION, contains_conversations, is_conversation
from probing.data.parsing.texts import CONVERSATION_COLUMNS, WORD_COLUMNS, has_word_labels, parse_examples
from probing.data.parsing.words import contains_word_lists
from probing.data.prompts import get_field_names
from probing.runtime.errors import ProbingError
from probing.tokenization.spec import ExtractionSpec


def resolve_span(texts: Texts, options: Mapping[str, object], span_columns: object) -> object:
    """Return the option `span` if it is set, or else `span_columns`, after checking that `texts` has those columns."""
    if options.get("span") is not None:
        return options["span"]
    if span_columns and not isinstance(texts, pd.DataFrame):
        raise ProbingError(
            f"Each text needs a span. Pass span=[...], or pass texts as a DataFrame with the columns {span_columns}."
        )
    for name in as_list(span_columns):
        select_column(texts, name, "texts")
    return span_columns or None


def parse_texts(
    texts: Texts, field_names: list[str], text_column: str, span: object = None, tools_column: str | None = None
) -> Examples:
    """Parse unlabelled `texts`. A DataFrame has a column for each of `field_names`, and any that `span` names."""
    fields = _build_field_table(texts, field_names, text_column, "texts")
    spans = _build_span_table(span, texts, len(fields), "texts")
    return parse_examples(fields, field_names, text_column, spans, None, _select_tools(texts, fields, tools_column))


def parse_inference_examples(spec: ExtractionSpec, texts: Texts, span: object, by_word: bool | None) -> Examples:
    """Parse new `texts` for probes that were trained with `spec`. If `by_word` is None, it is inferred."""
    field_names = get_field_names(spec.template)
    fields = _build_field_table(texts, field_names, spec.text_columns, "texts")
    spans = _build_span_table(span, texts, len(fields), "texts")
    return parse_examples(
        fields,
        field_names,
        spec.text_column,
        spans,
        by_word,
        _select_tools(texts, fields, spec.tools),
        spec.conversation_version,
    )


def parse_labelled_columns(
    texts: Texts,
    labels: Labels | None,
    groups: Groups | None,
    field_names: list[str],
    dataset: DatasetConfig,
    options: Mapping[str, object],
    conversation_version: int = CONVERSATION_VERSION,
    target_columns: Mapping[str, Labels] | None = None,
    is_graded: bool = False,
) -> LabelledColumns:
    """Parse `texts`, `labels` and `groups`, and the options that have a value per row, such as `span` and `split`.

    `target_columns` has the values of each of `dataset.shared_labels`, which include `labels`.
    With `is_graded`, `labels` has the reference of each row, or is None if the grader needs none.
    """
    fields = _build_field_table(texts, field_names, dataset.text, INPUT_SOURCE)
    row_count, split, is_test = len(fields), options.get("split"), None
    if split is not None and not isinstance(split, str):
        is_test = find_test_rows(cells.format_label_column(to_column("split", split, row_count)))
    has_word_lists = any(contains_word_lists(column) for _, column in fields.items())
    if is_graded:
        label_column = make_placeholder_labels(fields.index)
    else:
        label_column = to_column("labels", to_row_lists(labels) if has_word_lists else labels, row_count)
    spans = _build_span_table(resolve_span(texts, options, dataset.span), texts, row_count, INPUT_SOURCE)
    parsed_examples = parse_examples(
        fields,
        field_names,
        dataset.text,
        spans,
        has_word_labels(fields, label_column),
        _select_tools(texts, fields, dataset.tools),
        conversation_version,
    )
    if is_graded:
        references = [None] * row_count if labels is None else to_row_lists(labels)
        parsed_examples = parsed_examples.with_references(to_column("references", references, row_count))
    group_column = None if groups is None else to_column("groups", groups, row_count)
    columns = LabelledColumns.from_cells(INPUT_SOURCE, parsed_examples, label_column, group_column, is_test)
    shared_labels = [
        to_column(f"labels[{name!r}]", to_row_lists(values) if has_word_lists else values, row_count).rename(name)
        for name, values in (target_columns or {}).items()
    ]
    metadata = parse_metadata_options(options, dataset, texts, row_count)
    check_covariates_exclude_labels(metadata, shared_labels or [label_column.rename(dataset.label)])
    return columns.with_columns(metadata, shared_labels)


def resolve_transfer_files(config: Config, columns: LabelledColumns) -> list[DatasetConfig]:
    """Return the datasets of `transfer`. A file's group column is looked up by the name of the caller's `groups`."""
    group_column = None if columns.groups is None else str(columns.groups.name)
    return resolve_transfer_datasets(replace(config, dataset=replace(config.dataset, group=group_column)))


def _select_tools(texts: Texts, fields: pd.DataFrame, tools_column: str | None) -> pd.Series | None:
    """Return the column of tool schemas if `fields` has conversations. Only the default column is optional."""
    if tools_column is None or fields.shape[1] != 1 or not contains_conversations(fields.iloc[:, 0]):
        return None
    if isinstance(texts, pd.DataFrame) and has_column(texts, tools_column):
        return select_column(texts, tools_column, INPUT_SOURCE)
    if tools_column != DatasetConfig.tools:
        raise ProbingError(f"tools={tools_column!r} requires texts to be a DataFrame with that column.")
    return None


def _build_span_table(span: Any, texts: Texts, row_count: int, source: str) -> pd.DataFrame | None:
    if span is None:
        return None
    if are_column_names(span, texts):
        return pd.concat([select_column(texts, name, source) for name in always_iterable(span)], axis=1)
    if getattr(span, "ndim", 1) == 2 and span.shape[1] == 2:
        span = np.asarray(span).tolist()
    return to_column("span", [span] * row_count if isinstance(span, str) else span, row_count, source).to_frame()


def _build_field_table(
    texts: Texts, field_names: list[str], text_columns: str | list[str], source: str
) -> pd.DataFrame:
    """Return one column per template field. The field `text` uses the first of `text_columns` that exists."""
    if isinstance(texts, Tensor) or hasattr(texts, "input_ids"):
        raise ProbingError(
            "texts must contain strings, not numbers such as token ids. Decode them with tokenizer.batch_decode."
        )
    if not isinstance(texts, pd.DataFrame):
        if len(field_names) > 1:
            raise ProbingError(
                f"The template has the fields {field_names}, so texts must be a DataFrame with those columns."
            )
        if isinstance(texts, np.ndarray) and texts.dtype.kind in "OU":
            texts = to_row_lists(texts)
        is_single_example = isinstance(texts, str) or is_conversation(texts)
        return to_column("texts", [texts] if is_single_example else texts, source=source).to_frame()
    if not field_names:
        return pd.DataFrame(index=cells.build_origin_index(source, range(len(texts))), dtype=object)

    text_candidates = [*always_iterable(text_columns), "text", *CONVERSATION_COLUMNS, *WORD_COLUMNS]
    field_columns = []
    for field_name in field_names:
        candidates = text_candidates if field_name == "text" else []
        column_name = next((candidate for candidate in candidates if has_column(texts, candidate)), field_name)
        if not has_column(texts, column_name) and field_names == ["text"] and texts.shape[1] == 1:
            column_name = texts.columns[0]
        field_columns.append(select_column(texts, column_name, source))
    return pd.concat(field_columns, axis=1)
