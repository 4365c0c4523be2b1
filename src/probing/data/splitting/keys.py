"""The definition of a duplicate: two rows are duplicates if they have an equal key of the same kind.

Splitting assigns duplicates to the same group. `transfer` and `evaluate` exclude duplicates of the training rows by
comparing hashes of the same keys. Runs store those hashes, so each kind's name is part of the stored format.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from probing.data.examples import LabelledExamples
from probing.data.parsing.cells import normalize_text
from probing.data.splitting.deduplication import factorize_sorted, merge_groups, remove_incidental_punctuation

# Maps the name of a kind of key to one key per row.
type DuplicateKeys = dict[str, Sequence[Hashable]]


class ModelKeySource(Protocol):
    """A provider of the keys that depend on a model, such as an `ActivationExtractor`."""

    def compute_prompt_keys(self, examples: LabelledExamples, /) -> Sequence[Hashable] | None:
        """Return keys that are equal for rows with the same token IDs after truncation, or None if unavailable."""

    def compute_activation_keys(self, examples: LabelledExamples, /) -> Sequence[Hashable] | None:
        """Return keys that are equal for rows with the same activation, or None if unavailable."""

    def with_template(self, template: str, /) -> Self:
        """Return a source that renders its prompts with `template`."""


@dataclass(frozen=True)
class ActivationHashes:
    """A `ModelKeySource` for rows whose activations the caller passed instead of texts."""

    hashes: np.ndarray  # [source rows]

    def compute_prompt_keys(self, examples: LabelledExamples) -> None:
        """Return None, because the rows have no tokens."""

    def compute_activation_keys(self, examples: LabelledExamples) -> list[int]:
        """Return the hash of each row's activations."""
        return list(self.hashes[examples.source_indices].tolist())

    def with_template(self, template: str) -> Self:
        """Return `self`, because the activations do not depend on a template."""
        return self


def find_duplicate_ids(hashes: np.ndarray) -> np.ndarray:
    """Return the index of the first row with an equal hash, so that groups do not depend on the hash values."""
    _, first_indices, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return first_indices[inverse]


def compute_data_keys(texts: np.ndarray | None, group_names: np.ndarray | None, join_copies: bool) -> DuplicateKeys:
    """Return the keys that need no model.

    "text" ignores case and repeated whitespace. "copy" also ignores punctuation, and requires `dataset.join_copies`.
    "group" is the normalized name of the user's group.
    """
    keys: DuplicateKeys = {}
    if texts is not None:
        keys["text"] = normalized_texts = list(map(cache(normalize_text), texts))
        if join_copies:
            keys["copy"] = remove_incidental_punctuation(normalized_texts)
    if group_names is not None:
        keys["group"] = group_names.tolist()
    return keys


def compute_model_keys(rows: LabelledExamples, key_source: ModelKeySource | None, join_copies: bool) -> DuplicateKeys:
    """Return the keys that depend on a model. "tokens" is equal for rows with the same token IDs after truncation."""
    prompt_keys = key_source.compute_prompt_keys(rows) if key_source and join_copies else None
    return {} if prompt_keys is None else {"tokens": prompt_keys}


def merge_duplicates(groups: np.ndarray, keys: DuplicateKeys) -> np.ndarray:
    """Return `groups` merged so that rows with an equal key of any kind have the same group ID."""
    for row_keys in keys.values():
        groups = merge_groups(groups, factorize_sorted(row_keys))
    return groups


def hash_examples(rows: LabelledExamples, key_source: ModelKeySource | None, join_copies: bool) -> np.ndarray:
    """Return a uint64 hash of every key of every row, with shape [kinds, rows].

    Besides the keys of `compute_data_keys` and `compute_model_keys`, "activation" is equal for equal activations.
    """
    keys = compute_data_keys(rows.texts, rows.group_names, join_copies)
    keys |= compute_model_keys(rows, key_source, join_copies)
    if key_source and join_copies and (activation_keys := key_source.compute_activation_keys(rows)) is not None:
        keys["activation"] = activation_keys
    hashes = [[xxh3_64_intdigest(f"{kind} {key}".encode()) for key in row_keys] for kind, row_keys in keys.items()]
    return np.array(hashes, np.uint64).reshape(-1, len(rows))
