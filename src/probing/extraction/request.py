"""The deduplicated items of an extraction, so that identical items are computed and stored once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import pandas as pd
import torch
from torch import Tensor

from probing.tokenization.items import ExtractionItem


@dataclass(frozen=True)
class ExtractionRequest:
    """The unique items to extract, and the mapping from examples to them. Each item is one row of the store."""

    items: Sequence[ExtractionItem]  # unique, although several may share a prompt
    keys: Sequence[bytes]  # the cache key of each item
    origins: pd.Index  # the source row of each item's first example, for error messages
    item_indices: Tensor  # [positions, examples]: indices into `items`
    layers: list[int]
    vocabulary: Sequence[int]  # the token IDs whose logits are extracted at `LOGITS_SITE`
    averages_tokens: bool = True  # if False, a writer receives the concatenated tokens of its rows

    @classmethod
    def from_items(
        cls,
        items_by_position: Sequence[Sequence[ExtractionItem]],
        origins: pd.Index,
        layers: list[int],
        vocabulary: Sequence[int] = (),
    ) -> Self:
        """Deduplicate `items_by_position`, which holds one item per position and per entry of `origins`."""
        index_by_key: dict[bytes, int] = {}
        unique_items: list[ExtractionItem] = []
        flat_indices, first_example_indices = [], []
        for items in items_by_position:
            for example_index, item in enumerate(items):
                flat_indices.append(index_by_key.setdefault(item.key, len(index_by_key)))
                if flat_indices[-1] == len(unique_items):
                    unique_items.append(item)
                    first_example_indices.append(example_index)
        item_indices = torch.tensor(flat_indices).view(len(items_by_position), -1)
        return cls(unique_items, list(index_by_key), origins[first_example_indices], item_indices, layers, vocabulary)


class ActivationWriter(Protocol):
    """The destination of extracted activations."""

    def write_rows(self, rows: list[int], activations: Tensor) -> None:
        """Store `activations`, a CPU tensor `[layers, rows, features]`, at the row indices `rows`."""

    def flush(self) -> None:
        """Persist all buffered rows."""


class SiteRequest(NamedTuple):
    """The rows to extract at one site, and the writer that receives their activations."""

    site: str
    rows: list[int]  # indices into `ExtractionRequest.items`
    writer: ActivationWriter
