"""The reader for CSV, TSV and plain text files, which infers the header row, the delimiter and the quoting."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from more_itertools import peekable

from probing.config.schema import DatasetConfig
from probing.data.io import tables
from probing.data.io.files import DataFile
from probing.data.io.tables import Record
from probing.data.parsing.cells import normalize_text
from probing.data.parsing.numbers import parse_number
from probing.runtime.errors import ProbingError

_DELIMITERS = ",\t;|"
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')
_UNCLOSED_QUOTE = re.compile(r'(^|\t)"([^"\t]|"")*(\t|$)')
# In a file without labels, an isolated cell with more lines than this is attributed to stray quotes.
_MAX_UNLABELLED_CELL_LINES = 5
# Stray quotes are searched for only in this many characters of multiline rows, which bounds memory.
_MAX_RETAINED_CHARACTERS = 2**24


@dataclass(frozen=True)
class _Dialect:
    header: list[str]
    body_start: int  # The number of lines before the first data row.
    delimiter: str
    skip_initial_space: bool  # True if a space follows each delimiter.
    quotes_all_cells: bool  # True if the writer also quotes cells that need no quotes, such as the header.


class _MultilineRow(NamedTuple):
    row_number: int
    cell_index: int  # The index of the first cell that contains a line break.
    lines: list[str]


def read_delimited(file: DataFile, columns: Sequence[str], dataset: DatasetConfig) -> Iterator[Record]:
    """Yield the records of a delimited file. A .txt file with a single column has one unquoted text per line."""
    min_row_count = -tables.HEADER_SEARCH_ROWS
    for line_breaks in file.iter_unquoted_characters(b"\n", backslash_escapes=False):
        min_row_count += len(line_breaks)
        tables.check_row_count(str(file), min_row_count)

    csv.field_size_limit(max(csv.field_size_limit(), 2**26))
    file_format = dataset.format or file.extension
    first_lines = list(islice(file.iter_lines(), tables.HEADER_SEARCH_ROWS))
    if not any(line.strip() for line in file.iter_lines()):
        raise ProbingError(f"{file} is empty.")
    infer_dialect = _infer_dialect_from_header if dataset.header else _infer_dialect_without_header
    dialect = infer_dialect(first_lines, columns, file_format)
    lines = islice(file.iter_lines(), dialect.body_start, None)
    if len(dialect.header) == 1 and file_format == "txt":
        records: Iterator[Record] = enumerate(([line.rstrip("\n")] for line in lines), dialect.body_start + 1)
    else:
        label_column = dataset.label if dataset.label in columns else None
        records = _parse_records(file, peekable(lines), dialect, label_column)
    return tables.select_columns(str(file), dialect.header, records, columns)


def _rank_delimiters(file_format: str) -> list[str]:
    """Return the candidate delimiters, starting with the conventional delimiter of `file_format`."""
    return sorted(_DELIMITERS, key=lambda delimiter: delimiter != ("," if file_format == "csv" else "\t"))


def _infer_dialect_from_header(first_lines: list[str], columns: Sequence[str], file_format: str) -> _Dialect:
    """Select the first line and delimiter that produce the most of the requested column names."""
    candidates = []
    for line_number, line in enumerate(first_lines, 1):
        for delimiter in _rank_delimiters(file_format):
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            is_quoted = line.rstrip().endswith('"')
            candidates.append(_Dialect(header, line_number, delimiter, f"{delimiter} " in line, is_quoted))
    return max(candidates, key=lambda dialect: tables.score_header(dialect.header, columns))


def _infer_dialect_without_header(first_lines: list[str], columns: Sequence[str], file_format: str) -> _Dialect:
    """Select the delimiter that splits the most rows into the same number of cells.

    Ties are resolved against a delimiter that is always followed by a space, like punctuation in prose, and then
    against the comma, which also occurs in decimal numbers.
    """
    body_start = int(first_lines[0].startswith("sep="))  # Skip Excel's delimiter declaration.
    lines = first_lines[body_start:]
    non_blank_lines = [line for line in lines if line.strip()]
    quotes_all_cells = all('"' in line for line in non_blank_lines)
    may_be_single_column = len(columns) == 1 and columns[0] in ("1", "text")
    default_delimiter = _rank_delimiters(file_format)[0]
    best_dialect = _Dialect(tables.build_default_header(1), body_start, default_delimiter, False, quotes_all_cells)
    best_score = (0.5 if may_be_single_column else 0.0, True)
    for delimiter in "\t" if may_be_single_column and file_format == "txt" else "\t;|,":
        cell_counts = Counter(len(cells) for cells in csv.reader(lines, delimiter=delimiter) if any(cells))
        precedes_space = all(line.count(delimiter) == line.count(f"{delimiter} ") for line in non_blank_lines)
        for column_count, row_count in cell_counts.most_common(1):
            score = (row_count / cell_counts.total(), not precedes_space)
            if column_count > 1 and score > best_score:
                header = tables.build_default_header(column_count)
                best_dialect = _Dialect(header, body_start, delimiter, precedes_space, quotes_all_cells)
                best_score = score
    return best_dialect


def _parse_records(
    file: DataFile, lines: "peekable[str]", dialect: _Dialect, label_column: str | None
) -> Iterator[Record]:
    """Yield all cells of each row. A row's number is the line number at which it starts."""
    row_lines: list[str] = []  # The lines consumed for the current row.

    def iter_tracked_lines() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line

    csv_reader = csv.reader(
        iter_tracked_lines(), delimiter=dialect.delimiter, strict=True, skipinitialspace=dialect.skip_initial_space
    )
    label_index = tables.find_column_indices(str(file), dialect.header, [label_column])[0] if label_column else None
    detector = _StrayQuoteDetector(dialect, label_index)
    row_number = dialect.body_start + 1
    while lines:
        row_lines.clear()
        if dialect.delimiter == "\t" and _is_complete_tsv_row(lines, len(dialect.header)):
            row_lines.append(next(lines))
            raw_cells = row_lines[0].rstrip("\n").split("\t")
            cells = [_strip_tsv_quotes(cell, dialect.quotes_all_cells) for cell in raw_cells]
        else:
            try:
                cells = next(csv_reader)
            except csv.Error as error:
                raise ProbingError(
                    f"{file}, row {row_number}: a quote is unclosed or unescaped. Enclose the cell in double quotes, "
                    'and write "" for each " in it.'
                ) from error
        detector.add_row(row_number, cells, row_lines)
        yield row_number, cells
        row_number += len(row_lines)
    detector.check_rows(file)


def _is_complete_tsv_row(lines: "peekable[str]", column_count: int) -> bool:
    """Return True if the next line is a complete row that can be split at every tab.

    Many programs write TSV without quoting, so an unclosed quote is literal text unless the tab counts of this line
    and the next non-blank line indicate a quoted cell.
    """
    line = lines.peek()
    if not _UNCLOSED_QUOTE.search(line.rstrip("\n")):
        return True
    if line.count("\t") != column_count - 1 or column_count == 1:
        return False
    lookahead = 1
    try:
        while not lines[lookahead].strip():
            lookahead += 1
    except IndexError:
        return True
    return lines[lookahead].count("\t") >= column_count - 1


def _strip_tsv_quotes(cell: str, quotes_all_cells: bool) -> str:
    """Remove enclosing quotes only if a TSV writer would have added them. Excel also quotes cells with a comma."""
    match = _QUOTED_CELL.fullmatch(cell)
    if match and (quotes_all_cells or not match[1] or '"' in match[1] or "," in match[1]):
        return match[1].replace('""', '"')
    return cell


class _StrayQuoteDetector:
    """A detector for two stray quotes that merge all rows between them into one syntactically valid cell.

    The lines of such a cell still have the delimiters and labels of ordinary rows. A delimiter that precedes a space,
    as in "May 3, 2021", is punctuation unless the file's other rows also have a space there.
    """

    def __init__(self, dialect: _Dialect, label_index: int | None) -> None:
        self.dialect, self.label_index = dialect, label_index
        self.labels: set[str] = set()
        self.multiline_rows: list[_MultilineRow] = []
        self.row_count = self.multiline_count = self.multiline_character_count = 0
        self.has_padded_cells = dialect.skip_initial_space

    def add_row(self, row_number: int, cells: list[str], lines: list[str]) -> None:
        self.row_count += 1
        if self.row_count <= tables.HEADER_SEARCH_ROWS and len(lines) == 1:
            self.has_padded_cells |= any(cell.startswith(" ") for cell in cells[1:])
        if self.label_index is not None and self.label_index < len(cells):
            self.labels.add(cells[self.label_index])
        self.multiline_count += len(lines) > 1
        if len(lines) > 1 and self.multiline_character_count < _MAX_RETAINED_CHARACTERS:
            self.multiline_character_count += sum(map(len, lines))
            cell_index = next(index for index, cell in enumerate(cells) if "\n" in cell)
            self.multiline_rows.append(_MultilineRow(row_number, cell_index, list(lines)))

    def check_rows(self, file: DataFile) -> None:
        """Raise `ProbingError` if a multiline cell appears to contain other rows."""
        if not self.multiline_rows or 2 * self.multiline_count > self.row_count > 1:  # Multiline cells are normal.
            return
        is_label = _build_label_predicate(self.labels)
        for row_number, cell_index, lines in self.multiline_rows:
            if self._contains_rows(cell_index, [line.rstrip("\n") for line in lines if line.strip()], is_label):
                raise ProbingError(
                    f"{file}, row {row_number}: a quote opens in this row and closes in row "
                    f"{row_number + len(lines) - 1}, which merges the rows between them into one cell. Enclose both "
                    'cells in double quotes, and write "" for each " in them. If the multiline text is intended, save '
                    "the file as JSON Lines or xlsx."
                )

    def _contains_rows(self, cell_index: int, lines: list[str], is_label: Callable[[str], bool]) -> bool:
        column_count = len(self.dialect.header)
        delimiter_pattern = re.escape(self.dialect.delimiter) + ("" if self.has_padded_cells else "(?! )")
        rows = [re.split(delimiter_pattern, line) for line in lines]
        if self.label_index is None:
            is_isolated = self.multiline_count <= max(1, self.row_count // 100)
            has_all_columns = all(len(cells) >= column_count for cells in rows)
            return is_isolated and len(rows) > _MAX_UNLABELLED_CELL_LINES and has_all_columns
        # Exclude the line that supplied the merged row's label. Index the label from the side opposite the multiline
        # cell, so that delimiters inside that cell do not shift it.
        is_label_first = self.label_index < cell_index
        other_rows = rows[1:] if is_label_first else rows[:-1]
        label_index = self.label_index if is_label_first else self.label_index - column_count
        labelled_count = sum(len(cells) >= column_count and is_label(cells[label_index]) for cells in other_rows)
        return 2 * labelled_count > len(other_rows)


def _build_label_predicate(labels: set[str]) -> Callable[[str], bool]:
    """Return a function that tests whether a cell could belong to the column with the values `labels`.

    Regression targets rarely repeat, so among more than two numbers, any number near their range is accepted.
    """
    keys = set(map(normalize_text, labels)) - {""}
    numbers = {number for key in keys if (number := parse_number(key)) is not None}
    low, high = min(numbers, default=0.0), max(numbers, default=0.0)

    def is_label(cell: str) -> bool:
        number = parse_number(normalize_text(cell))
        if number is None:
            return normalize_text(cell) in keys
        return 2 * low - high <= number <= 2 * high - low if len(numbers) > 2 else number in numbers

    return is_label
