"""Assembly of records from any file format into a table of the requested columns, indexed by row origin."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import pandas as pd

from probing.data.parsing import cells
from probing.data.parsing.cells import format_cell, normalize_text
from probing.runtime.errors import ProbingError

Record = tuple[int, Sequence[object]]  # The row number that an editor shows for the row, and the row's values.

MAX_ROWS = 5_000_000
HEADER_SEARCH_ROWS = 50  # The header must be within this many rows of the start of the file.


class SelectedValues(list[object]):
    """A row's values in the requested columns, with references to the names and cells of all of its columns."""

    __slots__ = ("cells", "names")

    def __init__(self, values: Iterable[object], names: Iterable[str], cells: Iterable[object]) -> None:
        super().__init__(values)
        self.names, self.cells = names, cells

    def to_dict(self) -> dict[str, object]:
        """Return all cells by column name. A repeated name gets the suffix ".1", as in `pandas.read_csv`."""
        row: dict[str, object] = {}
        for name, cell in zip(map(str, self.names), self.cells):
            while name in row:
                name += ".1"
            row[name] = cell
        return {name: cell for name, cell in row.items() if name.replace(".1", "").strip() or _has_content(cell)}


class MissingColumnError(ProbingError):
    """The error for a requested column that the source lacks. `description` is the message without the remedy."""

    def __init__(self, source: str, column: str, available_columns: Sequence[str], hint: str = "") -> None:
        super().__init__(source, column, available_columns, hint)
        self.column, self.available_columns, self.hint = column, available_columns, hint
        displayed_columns = [name[:40] for name in available_columns[:20]]
        self.description = f"{source} has no column {column!r}; its columns are {displayed_columns}."

    def __str__(self) -> str:
        remedy = "Select columns with dataset.text, dataset.label, dataset.group or dataset.split."
        return f"{self.description} {remedy}{self.hint}"


def check_row_count(source: str, row_count: int) -> None:
    if row_count > MAX_ROWS:
        raise ProbingError(f"{source} has too many rows: the limit is {MAX_ROWS:,}. Use a subset of the rows.")


def build_table(source: str, records: Iterable[Record], columns: Sequence[str], keep_newlines: bool) -> pd.DataFrame:
    """Collect records into a DataFrame, checking the row and text length limits after each row.

    Line breaks are normalized to LF unless `keep_newlines` is True, which span offsets require.
    """
    row_numbers: list[int] = []
    values_by_column: list[list[object]] = [[] for _ in columns]
    for row_number, row_values in records:
        row_numbers.append(row_number)
        check_row_count(source, len(row_numbers))
        for column_values, value in zip(values_by_column, row_values):
            if isinstance(value, str):
                cells.check_length((source, row_number), value)
                value = value if keep_newlines else value.replace("\r\n", "\n").replace("\r", "\n")
            column_values.append(value)
    if not row_numbers:
        raise ProbingError(f"{source} has 0 rows.")
    index = cells.build_origin_index(source, row_numbers)
    return pd.DataFrame(
        {name: pd.Series(values, index, dtype=object) for name, values in zip(columns, values_by_column)}
    )


def iter_mapping_records(source: str, rows: Iterable[Mapping[str, object]], columns: Sequence[str]) -> Iterator[Record]:
    """Convert rows that map column names to values into records numbered from 1, skipping blank rows.

    A key that a row lacks becomes None. A column that every row lacks raises `MissingColumnError`.
    """
    missing_columns, available_columns = set(columns), list[str]()
    for row_number, row in enumerate(rows, 1):
        if all(value is None for value in row.values()):
            continue
        available_columns = available_columns or cells.list_nested_keys(row)
        values = dict.fromkeys(columns)
        for column in columns:
            with suppress(KeyError):
                values[column] = cells.get_nested_value(row, column)
                missing_columns.discard(column)
        yield row_number, SelectedValues(values.values(), row.keys(), row.values())
    if missing_columns and available_columns:
        raise MissingColumnError(source, min(missing_columns, key=columns.index), available_columns)


def get_top_level_keys(columns: Sequence[str]) -> set[str]:
    """Return the normalized row keys that may contain `columns`: each full name, and its part before the first dot."""
    return {normalize_text(key) for column in columns for key in (column, column.partition(".")[0])}


def score_header(header: Sequence[object], columns: Sequence[str]) -> tuple[int, bool]:
    """Return a sort key that is highest for the most likely header row.

    The first item counts the `columns` in `header`. If a column is missing, the second prefers rows with several cells.
    """
    names = {normalize_text(format_cell(name)) for name in header} - {""}
    match_count = sum(normalize_text(column) in names for column in columns)
    return match_count, match_count < len(columns) and len(names) > 1


def build_default_header(column_count: int) -> list[str]:
    """Return the column names for `dataset.header=false`: numbers from 1, or "text" for a single column."""
    return ["text"] if column_count == 1 else [str(number) for number in range(1, column_count + 1)]


def find_column_indices(source: str, header: Sequence[str], columns: Sequence[str]) -> list[int]:
    """Return the index of each of `columns` in `header`, ignoring case and whitespace."""
    indices = []
    for column in columns:
        matches = [index for index, name in enumerate(header) if normalize_text(name) == normalize_text(column)]
        if not matches and column == "1" and header == build_default_header(1):
            matches = [0]
        if not matches:
            hint = " If the file has no header, add dataset.header=false and use column numbers, as in dataset.text=1."
            is_default_header = header == build_default_header(len(header))
            raise MissingColumnError(source, column, header, "" if is_default_header else hint)
        if len(matches) > 1:
            raise ProbingError(f"{source} has {len(matches)} columns named {column!r}. Rename all but one.")
        indices += matches
    return indices


def select_columns(
    source: str, header: Sequence[str], records: Iterable[Record], columns: Sequence[str]
) -> Iterator[Record]:
    """Reduce records whose values follow `header` to the values of `columns`, skipping blank rows."""
    indices = find_column_indices(source, header, columns)
    is_default_header = header == build_default_header(len(header))
    for row_number, values in records:
        if any(map(_has_content, values[len(header) :])):
            raise ProbingError(
                f"{source}, row {row_number}: the row has {len(values)} cells, but the table has {len(header)} "
                "columns. Enclose any cell that contains the delimiter in double quotes."
            )
        if values == header and not is_default_header:
            raise ProbingError(f"{source}, row {row_number}: the row repeats the header. Delete it.")
        if any(map(_has_content, values)):
            selected = [values[index] if index < len(values) else "" for index in indices]
            yield row_number, SelectedValues(selected, header, values)


def _has_content(value: object) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value is not None
