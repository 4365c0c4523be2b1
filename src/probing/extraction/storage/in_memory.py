"""An activation store that is backed by a single CPU tensor."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from probing.extraction.storage.token_rows import Segments, TokenRows


class InMemoryStore:
    """A store for activations that bypass the disk cache, such as those of a preloaded model, which has no cache key.

    Args:
        layers: The layer indices that correspond to the first axis.
        row_count: The size of the second axis.
        tensor: Existing activations `[layers, rows, features]`. If None, the first write allocates the tensor.
        transform: A function that is applied to each batch of activations. Only its results are stored.
    """

    def __init__(
        self,
        layers: list[int],
        row_count: int,
        tensor: Tensor | None = None,
        transform: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.layers, self.row_count, self.tensor, self.transform = layers, row_count, tensor, transform

    def write_rows(self, rows: list[int], activations: Tensor) -> None:
        """Store `activations`, `[layers, rows, features]`, at the row indices `rows`."""
        values = self.transform(activations) if self.transform else activations
        if self.tensor is None:
            self.tensor = torch.empty(len(self.layers), self.row_count, values.shape[2], dtype=values.dtype)
        self.tensor.index_copy_(1, torch.tensor(rows), values)

    def flush(self) -> None:
        """Do nothing, because writes are not buffered."""

    def read_rows(self, layers: Sequence[int], rows: Tensor, device: torch.device) -> Tensor:
        """Return the activations `[layers, rows, features]` on `device`. The result may be a view of the store."""
        assert self.tensor is not None
        indices = [self.layers.index(layer) for layer in layers]
        is_contiguous = indices == list(range(indices[0], indices[-1] + 1))  # a slice avoids a copy
        values = self.tensor[slice(indices[0], indices[-1] + 1) if is_contiguous else indices].to(device)
        return values if torch.equal(rows, torch.arange(self.row_count)) else values.index_select(1, rows.to(device))


class PoolingStore(InMemoryStore):
    """A store that receives the tokens of its rows, and keeps only the values that `pool_rows` computes from them."""

    def __init__(self, layers: list[int], token_counts: Tensor, pool_rows: Callable[[TokenRows], Tensor]) -> None:
        super().__init__(layers, len(token_counts))
        self._token_counts, self._pool_rows = token_counts, pool_rows

    def write_rows(self, rows: list[int], activations: Tensor) -> None:
        """Pool `activations`, the concatenated tokens `[layers, tokens, features]` of `rows`, and store the result."""
        super().write_rows(rows, self._pool_rows(TokenRows(activations, Segments(self._token_counts[rows]))))
