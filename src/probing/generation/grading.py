"""The graders, which compare the text of a response with the accepted answers in `dataset.reference`."""

import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import pandas as pd
import regex

from probing.config.schema import CUSTOM_GRADER
from probing.data.examples import Examples
from probing.data.parsing.cells import format_label_column, format_origin
from probing.data.prompts import join_fields
from probing.data.responses import format_reference, list_accepted_answers
from probing.runtime.errors import ProbingError

type GraderFunction = Callable[[str, str, Any], object]  # (prompt, response, reference) -> label

_REASONING_END = "</think>"
_ARTICLES = ("a", "an", "the")
_LETTERS_THAT_ARE_WORDS = (["a"], ["i"])
# A hyphen is a minus sign only if no word precedes it, unlike in "3-4". A comma must separate groups of three digits.
_NUMBER = r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
_NUMBER_PATTERN = regex.compile(rf"{_NUMBER}(?:e[+-]?\d{{1,3}}\b)?(?:/[1-9]\d*)?")
# Each character of a script without spaces is a word, and so is each symbol, such as those of "C++".
_UNSPACED = r"\u3040-\u9fff\p{Line_Break=SA}"
_WORD_PATTERN = regex.compile(rf"{_NUMBER}(?![^\W{_UNSPACED}])|[^\W_{_UNSPACED}]+|[{_UNSPACED}\p{{S}}#]")


class Grader(NamedTuple):
    """A parser for both responses and references, and a comparison of its results."""

    parse_text: Callable[[str], Sequence[Any]]
    is_match: Callable[[Sequence[Any], Sequence[Any]], bool]  # (response, reference)


def _normalize_characters(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().replace("\N{MINUS SIGN}", "-")


def _parse_words(text: str) -> list[str]:
    """Return the words of `text` without case, punctuation and Markdown code marks."""
    return _WORD_PATTERN.findall(_normalize_characters(text).replace("`", " "))


def _parse_numbers(text: str) -> list[Decimal]:
    """Return the integers, decimals and fractions in `text`."""
    fractions = [
        match.replace(",", "").partition("/") for match in _NUMBER_PATTERN.findall(_normalize_characters(text))
    ]
    return [Decimal(numerator) / Decimal(denominator or 1) for numerator, _, denominator in fractions]


def _drop_article(words: Sequence[str]) -> Sequence[str]:
    return words[1:] if len(words) > 1 and words[0] in _ARTICLES else words


def _contains_words(response: Sequence[str], reference: Sequence[str]) -> bool:
    return f" {' '.join(_drop_article(reference))} " in f" {' '.join(response)} "


GRADERS = {
    "contains": Grader(_parse_words, _contains_words),
    "exact": Grader(_parse_words, lambda response, reference: _drop_article(response) == _drop_article(reference)),
    "numeric": Grader(_parse_numbers, lambda response, reference: response[-1:] == reference[-1:]),
}


def check_references(examples: Examples, grader_name: str) -> None:
    """Raise `ProbingError` for a row without an answer that the grader can match."""
    if examples.references is None or grader_name == CUSTOM_GRADER:
        return
    for origin, reference in zip(examples.fields.index, examples.references):
        if isinstance(reference, dict):
            raise ProbingError(
                f"{format_origin(origin)}: the reference is a mapping with the keys {list(reference)}. Select the key "
                "that holds the answers, as in dataset.reference=COLUMN.KEY."
            )
        answers = list(map(GRADERS[grader_name].parse_text, list_accepted_answers(reference)))
        if grader_name == "contains" and any(answer in _LETTERS_THAT_ARE_WORDS for answer in answers):
            raise ProbingError(
                f"{format_origin(origin)}: generation.grader=contains cannot distinguish the reference "
                f"{format_reference(reference)[:60]!r} from the English word 'a' or 'I' in a response. For "
                "multiple-choice letters, use generation.grader=exact, or pass a grader function."
            )
        if not any(answers):
            raise ProbingError(
                f"{format_origin(origin)}: the reference {format_reference(reference)[:60]!r} has no "
                f"{'number' if grader_name == 'numeric' else 'word'}, which generation.grader={grader_name} requires. "
                "Correct the reference or delete the row."
            )


def is_correct(response: str, reference: object, grader_name: str) -> bool:
    """Return whether `response`, without any reasoning before "</think>", matches one of the accepted answers."""
    parse_text, is_match = GRADERS[grader_name]
    parsed_response = parse_text(response.rpartition(_REASONING_END)[2])
    parsed_answers = filter(None, map(parse_text, list_accepted_answers(reference)))
    return any(is_match(parsed_response, answer) for answer in parsed_answers)


def grade_responses(examples: Examples, grader: str | GraderFunction) -> pd.Series:
    """Return the label of each row's response as a string, indexed by the row's origin."""
    assert examples.responses is not None and examples.references is not None
    rows = zip(join_fields(examples.fields), examples.responses, examples.references)
    labels = [
        grader(prompt, response.text, reference) if callable(grader) else is_correct(response.text, reference, grader)
        for prompt, response, reference in rows
    ]
    return format_label_column(pd.Series(labels, examples.fields.index, object, "label"))
