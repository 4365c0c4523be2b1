"""Parsing of the `covariates` and `subgroups` options, and of a table of several targets."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from probing.api.columns import INPUT_SOURCE, has_column, select_column, to_column
from probing.config.schema import METADATA_SETTINGS, DatasetConfig, as_list
from probing.data.parsing.cells import normalize_text
from probing.data.parsing.metadata import MetadataCells
from probing.runtime.errors import ProbingError


def split_named_columns(argument: str, table: Any) -> dict[str, Any]:
    """Return the columns of a DataFrame, a dict or a 2-D array by name. Any other sequence is a single column."""
    if isinstance(table, pd.DataFrame | Mapping):
        columns = {str(name): values for name, values in table.items()}
        if len(columns) < len(table.keys()):
            raise ProbingError(f"{argument} has several columns with the same name: {list(table.keys())}. Rename them.")
        return columns
    if getattr(table, "ndim", 1) == 2:
        return {f"{argument}_{index}": table[:, index] for index in range(table.shape[1])}
    name = getattr(table, "name", None)
    return {name if isinstance(name, str) else argument: table}


def get_metadata_names(setting: str, value: Any, texts: object) -> list[str]:
    """Return the column names that the config records for the option `setting`."""
    return (
        as_list(list(value) if isinstance(value, tuple) else value)
        if _are_names(value, texts)
        else [*split_named_columns(setting, value)]
    )


def parse_metadata_options(
    options: Mapping[str, object], dataset: DatasetConfig, texts: object, row_count: int
) -> list[MetadataCells]:
    """Return the columns of `covariates` and `subgroups`, which contain values or name columns of `texts`."""
    metadata = []
    for setting in METADATA_SETTINGS:
        value = options.get(setting)
        if _are_names(value, texts):
            columns = {name: _select_named_column(setting, name, texts) for name in as_list(getattr(dataset, setting))}
        else:
            columns = split_named_columns(setting, value)
        for name, values in columns.items():
            is_categorical = isinstance(getattr(values, "dtype", None), pd.CategoricalDtype)
            cells = to_column(f"{setting}[{name!r}]", values, row_count).rename(name)
            metadata.append(MetadataCells(setting, cells, is_categorical))
    return metadata


def check_covariates_exclude_labels(metadata: Sequence[MetadataCells], label_columns: Sequence[pd.Series]) -> None:
    """Raise `ProbingError` if a covariate has both the name and the values of one of `label_columns`."""
    labels_by_name = {normalize_text(str(labels.name)): labels for labels in label_columns}
    for setting, cells, _ in metadata:
        labels = labels_by_name.get(normalize_text(str(cells.name)))
        if setting == "covariates" and labels is not None and list(map(str, labels)) == list(map(str, cells)):
            raise ProbingError(f"covariates includes the label column {cells.name!r}. Remove it from covariates.")


def _are_names(value: object, texts: object) -> bool:
    """Return whether `value` lists column names, as opposed to containing a value for each row."""
    if value is None or isinstance(value, str):
        return True
    if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
        return False
    if isinstance(texts, pd.DataFrame):
        return len(value) != len(texts) or all(has_column(texts, name) for name in value)
    return not value


def _select_named_column(setting: str, name: str, texts: object) -> pd.Series:
    if not isinstance(texts, pd.DataFrame):
        raise ProbingError(
            f"{setting} names the column {name!r}, but texts is not a DataFrame. Pass the values instead, as in "
            f"{setting}=data[[{name!r}]]."
        )
    return texts[name] if name in texts else select_column(texts, name, INPUT_SOURCE)
