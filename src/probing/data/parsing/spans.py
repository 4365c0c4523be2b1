"""Resolution of each row's span, specified as a substring or as character offsets, to offsets in its text."""

import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd
import regex

from probing.data.parsing.cells import format_cell, format_origin, normalize_keyword
from probing.data.parsing.numbers import parse_number
from probing.runtime.errors import ProbingError

_TWO_WORD_CHARACTERS = regex.compile(r"\w\w")
# These scripts do not delimit words with spaces, or attach particles to them.
_UNDELIMITED_SCRIPTS = ("Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
_UNDELIMITED_CHARACTER = regex.compile("|".join(rf"\p{{scx={script}}}" for script in _UNDELIMITED_SCRIPTS))
_SERIALIZED_OFFSETS = regex.compile(r"\s*[\[(]\s*(\d+)[\s,]+(\d+)\s*[\])]\s*")  # A CSV cell such as "(3, 8)".
_OFFSETS_REMEDY = "specify character offsets with dataset.span=[START,END]"


def find_spans(texts: pd.Series, span_table: pd.DataFrame) -> np.ndarray:
    """Return the start and end offsets of each row's span, with shape [rows, 2].

    `span_table` has either one column, of substrings or of (start, end) pairs, or a start column and an end column.
    """
    spans = []
    for origin, text, cells in zip(texts.index, texts, span_table.to_numpy()):
        span = cells[0] if len(cells) == 1 else cells
        if isinstance(span, str) and span not in text and (match := _SERIALIZED_OFFSETS.fullmatch(span)):
            span = match.groups()
        try:
            if isinstance(span, list | tuple | np.ndarray):
                spans.append(_parse_offsets(text, list(span)))
            else:
                spans.append(_find_substring(text, format_cell(span).strip()))
        except ProbingError as error:
            raise ProbingError(f"{format_origin(origin)}: {error}") from None
    return np.array(spans)


def find_partial_word_spans(texts: pd.Series, spans: np.ndarray) -> np.ndarray:
    """Return a mask [rows] of the `spans` [rows, 2] that start or end inside a word of their text."""
    return np.array(
        [any(_is_inside_word(text, offset) for offset in span) for text, span in zip(texts, spans.tolist())]
    )


def _is_inside_word(text: str, offset: int) -> bool:
    match = _TWO_WORD_CHARACTERS.match(text, offset - 1) if offset else None
    return match is not None and not _UNDELIMITED_CHARACTER.search(match[0])


def _parse_offsets(text: str, cells: Sequence[object]) -> tuple[int, int]:
    """Validate offsets, and exclude leading and trailing whitespace, which would overlap an adjacent token."""
    numbers = [parse_number(normalize_keyword(format_cell(cell))) for cell in cells]
    offsets = [int(number) for number in numbers if number is not None and number % 1 == 0]
    if not len(offsets) == len(cells) == 2:
        raise ProbingError(
            f"the span {list(map(format_cell, cells))} must be two integers, the start offset and the end offset."
        )
    start, end = offsets
    substring = text[start:end]
    if not 0 <= start < end <= len(text) or substring.isspace():
        raise ProbingError(
            f"the span from {start} to {end} is blank or out of range in a text of {len(text):,} characters. Offsets "
            "are zero-based character indices, and the end is exclusive."
        )
    return start + len(substring) - len(substring.lstrip()), start + len(substring.rstrip())


def _find_substring(text: str, substring: str) -> tuple[int, int]:
    """Return the offsets of the only occurrence of `substring` in `text`.

    Exact matches take precedence over matches that ignore case, whitespace and Unicode normalization. Whole-word
    matches take precedence over partial ones, so "Niger" occurs once in "Niger borders Nigeria".
    """
    if not substring:
        raise ProbingError("the span is empty. Provide a span or delete the row.")
    matches, start = [], text.find(substring)
    while start >= 0:
        matches.append((start, start + len(substring)))
        start = text.find(substring, start + 1)
    if not matches:
        word_lists = [unicodedata.normalize(form, substring).split() for form in ("NFC", "NFD")]
        pattern = "|".join(r"\s+".join(map(regex.escape, words)) for words in word_lists)
        matches = [match.span() for match in regex.finditer(pattern, text, regex.IGNORECASE, overlapped=True)]
    whole_word_matches = [
        span for span in matches if not any(offset and _TWO_WORD_CHARACTERS.match(text, offset - 1) for offset in span)
    ]
    matches = whole_word_matches or matches
    if not matches:
        raise ProbingError(
            f"the span {substring[:60]!r} is not in the text. Use a substring of the text, or {_OFFSETS_REMEDY}."
        )
    if len(matches) > 1:
        frequency = "twice" if len(matches) == 2 else f"{len(matches)} times"
        raise ProbingError(
            f"the span {substring[:60]!r} occurs {frequency} in the text. To select one occurrence, {_OFFSETS_REMEDY}."
        )
    return matches[0]
