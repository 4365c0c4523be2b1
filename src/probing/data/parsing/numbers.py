"""Parsing of numbers and dates, in regional formats, into regression targets."""

import calendar
import math
import re
from collections.abc import Callable
from datetime import datetime
from functools import partial

import numpy as np
import pandas as pd

from probing.data.parsing.cells import format_first_origin, normalize_keyword, normalize_text
from probing.runtime.errors import ProbingError

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?")
_UNIT = re.compile(r" ?[$€£¥₹%] ?")
_TWO_SEPARATORS = r"\d[., ']\d{3}[., ']\d"  # Matches 1,250.5 and 1,250,000, which a typo is unlikely to produce.
_DATE_FORMATS = (
    *("%Y/%m/%d", "%Y-%m-%d", "%Y.%m.%d", "%Y-%m", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d %B %Y", "%d %b %Y", "%B %d, %Y", "%b %d, %Y", "%B %d %Y", "%b %d %Y", "%d-%b-%Y", "%B %Y", "%b %Y"),
)
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


def parse_number(text: str) -> float | None:
    """Parse normalized text with a decimal point or comma and no thousands separator.

    Return None unless `text` is a finite number.
    """
    text = text.replace("\N{MINUS SIGN}", "-")
    number = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan
    return number if math.isfinite(number) else None


def is_date(cell: str) -> bool:
    return parse_number(normalize_text(cell)) is None and any(parse(cell) for parse in _build_date_parsers())


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number with either decimal separator, and an optional currency or percent sign."""
    text = _UNIT.sub("", normalize_keyword(cell))
    return any(_parse_with_decimal_separator(separator, text) is not None for separator in ".,")


def parse_targets(cells: pd.Series, subject: str = "task=regression") -> np.ndarray:
    """Parse a column of numbers or dates into float64 values with shape [rows]. Dates become fractional years.

    `subject` is what an error message names as requiring numbers.
    """
    return _parse_date_column(cells) if is_date(cells.iloc[0]) else _parse_number_column(cells, subject)


def _parse_number_column(cells: pd.Series, subject: str) -> np.ndarray:
    """Parse numbers with one decimal separator, inferred from all rows because "1,250" alone is ambiguous."""
    texts = cells.map(normalize_keyword)
    has_percent_sign = texts.str.contains("%", regex=False)
    if len({unit.strip() for text in texts for unit in _UNIT.findall(text)}) == 1:
        texts = texts.map(partial(_UNIT.sub, ""))
    point_values = texts.map(partial(_parse_with_decimal_separator, ".")).astype(float)
    comma_values = texts.map(partial(_parse_with_decimal_separator, ",")).astype(float)
    uses_decimal_comma = comma_values.count() > point_values.count()
    numbers = comma_values if uses_decimal_comma else point_values
    if numbers.isna().any():
        raise ProbingError(
            f"{format_first_origin(numbers.isna())}: {subject} requires numbers with the same decimal separator "
            f"in every row, got {cells[numbers.isna()].iloc[0]!r}."
        )

    lacks_percent_sign = ~has_percent_sign & (numbers != 0)  # Zero is the same on both scales.
    if has_percent_sign.any() and lacks_percent_sign.any():
        raise ProbingError(
            f"{format_first_origin(lacks_percent_sign)}: the target {cells[lacks_percent_sign].iloc[0]!r} may be a "
            f"fraction or a percentage, because {cells[has_percent_sign].iloc[0]!r} "
            f"({format_first_origin(has_percent_sign)}) has a % sign. Write all targets with %, or all as fractions."
        )

    is_decisive = point_values.isna() | comma_values.isna()  # These rows are valid with only one of the separators.
    is_ambiguous = ~is_decisive & (point_values != comma_values) & (uses_decimal_comma | texts.str.contains(","))
    remedy = "Write numbers with a decimal point and no thousands separator."
    if is_ambiguous.any() and not is_decisive.any():
        raise ProbingError(
            f"{format_first_origin(is_ambiguous)}: the comma in {cells[is_ambiguous].iloc[0]!r} may be a thousands "
            f"separator or a decimal separator. {remedy}"
        )
    may_be_typos = is_ambiguous.sum() > (3 if is_decisive.sum() == 1 else 20 * is_decisive.sum())
    if may_be_typos and not texts[is_decisive].str.contains(_TWO_SEPARATORS).any():
        raise ProbingError(
            f"{format_first_origin(is_decisive)}: {cells[is_decisive].iloc[0]!r} may be a typo, but it would determine "
            f"the decimal separator of {is_ambiguous.sum():,} ambiguous numbers such as "
            f"{cells[is_ambiguous].iloc[0]!r}. {remedy}"
        )
    return numbers.to_numpy(np.float64)


def _parse_with_decimal_separator(decimal_separator: str, text: str) -> float | None:
    thousands_separator = "," if decimal_separator == "." else "."
    if re.fullmatch(rf"\D?[1-9]\d{{0,2}}([{thousands_separator} ']\d{{3}})+([{decimal_separator}]\d*)?", text):
        text = re.sub(f"[{thousands_separator} ']", "", text)
    return None if thousands_separator in text else parse_number(text)


def _parse_date_column(cells: pd.Series) -> np.ndarray:
    """Parse dates with one format, inferred from all rows because "01/02/2024" alone is ambiguous."""
    parsers = [parse for parse in _build_date_parsers() if parse(cells.iloc[0])]
    candidates = [cells.map({cell: _to_fractional_year(parse(cell)) for cell in cells.unique()}) for parse in parsers]
    complete_candidates = [years for years in candidates if years.notna().all()]
    remedy = "Write dates in ISO 8601 format, such as 2024-01-31."
    if not complete_candidates:
        is_invalid = max(candidates, key=pd.Series.count).isna()
        raise ProbingError(
            f"{format_first_origin(is_invalid)}: {cells[is_invalid].iloc[0]!r} is not a date in the format of the "
            f"first label, {cells.iloc[0]!r}. {remedy}"
        )
    is_ambiguous = complete_candidates[0] != complete_candidates[-1]
    if is_ambiguous.any():
        raise ProbingError(
            f"{format_first_origin(is_ambiguous)}: the date {cells[is_ambiguous].iloc[0]!r} is ambiguous, because "
            f"either the day or the month may come first. {remedy}"
        )
    return complete_candidates[0].to_numpy(np.float64)


def _build_date_parsers() -> list[Callable[[str], datetime | None]]:
    return [partial(_parse_date, date_format) for date_format in (None, *_DATE_FORMATS)]


def _parse_date(date_format: str | None, cell: str) -> datetime | None:
    """Parse `cell` as `date_format` with an optional time, or as ISO 8601 if `date_format` is None."""
    text = cell.strip()
    for time_format in _TIME_FORMATS if date_format else [""]:
        try:
            return datetime.strptime(text, date_format + time_format) if date_format else datetime.fromisoformat(text)
        except ValueError:
            continue
    return None


def _to_fractional_year(timestamp: datetime | None) -> float:
    if timestamp is None:
        return math.nan
    elapsed = timestamp.replace(tzinfo=None) - datetime(timestamp.year, 1, 1)
    return timestamp.year + elapsed.total_seconds() / 86_400 / (365 + calendar.isleap(timestamp.year))
