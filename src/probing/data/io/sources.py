"""Resolution of a dataset source: locating or downloading its file, and dispatching to the reader for its format."""

__lazy_modules__ = ["pooch"]

import csv
import lzma
import tarfile
import traceback
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import pandas as pd
import pooch
from more_itertools import constrained_batches

from probing.config.schema import DatasetConfig
from probing.data.io import arrow, tables
from probing.data.io.files import DataFile
from probing.data.io.registry import READERS
from probing.data.io.tables import MissingColumnError
from probing.data.parsing.cells import normalize_text
from probing.data.parsing.texts import CONVERSATION_COLUMNS, WORD_COLUMNS
from probing.runtime.console import get_logger
from probing.runtime.errors import ProbingError
from probing.runtime.files import apply_umask

logger = get_logger(__name__)

_BUNDLED_PREFIX = "bundled:"
# The exceptions that libraries raise for a file that is corrupt, or whose content does not match its extension.
_READ_ERRORS = (
    *(OSError, ValueError, LookupError, EOFError, RuntimeError),
    *(BadZipFile, csv.Error, lzma.LZMAError, tarfile.TarError, zlib.error),
)


class TableChunk(NamedTuple):
    """Consecutive rows of a file."""

    table: pd.DataFrame  # The requested columns, as `read_table` returns them.
    rows: list[dict[str, object]]  # All cells of each row. A format without named columns has the requested ones.
    character_count: int


def read_table(name: str, columns: Sequence[str], dataset: DatasetConfig, data_dir: str) -> pd.DataFrame:
    """Read `columns` from the file or Hub dataset `name`, without converting the values to strings.

    If there is no column "text", a conventional column of messages or words is used instead. `data_dir` is the
    directory for downloaded files.
    """
    try:
        return _read_source(name, columns, dataset, data_dir)
    except MissingColumnError as error:
        fallback_column = find_fallback_column(error)
        if fallback_column is None:
            raise
    table = _read_source(
        name, [fallback_column if column == "text" else column for column in columns], dataset, data_dir
    )
    return table.assign(text=table[fallback_column])


def find_fallback_column(error: MissingColumnError) -> str | None:
    """Return a conventional column of messages or words that replaces a missing column "text", or None."""
    keys = {normalize_text(column.partition(".")[0]) for column in error.available_columns}
    candidates = (*CONVERSATION_COLUMNS, *WORD_COLUMNS) if error.column == DatasetConfig.text else ()
    return next((key for key in candidates if key in keys), None)


def iter_table_chunks(
    name: str, columns: Sequence[str], dataset: DatasetConfig, max_rows: int, max_characters: int
) -> Iterator[TableChunk]:
    """Read the local file `name` in chunks. Some errors, such as a missing JSON key, are raised only at its end."""
    columns = list(dict.fromkeys(columns))
    file = DataFile(_resolve_path(name, dataset, Path()), dataset.encoding, reads_all_columns=True)

    def measure_record(record: tables.Record) -> tuple[tables.Record, dict[str, object], int]:
        values = record[1]
        row = values.to_dict() if isinstance(values, tables.SelectedValues) else dict(zip(columns, values))
        return record, row, len(repr(row))

    with _translate_read_errors(file):
        measured_records = map(measure_record, _read_records(file, columns, dataset))
        batch = None
        for batch in constrained_batches(measured_records, max_characters, max_rows, itemgetter(2), strict=False):
            table = tables.build_table(str(file), map(itemgetter(0), batch), columns, bool(dataset.span))
            yield TableChunk(table, [row for _, row, _ in batch], sum(length for _, _, length in batch))
        if batch is None:
            raise ProbingError(f"{file} has 0 rows.")


def _read_source(name: str, columns: Sequence[str], dataset: DatasetConfig, data_dir: str) -> pd.DataFrame:
    columns, has_span = list(dict.fromkeys(columns)), bool(dataset.span)
    if dataset.format == "hub":
        return tables.build_table(name, arrow.read_hub(name, columns, dataset), columns, has_span)
    file = DataFile(_resolve_path(name, dataset, Path(data_dir).expanduser()), dataset.encoding)
    with _translate_read_errors(file):
        return tables.build_table(str(file), _read_records(file, columns, dataset), columns, has_span)


def _read_records(file: DataFile, columns: Sequence[str], dataset: DatasetConfig) -> Iterator[tables.Record]:
    file_format = dataset.format or file.extension
    if file_format not in READERS:
        raise ProbingError(
            f"{file}: the format {file_format!r} is not supported. Set dataset.format to one of {', '.join(READERS)}."
        )
    return READERS[file_format](file, columns, dataset)


@contextmanager
def _translate_read_errors(file: DataFile) -> Iterator[None]:
    try:
        yield
    except ProbingError:
        raise
    except MemoryError as error:
        traceback.clear_frames(error.__traceback__)  # The frames reference the rows that were already read.
        raise ProbingError(
            f"{file} is too large to read into the available memory. Use a subset of the rows."
        ) from None
    except _READ_ERRORS as error:
        raise ProbingError(f"{file} cannot be read: {error}. Check the file, or dataset.format.") from error


def _resolve_path(name: str, dataset: DatasetConfig, data_dir: Path) -> Path:
    if name.startswith(_BUNDLED_PREFIX):
        return Path(__file__).parents[1] / name.removeprefix(_BUNDLED_PREFIX)
    path = Path(name).expanduser()
    if dataset.url and dataset.url.endswith(f"/{name}"):  # Any other name is the path of a local file.
        path = data_dir / name
        if not path.exists():
            _download_file(dataset, path)
    if not path.is_file():
        raise ProbingError(f"There is no file {path.resolve()}. Check dataset.path.")
    return path


def _download_file(dataset: DatasetConfig, path: Path) -> None:
    if dataset.terms and not dataset.accept_terms:
        raise ProbingError(
            f"{dataset.name} has terms of use ({dataset.terms}). Read them and add dataset.accept_terms=true, "
            f"or place a local copy at {path}."
        )
    logger.info(f"Downloading {dataset.url}")
    pooch.get_logger().setLevel("ERROR")
    try:
        pooch.retrieve(dataset.url, dataset.sha256, path.name, path.parent)
        apply_umask(path)
    except (OSError, ValueError) as error:
        cause = "its SHA-256 does not match dataset.sha256" if "hash" in str(error) else type(error).__name__
        raise ProbingError(f"Downloading {dataset.url} failed ({cause}). Download it manually to {path}.") from error
