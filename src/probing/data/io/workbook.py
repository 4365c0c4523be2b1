"""The reader for Excel workbooks."""

__lazy_modules__ = ["openpyxl"]

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO
from zipfile import ZipFile

import openpyxl

from probing.config.schema import DatasetConfig
from probing.data.io import tables
from probing.data.io.files import DataFile
from probing.data.io.tables import Record
from probing.data.parsing.cells import format_cell
from probing.runtime.errors import ProbingError

_ESCAPED_CONTROL_CHARACTER = re.compile(r"_x(00[01][0-9A-Fa-f])_")  # Excel stores a carriage return as _x000D_.


@dataclass(frozen=True)
class _UnevaluatedFormula:
    """A formula cell with no stored value, which is typical of workbooks written by a script."""

    coordinate: str

    def __str__(self) -> str:
        return ""  # The value of the cell in a column that is only copied.


def read_workbook(file: DataFile, columns: Sequence[str], dataset: DatasetConfig) -> Iterator[Record]:
    """Yield the records of `dataset.sheet`, or else of the only sheet that has all of `columns`."""
    with file.open_seekable() as stream, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # It warns about unsupported styles and extensions.
        try:
            sheets = _read_sheets(stream)
        except (TypeError, IndexError, AttributeError, SyntaxError) as error:  # openpyxl raises built-in exceptions.
            raise ValueError(f"the workbook is corrupt ({error})") from error
    if dataset.sheet is not None:
        if dataset.sheet not in sheets:
            raise ProbingError(f"{file} has no sheet {dataset.sheet}. Set dataset.sheet to one of {', '.join(sheets)}.")
        sheets = {dataset.sheet: sheets[dataset.sheet]}

    sheet_tables = {
        name: _split_header(records, columns, dataset.header) for name, records in sheets.items() if records
    }
    if not sheet_tables:
        raise ProbingError(f"{file} is empty.")
    matching_sheets = [
        name for name, (header, _) in sheet_tables.items() if tables.score_header(header, columns)[0] == len(columns)
    ]
    if len(matching_sheets) > 1:
        raise ProbingError(
            f"{file}: the sheets {', '.join(matching_sheets)} all have the columns {list(columns)}. Select one with "
            "dataset.sheet."
        )
    header, body = sheet_tables[(matching_sheets or list(sheet_tables))[0]]
    for row_number, values in tables.select_columns(str(file), header, body, columns):
        for value in values:
            if isinstance(value, _UnevaluatedFormula):
                raise ProbingError(
                    f"{file}, row {row_number}: {value.coordinate} is a formula with no stored value. Open and save "
                    "the workbook in a spreadsheet application. If the cell is a text that starts with =, store it as "
                    "text."
                )
        yield row_number, values


def _split_header(records: list[Record], columns: Sequence[str], has_header: bool) -> tuple[list[str], list[Record]]:
    """Return the header and the records after it, padded to the widest row so that notes beside the table are valid."""
    column_count = max(len(values) for _, values in records)
    if not has_header:
        return tables.build_default_header(column_count), records
    candidates = records[: tables.HEADER_SEARCH_ROWS]
    header_number, header = max(candidates, key=lambda record: tables.score_header(record[1], columns))
    body: list[Record] = [
        (row_number, _pad_row(values, column_count)) for row_number, values in records if row_number > header_number
    ]
    return [format_cell(name) for name in _pad_row(header, column_count)], body


def _pad_row(values: Sequence[object], column_count: int) -> list[object]:
    return [*values, *[""] * (column_count - len(values))]


def _read_sheets(stream: IO[bytes]) -> dict[str, list[Record]]:
    """Return the non-blank rows of each sheet, keyed by sheet title."""
    # Some writers store 0 for every formula, and set this flag to request recalculation when the file is opened.
    is_zero_placeholder = b'fullCalcOnLoad="1"' in ZipFile(stream).read("xl/workbook.xml")
    value_workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
    formula_workbook = openpyxl.load_workbook(stream, read_only=True, data_only=False)
    sheets: dict[str, list[Record]] = {}
    for value_sheet, formula_sheet in zip(value_workbook.worksheets, formula_workbook.worksheets):
        value_sheet.reset_dimensions()  # Incorrect declared dimensions would hide rows.
        formula_sheet.reset_dimensions()
        sheets[value_sheet.title] = records = []
        for row_number, (value_row, formula_row) in enumerate(zip(value_sheet.rows, formula_sheet.rows), 1):
            values: list[object] = []
            for cell, formula_cell in zip(value_row, formula_row):
                is_unset = cell.data_type == "n" and (cell.value is None or (is_zero_placeholder and cell.value == 0))
                if formula_cell.data_type == "f" and is_unset:
                    values.append(_UnevaluatedFormula(formula_cell.coordinate))
                else:
                    values.append(math.nan if cell.data_type == "e" else _unescape_cell(cell.value))
            while values and values[-1] == "":
                values.pop()
            if values:
                records.append((row_number, values))
    return sheets


def _unescape_cell(value: object) -> object:
    if isinstance(value, str):
        return _ESCAPED_CONTROL_CHARACTER.sub(lambda match: chr(int(match[1], 16)), value)
    return "" if value is None else value
