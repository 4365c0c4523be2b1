"""CSV output with escaping that prevents spreadsheet programs from evaluating text as a formula."""

import re

import pandas as pd

# A spreadsheet evaluates a cell with one of these prefixes, unless an apostrophe precedes it. Numbers are exempt.
_FORMULA_PATTERN = re.compile(r"(?![+-]?\d*\.?\d+\Z)'*[=+\-@\t\r]")
# These numbers are exempt too. Earlier releases escaped them, so `unescape_cell` does not use this pattern.
_SCIENTIFIC_NUMBER_PATTERN = re.compile(r"[+-]?\d*\.?\d+[eE][+-]?\d+")


def to_csv_bytes(table: pd.DataFrame, has_header: bool = True) -> bytes:
    """Return `table` as UTF-8 CSV, with an apostrophe before each cell or column name that resembles a formula."""
    escaped_table = table.rename(columns=_escape_cell)
    for column in escaped_table.select_dtypes(exclude=["number", "bool"]):
        escaped_table[column] = escaped_table[column].map(_escape_cell)
    # With a CRLF terminator, pandas quotes every cell that contains either CR or LF.
    return str(escaped_table.to_csv(index=False, header=has_header, lineterminator="\r\n")).encode()


def unescape_cell(cell: str) -> str:
    """Remove the apostrophe that `to_csv_bytes` added to `cell`, if any."""
    return cell[1:] if cell.startswith("'") and _FORMULA_PATTERN.match(cell[1:]) else cell


def _escape_cell(cell: object) -> object:
    is_formula = (
        isinstance(cell, str) and _FORMULA_PATTERN.match(cell) and not _SCIENTIFIC_NUMBER_PATTERN.fullmatch(cell)
    )
    return f"'{cell}" if is_formula else cell
