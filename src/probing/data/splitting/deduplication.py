"""Text normalization for duplicate detection, and operations on group IDs."""

__lazy_modules__ = ["scipy.sparse", "scipy.sparse.csgraph"]

import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd
import regex
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from probing.data.parsing.cells import normalize_text

_OUTER_PUNCTUATION = regex.compile(r"^[\s\p{Quotation_Mark}¡¿]+|[\s\p{Quotation_Mark}\p{Terminal_Punctuation}…]+$")
# Matches punctuation and whitespace. Group 1 captures the characters that distinguish 1.5 from 15, or -2 from 2.
_PUNCTUATION = regex.compile(r"(\d[\p{P}\s]+(?=\d)|-(?=\d))|[\p{P}\s]")
_LETTER = regex.compile(r"[\p{L}\p{M}]")
_MAX_VARIANT_COUNT = 20


def remove_incidental_punctuation(normalized_texts: Sequence[str]) -> list[str]:
    """Remove punctuation and whitespace from each text, so that variants of a text become equal.

    A text is left unchanged if a large fraction of the distinct texts would become equal to it. In that case the
    punctuation is the content, as with sequences of brackets after a fixed question.
    """
    stripped = {text: _remove_punctuation(text) for text in set(normalized_texts)}
    variant_counts = Counter(stripped.values())
    max_count = max(_MAX_VARIANT_COUNT, len(stripped) / 10)
    return [stripped[text] if variant_counts[stripped[text]] <= max_count else text for text in normalized_texts]


def normalize_group_name(name: str) -> str:
    """Normalize case, whitespace, Unicode form (NFKC) and outer punctuation, so that "zürich." equals "Zürich"."""
    name = unicodedata.normalize("NFKC", normalize_text(name))
    return _OUTER_PUNCTUATION.sub("", name) or name


def factorize_sorted(values: Sequence[object] | np.ndarray) -> np.ndarray:
    """Return each value's index among the sorted distinct values."""
    return pd.factorize(np.asarray(values, object), sort=True)[0]


def merge_groups(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return group IDs that join all rows connected by an equal ID in `first` or in `second`.

    The merged groups are numbered in the order of `first`. If `second` joins no groups, the result equals `first`.
    """
    offset = first.max() + 1
    node_count = offset + second.max() + 1
    edges = coo_array((np.ones(len(first)), (first, offset + second)), shape=(node_count, node_count))
    return connected_components(edges, directed=False)[1][first]


def _remove_punctuation(text: str) -> str:
    if not any(map(str.isalnum, text)):
        return text
    text = normalize_group_name(text)
    is_mostly_letters = 2 * len(_LETTER.findall(text)) > len(text) - text.count(" ")
    return _PUNCTUATION.sub(r"\1", text) if is_mostly_letters else text
