"""Parsing of the columns of `dataset.covariates` and `dataset.subgroups` into numbers or categories."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from probing.data.parsing import numbers
from probing.data.parsing.labels import MISSING_MARKERS, SYMBOLIC_MISSING_MARKERS, normalize_label
from probing.runtime.errors import ProbingError

MISSING_CATEGORY = "(missing)"
MAX_CATEGORY_COUNT = 200  # Less frequent categories are neither erased nor scored separately.
_MAX_DISCRETE_VALUE_COUNT = 10  # A column with at most this many distinct numbers is categorical.
_MIN_CATEGORY_ROW_COUNT = 3
_TYPE_SAMPLE_SIZE = 100  # The number of distinct values from which a column's type is inferred.
_ZERO_PADDED_CODE = re.compile(r"0\d+")  # For example, a postal code.
_NUMERIC_MISSING_KEYS = {"", "none", *MISSING_MARKERS, *SYMBOLIC_MISSING_MARKERS}
_CATEGORICAL_MISSING_KEYS = {"", *MISSING_MARKERS} - {"na"}  # "NA" is also Namibia and North America.


class MetadataCells(NamedTuple):
    """An unparsed column that the setting `dataset.covariates` or `dataset.subgroups` selects."""

    setting: str  # "covariates" or "subgroups".
    cells: pd.Series  # Named after the column, and indexed by each row's origin.
    is_categorical: bool = False  # True if the caller declared the type, with pandas' `category` dtype.


@dataclass(frozen=True)
class MetadataColumn:
    """A parsed column. `values` is indexed by source row, so it remains valid for any selection of the rows."""

    setting: str
    name: str
    values: np.ndarray  # [source rows]: indices into `categories`, or numbers with NaN for a missing value.
    categories: tuple[str, ...] = ()  # Empty for a numeric column.


def parse_metadata_column(column: MetadataCells, source_indices: np.ndarray) -> MetadataColumn:
    """Infer the type of `column` from its rows at `source_indices`, and parse those rows.

    Raises:
        ProbingError: If the column is empty, resembles an ID, or has a cell that is not a number among numbers.
    """
    cells, name = column.cells.iloc[source_indices].str.strip(), str(column.cells.name)
    keys = cells.map({cell: normalize_label(cell) for cell in cells.unique()})
    description = f"the column {name!r} of dataset.{column.setting}"
    is_present = ~keys.isin(_NUMERIC_MISSING_KEYS).to_numpy()
    if not is_present.any():
        raise ProbingError(f"{cells.index[0][0]}: {description} has no values. Remove it from the setting.")

    has_numbers = not column.is_categorical and _is_numeric(cells[is_present])
    if has_numbers and keys[is_present].nunique() > _MAX_DISCRETE_VALUE_COUNT:
        values = np.full(len(column.cells), np.nan)
        values[source_indices[is_present]] = _parse_numbers(cells[is_present], description)
        return MetadataColumn(column.setting, name, values)

    keys = keys.mask(keys.isin(_NUMERIC_MISSING_KEYS if has_numbers else _CATEGORICAL_MISSING_KEYS), "")
    _check_category_counts(keys, description, requires_variation=column.setting == "covariates")
    sorted_keys = sorted(keys.unique(), key=lambda key: (not key, numbers.parse_number(key) or 0, key))
    form_counts = pd.DataFrame({"key": keys.to_numpy(), "form": cells.to_numpy()}).groupby(["key", "form"]).size()
    # Each category is named by its most frequent surface form, which is the last of its key in this order.
    form_by_key = dict(form_counts.sort_values(kind="stable").index.tolist()) | {"": MISSING_CATEGORY}
    category_indices = np.full(len(column.cells), -1)
    category_indices[source_indices] = pd.Index(sorted_keys).get_indexer(keys)
    return MetadataColumn(column.setting, name, category_indices, tuple(form_by_key[key] for key in sorted_keys))


def _is_numeric(cells: pd.Series) -> bool:
    """Return whether most distinct values are numbers or dates, and none is a zero-padded code."""
    forms = np.sort(cells.unique())
    sample = forms[:: max(1, len(forms) // _TYPE_SAMPLE_SIZE)]
    numeric_count = sum(numbers.is_number(form) or numbers.is_date(form) for form in sample)
    return 2 * numeric_count > len(sample) and not any(map(_ZERO_PADDED_CODE.fullmatch, forms))


def _parse_numbers(cells: pd.Series, description: str) -> np.ndarray:
    try:
        return numbers.parse_targets(cells, subject="a numeric column")
    except ProbingError as error:
        raise ProbingError(
            f"{error} This is {description}. Leave a missing value empty. If the values are categories, give them a "
            "text prefix, such as c12 for 12."
        ) from None


def _check_category_counts(keys: pd.Series, description: str, requires_variation: bool) -> None:
    source, row_counts = keys.index[0][0], keys.value_counts()
    if requires_variation and len(row_counts) == 1:
        raise ProbingError(f"{source}: {description} has the same value in every row. Remove it from the setting.")
    rare_row_count = row_counts[row_counts < _MIN_CATEGORY_ROW_COUNT].sum()
    if len(row_counts) > _MAX_DISCRETE_VALUE_COUNT and 2 * rare_row_count > len(keys):
        raise ProbingError(
            f"{source}: {description} resembles an ID: it has {len(row_counts):,} distinct values in {len(keys):,} "
            "rows. Use a column of numbers or of broader categories. To keep the rows of an ID on one side of the "
            "split, use dataset.group."
        )
