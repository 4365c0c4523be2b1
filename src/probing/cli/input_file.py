"""Reading of the input file of `probing-apply`. Torch is not imported, so an invalid file is rejected quickly."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, product
from pathlib import Path

import numpy as np
import pandas as pd

from probing.config.schema import DatasetConfig, as_list
from probing.data.examples import Examples
from probing.data.io.sources import TableChunk, find_fallback_column, iter_table_chunks
from probing.data.io.tables import MissingColumnError
from probing.data.layouts import LabelledColumns, get_field_column, make_placeholder_labels
from probing.data.parsing.cells import get_nested_value, normalize_text
from probing.data.parsing.conversations import contains_conversations, is_conversation, parse_conversations
from probing.data.parsing.texts import has_word_labels, parse_examples
from probing.data.parsing.words import reject_stringified_lists
from probing.data.prompts import check_not_empty, get_field_names
from probing.runs.stored import Json, read_stored_run, translate_corruption_errors
from probing.runs.stored_probe import read_stored_probe, translate_probe_file_errors
from probing.runtime.console import get_logger
from probing.runtime.errors import ProbingError
from probing.tokenization.positions import get_span_columns
from probing.tokenization.spec import ExtractionSpec

logger = get_logger(__name__)

type _LabelColumnNames = tuple[str, str | None]  # The label column and the optional group column.

# A chunk is large enough to amortize the equivalence checks, and the reading of streamed weights.
CHUNK_ROWS, CHUNK_CHARACTERS = 8192, 2**21
# Evaluation needs all rows at once, so the labels of a larger file are scored only on request.
_MAX_EVALUATED_ROWS, _MAX_EVALUATED_CHARACTERS = 50_000, 2**24


@dataclass(frozen=True)
class _FileScan:
    """The result of a pass that validates the format of the whole file, before any model is loaded."""

    dataset: DatasetConfig  # The format options and column names with which the file is read.
    columns: list[str]  # The requested columns.
    all_columns: list[str]
    row_count: int
    character_count: int
    only_chunk: TableChunk | None  # The content of a small file, which is not read again.


@dataclass(frozen=True)
class InputFile:
    """The input file, which is read and parsed in chunks."""

    spec: ExtractionSpec
    by_word: bool | None  # If None, it is inferred from the cells.
    has_labels: bool  # True if the labels are to be evaluated.
    scan: _FileScan

    @property
    def dataset(self) -> DatasetConfig:
        return self.scan.dataset

    @property
    def field_columns(self) -> list[str]:
        """The column of each field of the template."""
        return [get_field_column(name, self.dataset) for name in get_field_names(self.spec.template)]

    def iter_chunks(self, as_single_chunk: bool) -> Iterator[TableChunk]:
        """Yield the rows of the file in chunks of bounded size, or all at once."""
        scan = self.scan
        if scan.only_chunk:
            return iter([scan.only_chunk])
        limits = (sys.maxsize, sys.maxsize) if as_single_chunk else (CHUNK_ROWS, CHUNK_CHARACTERS)
        return iter_table_chunks(scan.dataset.path, scan.columns, scan.dataset, *limits)

    def has_conversations(self, chunk: TableChunk) -> bool:
        """Return True if each row of `chunk` must be a conversation, so that a malformed one is not read as a text."""
        column = chunk.table[self.field_columns[0]]
        return any(map(is_conversation, column)) if self.spec.conversations else contains_conversations(column)

    def parse_rows(self, chunk: TableChunk, indices: np.ndarray, has_conversations: bool) -> Examples:
        """Parse the rows of `chunk` at `indices`, and raise `ProbingError` if one is invalid or empty."""
        spec, table, span_columns = self.spec, chunk.table.iloc[indices], as_list(self.dataset.span)
        fields, spans, tools = table[self.field_columns], table[span_columns] if span_columns else None, None
        if has_conversations and len(fields.columns) == 1:
            if not contains_conversations(fields.iloc[:, 0]):
                parse_conversations(fields.iloc[:, 0])  # Raises for the row that is not a conversation.
            tools = pd.Series([_get_tools(chunk.rows[index], spec.tools) for index in indices], table.index, object)
        field_names = get_field_names(spec.template)
        examples = parse_examples(
            fields, field_names, spec.text_column, spans, self.by_word, tools, spec.conversation_version
        )
        check_not_empty(examples.fields)
        return examples

    def parse_references(self, table: pd.DataFrame, examples: Examples) -> LabelledColumns:
        """Parse the groups of `table`, and take its label column for the references of `examples`."""
        dataset = self.dataset
        examples, groups = (
            examples.with_references(table[dataset.label]),
            table[dataset.group] if dataset.group else None,
        )
        return LabelledColumns.from_cells(dataset.path, examples, make_placeholder_labels(table.index), groups, None)

    def parse_labels(self, table: pd.DataFrame, examples: Examples) -> LabelledColumns:
        """Parse the labels and groups of `table`, whose rows `examples` was parsed from."""
        dataset, fields = self.dataset, table[self.field_columns]
        if normalize_text(dataset.label) in map(normalize_text, fields.columns):
            raise ProbingError(
                f"The label column {dataset.label!r} is part of the prompt. Choose another with --label."
            )
        labels, groups = table[dataset.label], table[dataset.group] if dataset.group else None
        reject_stringified_lists(fields.iloc[:, 0], labels)
        if has_word_labels(fields, labels) != examples.by_word:
            expected, actual = ("word", "text") if examples.by_word else ("text", "word")
            raise ProbingError(
                f"The probes were trained with one label per {expected}, but {dataset.label!r} has one per {actual}."
            )
        return LabelledColumns.from_cells(dataset.path, examples, labels, groups, None)


def read_input_file(arguments: Namespace) -> InputFile:
    """Validate `arguments.file`, and find its text columns, and its label and group columns if it has any."""
    spec, label_candidates = _read_run_settings(arguments)
    field_names = get_field_names(spec.template)
    span_columns = [] if arguments.tokens and not spec.is_token_pooled else get_span_columns(spec)
    dataset = DatasetConfig(
        name=arguments.file,
        path=arguments.file,
        encoding=arguments.encoding,
        sheet=arguments.sheet,
        header=not arguments.no_header,
        span=span_columns,
        word_spacing=spec.word_spacing if spec.by_word else DatasetConfig.word_spacing,
        skip_unlabelled=True,
    )
    text_candidates = [arguments.text] if arguments.text else spec.text_columns
    scan, has_labels = _scan_matching_columns(arguments, dataset, field_names, text_candidates, label_candidates)
    tools_key = normalize_text((spec.tools or "").partition(".")[0])
    if (
        spec.conversations
        and spec.tools not in (None, DatasetConfig.tools)
        and tools_key not in map(normalize_text, scan.all_columns)
    ):
        raise ProbingError(
            f"{arguments.file} has no column {spec.tools!r}, which holds the run's tool schemas. Add it."
        )
    is_large = scan.row_count > _MAX_EVALUATED_ROWS or scan.character_count > _MAX_EVALUATED_CHARACTERS
    if has_labels and is_large and not (arguments.label or arguments.group):
        logger.info("The labels are not scored, because that holds all rows in memory. Add --label to score them.")
        has_labels = False
    return InputFile(spec, None if arguments.tokens else spec.by_word, has_labels, scan)


@contextmanager
def skip_invalid_labels(arguments: Namespace) -> Iterator[None]:
    """Log a `ProbingError` about labels so that predictions are still written. With --label or --group, raise it."""
    try:
        yield
    except ProbingError as error:
        _report_label_error(arguments, error)


def _report_label_error(arguments: Namespace, error: ProbingError) -> None:
    if arguments.label or arguments.group:
        raise error
    logger.info(f"The labels are not scored. {error}")


def _list_label_candidates(arguments: Namespace, results: Json) -> list[_LabelColumnNames]:
    """Return the column names to try, in order: those in `arguments`, or else the run's and then the defaults."""
    training_dataset = results["config"]["dataset"]
    label_columns = [arguments.label] if arguments.label else [training_dataset["label"], DatasetConfig.label]
    if training_dataset.get("reference") and not arguments.label:  # Grading provides the labels.
        label_columns = [training_dataset["reference"]]
    group_columns: list[str | None] = [arguments.group]
    if not arguments.group and results["dataset"].get("has_groups"):
        group_columns = [training_dataset["group"] or "group", None]
    return list(dict.fromkeys(product(label_columns, group_columns)))


def _read_run_settings(arguments: Namespace) -> tuple[ExtractionSpec, list[_LabelColumnNames]]:
    """Return the extraction settings of the run directory or exported probe, and the label columns to try."""
    path = arguments.run.expanduser()
    if not is_probe_file(path):
        stored_run = read_stored_run(path)
        with translate_corruption_errors(path):
            candidates = [] if arguments.tokens else _list_label_candidates(arguments, stored_run.results)
            return stored_run.parse_spec(), candidates
    if arguments.label or arguments.group:
        raise ProbingError(
            "--label and --group require a run directory, because an exported probe has no hashes with which to "
            "exclude its training rows."
        )
    with translate_probe_file_errors(path):
        return read_stored_probe(path).parse_spec(), []


def is_probe_file(path: Path) -> bool:
    """Return True if the argument RUN refers to an exported probe instead of a run directory."""
    return path.is_file() or (path.suffix == ".safetensors" and not path.is_dir())


def _scan_matching_columns(
    arguments: Namespace,
    dataset: DatasetConfig,
    field_names: list[str],
    text_candidates: list[str],
    label_candidates: list[_LabelColumnNames],
) -> tuple[_FileScan, bool]:
    """Scan the file with the first candidate columns that it has. Return the scan, and whether it includes labels."""
    remaining_candidates = list(text_candidates)
    while remaining_candidates:
        dataset = replace(dataset, text=remaining_candidates.pop(0))
        columns = [*(get_field_column(name, dataset) for name in field_names), *as_list(dataset.span)]
        label_error = None
        try:
            if labelled_scan := _scan_labelled_file(arguments, dataset, columns, label_candidates):
                return labelled_scan, True
        except ProbingError as error:
            label_error = error  # It concerns the labels only if the texts alone can be read.
        try:
            scan = _scan_file(dataset, columns)
        except MissingColumnError as error:
            problem = error.description
            if dataset.text == DatasetConfig.text and (fallback_column := find_fallback_column(error)):
                remaining_candidates.append(fallback_column)
            continue
        if label_error:
            _report_label_error(arguments, label_error)
        return scan, False
    raise ProbingError(f"{problem} Specify the text column with --text. If the file has no header, add --no-header.")


def _scan_labelled_file(
    arguments: Namespace, dataset: DatasetConfig, columns: list[str], candidates: list[_LabelColumnNames]
) -> _FileScan | None:
    """Scan `columns` and the first of `candidates` that the file has. Return None if it lacks either."""
    missing_columns: set[str] = set()
    for label, group in candidates:
        requested_columns = [*columns, *filter(None, [group]), label]
        if missing_columns.isdisjoint(requested_columns):
            try:
                return _scan_file(replace(dataset, label=label, group=group), requested_columns)
            except MissingColumnError as error:
                if error.column in (arguments.label, arguments.group):
                    raise
                missing_columns.add(error.column)
    return None


def _scan_file(dataset: DatasetConfig, columns: list[str]) -> _FileScan:
    all_columns: dict[str, None] = {}  # The rows of a JSON file can have different keys.
    row_count, character_count, only_chunk = 0, 0, None
    for chunk in iter_table_chunks(dataset.path, columns, dataset, CHUNK_ROWS, CHUNK_CHARACTERS):
        only_chunk = None if row_count else chunk
        all_columns.update(dict.fromkeys(chain.from_iterable(chunk.rows)))
        row_count, character_count = row_count + len(chunk.rows), character_count + chunk.character_count
    return _FileScan(dataset, columns, list(all_columns), row_count, character_count, only_chunk)


def _get_tools(row: dict[str, object], tools_column: str | None) -> object:
    try:
        return None if tools_column is None else get_nested_value(row, tools_column)
    except KeyError:
        return None
