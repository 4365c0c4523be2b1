"""Conversion of lists, arrays and pandas objects to columns in the form that the file readers return."""

from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from probing.data.parsing import cells
from probing.runtime.errors import ProbingError

INPUT_SOURCE = "the input"  # Takes the place of a file name in error messages.


def to_column(name: str, values: Any, row_count: int | None = None, source: str = INPUT_SOURCE) -> pd.Series:
    """Convert the argument `name` to a Series of Python objects, indexed by `source` and row number.

    Values are matched by position: the index of a pandas object is ignored. If `row_count` is set, there must be
    exactly that many values.
    """
    if isinstance(values, pd.DataFrame) or getattr(values, "ndim", 1) == 2:
        if values.shape[1] != 1:
            raise ProbingError(f"{name} must have one column, got {values.shape[1]}.")
        values = values.iloc[:, 0] if isinstance(values, pd.DataFrame) else values[:, 0]
    if isinstance(values, str | bytes | Set | Mapping) or not np.iterable(values):
        raise ProbingError(f"{name} must be a list, an array or a pandas Series, got {type(values).__name__}.")
    series_name = getattr(values, "name", None)
    if isinstance(values, np.ndarray | pd.Series) and values.dtype == np.float32:
        values = values.astype(str).astype(float)  # A direct cast would turn 0.1 into 0.10000000149011612.
    if isinstance(values, np.ndarray) and values.dtype.kind == "M":
        values = pd.Series(values)  # `ndarray.tolist` would convert datetimes to integer nanoseconds.
    items = values.tolist() if hasattr(values, "tolist") else list(values)
    if not items or (row_count is not None and len(items) != row_count):
        expected = f"{row_count:,}, one per row" if row_count else "at least one"
        raise ProbingError(f"{name} has {len(items):,} values, expected {expected}.")
    items = [item.item() if isinstance(item, Tensor) and not item.ndim else item for item in items]
    index = cells.build_origin_index(source, range(len(items)))
    return pd.Series(items, index, dtype=object, name=series_name if isinstance(series_name, str) else name)


def select_column(texts: pd.DataFrame, name: str, source: str) -> pd.Series:
    """Return the column `name` of `texts`, converted by `to_column`. A dotted name selects a key of a nested column."""
    if not has_column(texts, name):
        raise ProbingError(f"texts has no column {name!r}; its columns are {list(texts.columns)}.")
    if name in texts:
        return to_column("texts", texts[name], source=source)
    parent_name = name.partition(".")[0]
    records = [{parent_name: value} for value in texts[parent_name]]
    try:
        return to_column(name, [cells.get_nested_value(record, name) for record in records], source=source)
    except KeyError as error:
        raise ProbingError(
            f"A row of texts lacks the key {name}. The first row has the keys {cells.list_nested_keys(records[0])}."
        ) from error


def has_column(texts: pd.DataFrame, name: str) -> bool:
    """Return whether `texts` has the column `name`, or the top-level column of the dotted `name`."""
    return name in texts or name.partition(".")[0] in texts


def are_column_names(span: object, texts: object) -> bool:
    """Return whether `span` names one or two columns of `texts`, as opposed to containing the spans themselves."""
    if not isinstance(texts, pd.DataFrame) or not isinstance(span, str | list | tuple):
        return False
    if isinstance(span, str):
        return True
    if len(span) > 2 or not all(isinstance(name, str) for name in span):
        return False
    return len(span) != len(texts) or all(has_column(texts, name) for name in span)


def to_row_lists(values: Any) -> Any:
    """Convert a 2-D array, such as equal-length sentences or their labels, to a list of lists. Keep other values."""
    is_matrix = getattr(values, "ndim", 1) == 2 and values.shape[1] > 1 and hasattr(values, "tolist")
    return values.tolist() if is_matrix else values
