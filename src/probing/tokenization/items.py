"""The unit of extraction: a prompt's token ids, and the tokens whose hidden states are averaged."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import xxhash


class ExtractionItem(NamedTuple):
    """The specification of one activation: the mean hidden state at `token_indices` in the prompt `ids`."""

    ids: Sequence[int]
    token_indices: Sequence[int]

    @property
    def key(self) -> bytes:
        """Return the hash of `token_indices` and `ids`, which identifies the activation in the cache."""
        return xxhash.xxh3_128_digest(
            array("i", [len(self.token_indices)]) + array("i", self.token_indices) + array("i", self.ids)
        )

    @property
    def prompt_key(self) -> bytes:
        """Return the hash of `ids`, which all items of one prompt share."""
        return xxhash.xxh3_128_digest(array("i", self.ids))

    def trim_suffix(self) -> "ExtractionItem":
        """Remove the tokens after the last of `token_indices`, which cannot affect the activation in a causal model."""
        end = self.token_indices[-1] + 1
        return self if end == len(self.ids) else ExtractionItem(self.ids[:end], self.token_indices)
