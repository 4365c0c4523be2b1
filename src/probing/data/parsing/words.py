"""Expansion of sentences, provided as lists of words with lists of labels, to one example per word."""

import re
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd

from probing.data.examples import Examples
from probing.data.parsing.cells import format_cell, format_origin, format_text_column
from probing.data.prompts import strip_whitespace
from probing.runtime.errors import ProbingError
from probing.runtime.files import hash_json

_STRINGIFIED_LIST = re.compile(r"""\s*\[\s*(["'].*["']|-?\d+([\s,]+-?\d+)*)\s*\]\s*""", re.DOTALL)


class SurfaceSentence(list[str]):
    """A list of words from a source that also records the sentence's text, and each word's offsets in it."""

    def __init__(self, words: Iterable[str], text: str, spans: Sequence[tuple[int, int]]) -> None:
        super().__init__(words)
        self.text, self.spans = text, spans


def derive_document_id(first_sentence: Sequence[str]) -> str:
    """Return an ID for an unnamed document. A counter would merge the unrelated documents of different files."""
    return f"document {hash_json(list(first_sentence))}"


def is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple | np.ndarray | pd.Series) or getattr(cell, "ndim", 0) == 1


def contains_word_lists(column: pd.Series) -> bool:
    return any(is_list(cell) and any(isinstance(word, str) for word in cell) for cell in column)


def contains_phrases(column: pd.Series) -> bool:
    """Return True if at least half of the list items contain a space, as in sentence pairs but not in word lists."""
    items = [item for cell in column if is_list(cell) for item in cell]
    return 2 * sum(isinstance(item, str) and " " in item.strip() for item in items) >= len(items)


def build_word_examples(columns: dict[str, pd.Series], word_field: str) -> Examples:
    """Build one example for each word in `columns[word_field]`.

    A cell is a list of words, or a string that is split at whitespace. An example's text is that of its
    `SurfaceSentence`, or else the words of its sentence joined by spaces. Its span is the word.
    """
    sentences = [_parse_sentence(origin, cell) for origin, cell in columns[word_field].items()]
    texts = pd.Series([sentence.text for sentence in sentences], columns[word_field].index, object)
    fields = pd.DataFrame({name: format_text_column(column) for name, column in {**columns, word_field: texts}.items()})
    spans = [span for sentence in sentences for span in sentence.spans]
    sentence_indices = np.repeat(np.arange(len(sentences)), list(map(len, sentences)))
    return Examples(
        fields=fields.iloc[sentence_indices],
        spans=np.array(spans),
        span_field=word_field,
        sentence_indices=sentence_indices,
        word_spacing="surface" if any(isinstance(cell, SurfaceSentence) for cell in columns[word_field]) else "spaces",
    )


def flatten_word_labels(labels: pd.Series, sentence_indices: np.ndarray) -> pd.Series:
    """Flatten one label list per sentence to one label per word. `sentence_indices` has shape [words]."""
    for (origin, cell), word_count in zip(labels.items(), np.bincount(sentence_indices)):
        if not is_list(cell) or len(cell) != word_count:
            actual = f"{len(cell):,} labels" if is_list(cell) else "no list of labels"
            raise ProbingError(
                f"{format_origin(origin)}: the sentence has {word_count:,} words, but {actual}. Provide one label "
                "per word."
            )
    word_labels = [label for cell in labels for label in (cell.tolist() if hasattr(cell, "tolist") else cell)]
    return pd.Series(word_labels, labels.index[sentence_indices], object, labels.name)


def reject_stringified_lists(texts: pd.Series, labels: pd.Series) -> None:
    """Raise `ProbingError` if the texts and labels are lists that were serialized as strings, as in a CSV file.

    Each label list would otherwise become one class. The strings cannot be parsed reliably, as NumPy omits commas.
    """
    if all(isinstance(cell, str) and _STRINGIFIED_LIST.fullmatch(cell) for cell in (*texts.head(), *labels.head())):
        raise ProbingError(
            f"{format_origin(texts.index[0])}: the text and the label appear to be lists serialized as strings. Save "
            "the data as JSON Lines or Parquet. If each label string is one class, list them in dataset.classes."
        )


def _parse_sentence(origin: Hashable, cell: Any) -> SurfaceSentence:
    words = _parse_words(origin, cell)
    if isinstance(cell, SurfaceSentence):
        return cell
    starts = accumulate((len(word) + 1 for word in words), initial=0)
    return SurfaceSentence(words, " ".join(words), [(start, start + len(word)) for word, start in zip(words, starts)])


def _parse_words(origin: Hashable, cell: Any) -> list[str]:
    if isinstance(cell, str):
        cell = cell.split()
    if not is_list(cell) or any(np.iterable(word) and not isinstance(word, str) for word in cell):
        raise ProbingError(
            f"{format_origin(origin)}: expected a list of words as in the other rows, got {cell!r:.60}. Correct or "
            "delete the row."
        )
    words = [strip_whitespace(format_cell(word)) for word in cell]
    if not words or "" in words:
        subject = f"word {words.index('') + 1}" if words else "the sentence"
        raise ProbingError(f"{format_origin(origin)}: {subject} is empty. Provide a value, or delete it and its label.")
    return words
