"""The reader for JSON Lines, and for the common layouts of a table in a single JSON document."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np
import pandas as pd

from probing.config.schema import DatasetConfig
from probing.data.io import tables
from probing.data.io.files import DataFile
from probing.data.io.tables import Record
from probing.data.parsing.cells import normalize_text
from probing.data.parsing.messages import JsonNumber
from probing.runtime.errors import ProbingError

_DECODER = json.JSONDecoder(parse_int=JsonNumber, parse_float=JsonNumber)  # Numbers keep their surface form.
_WHITESPACE = re.compile(r"\s*")
_MAX_NESTING_DEPTH = 100
_MAX_ROW_DEPTH = 3  # The nesting depth of the rows in {"data": [{...}]}.


def read_json(file: DataFile, columns: Sequence[str], dataset: DatasetConfig) -> Iterator[Record]:
    """Yield the records of a JSON or JSON Lines file. The layout is inferred from the content."""
    is_line_delimited = _scan_structure(file)
    chunks = enumerate(file.iter_lines(), 1) if is_line_delimited else [(1, file.read_text())]
    values = (value for line_number, text in chunks for value in _parse_values(file, line_number, text))
    first_values = list(islice(values, 2))
    if not first_values:
        raise ProbingError(f"{file} is empty.")
    rows = _extract_rows(file, first_values[0], columns) if len(first_values) == 1 else chain(first_values, values)
    mappings = (_to_mapping(file, row_number, row) for row_number, row in enumerate(rows, 1))
    return tables.iter_mapping_records(str(file), mappings, columns)


def _scan_structure(file: DataFile) -> bool:
    """Check the nesting and row limits without parsing. Return True for several values that each occupy one line."""
    depth, has_multiline_value = 0, False
    container_counts = np.zeros(_MAX_NESTING_DEPTH + 1, int)  # The number of objects and arrays at each depth.
    for block in file.iter_unquoted_characters(b"{[]}\n", backslash_escapes=True):
        if not block:
            continue
        codes = np.frombuffer(block, np.uint8)
        is_opening = (codes == ord("{")) | (codes == ord("["))
        is_closing = (codes == ord("}")) | (codes == ord("]"))
        depths = depth + np.cumsum(is_opening.astype(int) - is_closing)
        if depths.max() > _MAX_NESTING_DEPTH:
            raise ProbingError(
                f"{file} exceeds the limit of {_MAX_NESTING_DEPTH} JSON nesting levels. Check that it contains a table."
            )
        depth = depths[-1]
        has_multiline_value |= bool(depths[codes == ord("\n")].any())
        container_counts += np.bincount(depths[is_opening].clip(0), minlength=len(container_counts))
        candidate_counts = container_counts[1 : _MAX_ROW_DEPTH + 1]
        row_count = next((count for count in candidate_counts if count > tables.HEADER_SEARCH_ROWS), 0)
        tables.check_row_count(str(file), row_count)
    return container_counts[1] > 1 and not has_multiline_value


def _parse_values(file: DataFile, first_line_number: int, text: str) -> Iterator[object]:
    """Yield each of the concatenated JSON values in `text`."""
    offset = _skip_whitespace(text, 0)
    while offset < len(text):
        try:
            value, end = _DECODER.raw_decode(text, offset)
        except json.JSONDecodeError as error:
            line_number = first_line_number + error.lineno - 1
            raise ProbingError(f"{file}, line {line_number}: invalid JSON ({error.msg}). Correct the line.") from error
        yield value
        offset = _skip_whitespace(text, end)


def _skip_whitespace(text: str, offset: int) -> int:
    match = _WHITESPACE.match(text, offset)
    return match.end() if match else offset


def _extract_rows(file: DataFile, document: object, columns: Sequence[str]) -> list[object]:
    """Return the rows of a JSON document.

    The document is an array of rows (at the top level or under a key), an object of columns, an object of rows, or a
    single row.
    """
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    requested_keys = tables.get_top_level_keys(columns)
    requested_values = [value for key, value in document.items() if normalize_text(key) in requested_keys]
    if requested_values and not any(isinstance(value, list | dict) for value in requested_values):
        return [document]
    if not requested_values and {"columns", "data"} <= document.keys():  # pandas writes this for orient="split".
        return [dict(zip(document["columns"], row)) if isinstance(row, list) else row for row in document["data"]]
    row_arrays = [
        value for value in document.values() if isinstance(value, list) and any(isinstance(row, dict) for row in value)
    ]
    if len(row_arrays) > 1 and not requested_values:
        raise ProbingError(f"{file} contains {len(row_arrays)} arrays of rows. Save one of them as a separate file.")
    if row_arrays and not requested_values:
        return row_arrays[0]
    if not all(isinstance(value, list | dict) for value in document.values()):
        return [document]
    if not requested_values and all(
        isinstance(value, dict) and requested_keys & set(map(normalize_text, value)) for value in document.values()
    ):
        return list(document.values())
    return list(pd.DataFrame(document, dtype=object).to_dict("records"))


def _to_mapping(file: DataFile, row_number: int, row: object) -> dict[str, object]:
    if isinstance(row, str):
        return {"text": row}
    if not isinstance(row, dict):
        raise ProbingError(
            f"{file}, row {row_number}: expected a JSON object, got {row!r:.60}. Write each row as "
            '{"text": ..., "label": ...}.'
        )
    return row
