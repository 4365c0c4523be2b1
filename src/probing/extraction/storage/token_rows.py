"""The token activations of rows that differ in length, concatenated without padding."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Segments:
    """A partition of a tensor's last axis, the tokens, into consecutive rows. The reductions are deterministic."""

    token_counts: Tensor  # [rows], all positive.

    @cached_property
    def offsets(self) -> Tensor:
        """The index of each row's first token, followed by the total token count."""
        return functional.pad(self.token_counts.cumsum(0), (1, 0))

    @cached_property
    def row_indices(self) -> Tensor:
        """The row of each token."""
        return torch.repeat_interleave(self.token_counts)

    def reduce_tokens(self, values: Tensor, reduction: str) -> Tensor:
        """Reduce values [..., tokens] to [..., rows]. `reduction` is "sum" or "max"."""
        offsets = self.offsets.expand(*values.shape[:-1], -1)
        return torch.segment_reduce(values, reduction, offsets=offsets, axis=values.ndim - 1, unsafe=True)

    def expand_rows(self, values: Tensor) -> Tensor:
        """Repeat values [..., rows] for each token, which gives [..., tokens]."""
        return values.gather(-1, self.row_indices.expand(*values.shape[:-1], -1))

    def select_rows(self, rows: Tensor) -> tuple[Self, Tensor]:
        """Return the segments of the indices `rows`, and the indices of their tokens."""
        selected = type(self)(self.token_counts[rows])
        shifts = selected.expand_rows(self.offsets[rows] - selected.offsets[:-1])
        return selected, shifts + torch.arange(len(shifts), device=shifts.device)


@dataclass(frozen=True)
class TokenRows:
    """The input of a token-pooled probe."""

    tokens: Tensor  # [layers, tokens, features]
    segments: Segments

    def average_tokens(self) -> Tensor:
        """Return each row's mean activation, [layers, rows, features], in float32."""
        indices, starts = torch.arange(self.tokens.shape[1], device=self.tokens.device), self.segments.offsets[:-1]
        return torch.stack([functional.embedding_bag(indices, layer.float(), starts) for layer in self.tokens])
