"""Readers for Parquet files and Hugging Face datasets, which are both Arrow tables."""

__lazy_modules__ = ["pyarrow.parquet"]

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import pyarrow
from pyarrow.parquet import ParquetFile

from probing.config.schema import DatasetConfig
from probing.data.io import tables
from probing.data.io.files import DataFile
from probing.data.io.tables import Record
from probing.data.parsing.cells import normalize_text
from probing.runtime.errors import ProbingError

_BATCH_SIZE = 1024


def read_parquet(file: DataFile, columns: Sequence[str], dataset: DatasetConfig) -> Iterator[Record]:
    """Yield the records of a Parquet file. `ClassLabel` columns keep their integer IDs."""
    with file.open_seekable() as stream:
        parquet = ParquetFile(stream, pre_buffer=False, buffer_size=2**20)
        tables.check_row_count(str(file), parquet.metadata.num_rows)
        class_ids = {column: range(len(names)) for column, names in _get_class_names(parquet.schema_arrow).items()}
        batches = parquet.iter_batches(_BATCH_SIZE, use_threads=False)
        rows = _iter_rows(batches, parquet.schema_arrow.names if file.reads_all_columns else columns, class_ids)
        yield from tables.iter_mapping_records(str(file), rows, columns)


def read_hub(name: str, columns: Sequence[str], dataset: DatasetConfig) -> Iterator[Record]:
    """Yield the records of a Hugging Face dataset, by Hub name or directory. `ClassLabel` IDs become class names."""
    try:
        import datasets
    except ImportError as error:
        raise ProbingError("dataset=hub requires the datasets library. Run: pip install datasets") from error
    try:
        if Path(name, "dataset_dict.json").exists():
            hub_dataset = datasets.load_from_disk(name)[dataset.hub_split]
        elif Path(name, "state.json").exists():
            hub_dataset = datasets.load_from_disk(name)
        else:
            hub_dataset = datasets.load_dataset(name, dataset.subset, split=dataset.hub_split)
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise ProbingError(
            f"{name} cannot be loaded: {error}. Check dataset.path, dataset.subset and dataset.hub_split."
        ) from error
    tables.check_row_count(name, len(hub_dataset))
    batches = hub_dataset.with_format("arrow").iter(_BATCH_SIZE)
    rows = _iter_rows(batches, columns, _get_class_names(hub_dataset.features.arrow_schema))
    return tables.iter_mapping_records(name, rows, columns)


def _get_class_names(schema: pyarrow.Schema) -> dict[str, Sequence[object]]:
    """Return the class names of each column whose Hugging Face feature is a `ClassLabel` or a list of them."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    element_features = {
        column: feature.get("feature", feature) for column, feature in features.items() if isinstance(feature, dict)
    }
    return {
        column: feature["names"]
        for column, feature in element_features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def _iter_rows(
    batches: Iterable[pyarrow.RecordBatch | pyarrow.Table],
    columns: Sequence[str],
    classes_by_column: Mapping[str, Sequence[object]],
) -> Iterator[dict[str, object]]:
    requested_keys = tables.get_top_level_keys(columns)
    for batch in batches:
        values: dict[str, list[object]] = {}
        for name, array in zip(batch.schema.names, batch.columns):
            if normalize_text(name) not in requested_keys:
                # An unused column may be large, and is needed only to detect blank rows.
                values[name] = [True if is_valid else None for is_valid in array.is_valid().to_pylist()]
            elif name in classes_by_column:
                # The ID -1, which marks a hidden label, becomes None.
                class_by_id = dict(enumerate(classes_by_column[name]))
                values[name] = [
                    list(map(class_by_id.get, cell)) if isinstance(cell, list) else class_by_id.get(cell)
                    for cell in array.to_pylist()
                ]
            elif pyarrow.types.is_float32(array.type):
                # A direct cast to float64 would turn 0.1 into 0.10000000149011612.
                values[name] = array.cast("string").cast("double").to_pylist()
            else:
                values[name] = array.to_pylist()
        for row in zip(*values.values()):
            yield dict(zip(values, row))
