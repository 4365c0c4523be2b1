"""A lazy view of the activations of all examples and layers, on disk or in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from probing.extraction.storage.disk_cache import DiskCache
from probing.extraction.storage.in_memory import InMemoryStore
from probing.models.projections import ProjectionShape
from probing.runtime.errors import ProbingError


@dataclass(frozen=True)
class Activations:
    """A view `[layers, rows, features]` of a store. It may exceed memory, so it is read a few layers at a time."""

    store: DiskCache | InMemoryStore
    store_indices: Tensor  # [rows]: each row's index in the store, which holds duplicate rows once
    truncated_count: int = 0  # the number of rows with a truncated field
    cache_hit: bool = False
    head_shapes: dict[int, ProjectionShape] | None = None  # the heads of each layer, for site=attention_heads

    def __len__(self) -> int:
        return len(self.store_indices)

    @property
    def layers(self) -> list[int]:
        return self.store.layers

    @cached_property
    def feature_count(self) -> int:
        """The size of the last axis. It exceeds the hidden size if a block concatenates several residual streams."""
        return self.store.read_rows(self.layers[:1], self.store_indices[:1], torch.device("cpu")).shape[2]

    def read_layers(self, layers: Sequence[int], device: torch.device) -> Tensor:
        """Return the activations `[layers, rows, features]` of `layers` on `device`, in the model's dtype."""
        return self.store.read_rows(layers, self.store_indices, device)

    def to_tensor(self) -> Tensor:
        """Return the activations of all layers as a CPU tensor `[layers, rows, features]`."""
        return self.read_layers(self.layers, torch.device("cpu"))


def resolve_layers(layers: list[int] | None, layer_count: int) -> list[int]:
    """Convert the setting `layers` to sorted, unique, nonnegative indices. None or an empty list selects all layers."""
    if layers and not all(-layer_count <= layer < layer_count for layer in layers):
        raise ProbingError(f"layers={layers} is out of range: the model's layers are 0 to {layer_count - 1}.")
    return sorted({layer % layer_count for layer in layers or range(layer_count)})
