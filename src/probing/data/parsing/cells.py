"""Conversion of values from a file or from Python to strings.

A value that is not text raises `ProbingError`; it is never converted with `repr`. A column is a Series indexed by each
row's origin, which is the pair (source name, row number).
"""

import datetime
import numbers
from collections.abc import Hashable, Mapping
from typing import cast

import numpy as np
import pandas as pd

from probing.runtime.errors import ProbingError

MAX_CHARACTERS = 1_000_000
_SCALAR_TYPES = (str, numbers.Number, np.bool_, datetime.date, datetime.time, datetime.timedelta)
_MAX_SUGGESTED_KEYS = 12
_FULL_WIDTH_TO_ASCII = {code_point: code_point - 0xFEE0 for code_point in range(0xFF01, 0xFF5F)}


def normalize_text(text: str) -> str:
    """Collapse whitespace and fold case. Column names, labels and texts are compared in this form."""
    return " ".join(text.split()).casefold()


def normalize_keyword(text: str) -> str:
    """Normalize a number or a keyword such as "train", also converting full-width characters to ASCII."""
    return normalize_text(text).translate(_FULL_WIDTH_TO_ASCII)


def build_origin_index(source: str, row_numbers: list[int] | range) -> pd.MultiIndex:
    return pd.MultiIndex.from_product([[source], row_numbers])


def format_origin(origin: Hashable) -> str:
    """Format a (source name, row number) pair for an error message, as in "data.csv, row 3"."""
    source, row_number = cast(tuple[str, int], origin)
    return f"{source}, row {row_number}"


def format_first_origin(mask: pd.Series) -> str:
    """Format the origin of the first row where `mask` is True."""
    return format_origin(mask.index[mask.argmax()])


def format_cell(value: object) -> str:
    """Format a value as it would appear in a CSV file. A missing value becomes the empty string."""
    if isinstance(value, str):
        return value
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def format_text_column(column: pd.Series) -> pd.Series:
    """Convert a column of texts to strings, rejecting non-scalar values and texts over `MAX_CHARACTERS`."""
    for origin, value in column.items():
        if not isinstance(value, _SCALAR_TYPES) and format_cell(value):
            raise ProbingError(f"{format_origin(origin)}: {_describe_invalid_text(value, str(column.name))}")
    texts = format_string_column(column)
    for origin, text in texts.items():
        check_length(origin, text)
    return texts


def format_label_column(column: pd.Series) -> pd.Series:
    """Convert a column of labels to strings, rejecting lists and other iterables."""
    for origin, value in column.items():
        if not isinstance(value, str) and np.iterable(value):
            raise ProbingError(
                f"{format_origin(origin)}: the label is a {type(value).__name__}, but must be a single string or "
                "number. For one label per word, select the column of word lists, as in dataset.text=tokens."
                + _format_nested_key_hint(value, str(column.name))
            )
    return format_string_column(column)


def format_string_column(column: pd.Series) -> pd.Series:
    """Convert values of any type to valid Unicode strings. This suits group names, which are only compared."""
    strings = [format_cell(value) for value in column]
    for index, string in enumerate(strings):
        try:
            string.encode()
        except UnicodeEncodeError as error:
            raise ProbingError(
                f"{format_origin(column.index[index])}: {string[error.start]!r} is a lone surrogate, such as half of "
                "a truncated emoji, and cannot be encoded as UTF-8. Delete it."
            ) from error
    return pd.Series(strings, column.index, dtype=object, name=column.name)


def check_length(origin: Hashable, text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise ProbingError(
            f"{format_origin(origin)}: the text has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}. "
            "Shorten it."
        )


def get_nested_value(value: object, path: str) -> object:
    """Return the element of `value` at a dotted path such as `question.choices.0`, or raise `KeyError`."""
    if isinstance(value, Mapping):
        if path in value:
            return value[path]
        children = {normalize_text(str(key)): child for key, child in value.items()}
    elif isinstance(value, list | tuple | np.ndarray):
        children = {str(index): value[index] for index in range(-len(value), len(value))}
    else:
        raise KeyError(path)
    if normalize_text(path) in children:
        return children[normalize_text(path)]
    first_key, _, remaining_path = path.partition(".")
    if not remaining_path:
        raise KeyError(path)
    return get_nested_value(children[normalize_text(first_key)], remaining_path)


def list_nested_keys(value: object, prefix: str = "") -> list[str]:
    """List the dotted paths of the scalars in `value`. For a list, only indices 0 and -1 are included."""
    if prefix.count(".") > 4:
        return []
    if isinstance(value, Mapping):
        children = list(value.items())
    elif isinstance(value, list | tuple | np.ndarray):
        children = [(index, value[index]) for index in (0, -1)[: len(value)]]
    else:
        return [prefix]
    return [
        path for key, child in children for path in list_nested_keys(child, f"{prefix}.{key}" if prefix else str(key))
    ]


def _describe_invalid_text(value: object, column_name: str) -> str:
    if isinstance(value, bytes | bytearray):
        return "the text is bytes. Decode it to a string first."
    if isinstance(value, Mapping):
        return f"the text is a mapping, but must be a string.{_format_nested_key_hint(value, column_name)}"
    if not np.iterable(value):
        return f"the text is of type {type(value).__name__}. Pass a string."
    if isinstance(next(iter(value), None), str | Mapping):
        return (
            "the text is a list. Join it into one string, or provide a list of labels with one label per word."
            + _format_nested_key_hint(value, column_name)
        )
    return "the text is a list of numbers, such as token ids. Convert it to a string with tokenizer.decode."


def _format_nested_key_hint(value: object, column_name: str) -> str:
    paths = [path for path in list_nested_keys(value, column_name) if path != column_name][:_MAX_SUGGESTED_KEYS]
    return f" To select a nested value, use a dotted column name: {', '.join(paths)}." if paths else ""
