"""Mean-difference directions of the labels in the raw activation space."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

_ROWS_PER_CHUNK = 4096


@dataclass(frozen=True)
class Directions:
    """The class directions and the mean activation of each layer."""

    difference: Tensor  # [layers, outputs, features]: the mean of a class's rows minus the mean of all other rows.
    mean: Tensor  # [layers, features]: the mean of all rows.

    @classmethod
    def fit(cls, activations: Tensor, targets: np.ndarray, row_indices: np.ndarray, class_count: int) -> Self:
        """Compute the directions from the `row_indices` of activations [layers, rows, features] and targets [rows].

        Binary labels have one direction, toward class 1. A class count of 0 means regression, which also has one
        direction, from the rows below the mean target toward those above it.
        """
        return cls.fit_targets(activations, [targets], row_indices, [class_count])[0]

    @classmethod
    def fit_targets(
        cls,
        activations: Tensor,
        target_columns: Sequence[np.ndarray],
        row_indices: np.ndarray,
        class_counts: Sequence[int],
    ) -> list[Self]:
        """Return the result of `fit` for each of `target_columns` and `class_counts`, reading the rows once."""
        device, sizes = activations.device, [max(class_count, 2) for class_count in class_counts]
        labels = [
            targets[row_indices] if class_count else targets[row_indices] > targets[row_indices].mean()
            for targets, class_count in zip(target_columns, class_counts)
        ]
        # [rows, targets]: the classes of all targets are numbered consecutively.
        class_indices = torch.as_tensor(np.stack(labels, 1) + np.cumsum([0, *sizes[:-1]]), device=device)
        counts = class_indices.flatten().bincount(minlength=sum(sizes))[:, None]
        sums = activations.new_zeros(len(activations), len(counts), activations.shape[2], dtype=torch.float64)
        row_chunks = torch.as_tensor(row_indices, device=device).split(_ROWS_PER_CHUNK)
        for chunk_rows, chunk_classes in zip(row_chunks, class_indices.split(_ROWS_PER_CHUNK)):
            # A matrix product replaces `index_add_`, which is nondeterministic on CUDA.
            indicators = sums.new_zeros(len(chunk_rows), len(counts)).scatter_(1, chunk_classes, 1)
            for layer_activations, layer_sums in zip(activations, sums):
                layer_sums.addmm_(indicators.T, layer_activations[chunk_rows].double())
        return list(map(cls._from_class_sums, sums.split(sizes, 1), counts.split(sizes)))

    @classmethod
    def _from_class_sums(cls, sums: Tensor, counts: Tensor) -> Self:
        """Compute the directions from the classes' sums [layers, classes, features] and row counts [classes, 1]."""
        total, row_count = sums.sum(1, keepdim=True), counts.sum()
        difference = sums / counts - (total - sums) / (row_count - counts)
        difference = torch.where((counts > 0) & (counts < row_count), difference, 0)  # A fold may lack a class.
        if len(counts) == 2:
            difference = difference[:, 1:]
        return cls(difference.float().cpu(), (total[:, 0] / row_count).float().cpu())

    @classmethod
    def concatenate_layers(cls, chunks: list[Self]) -> Self:
        """Concatenate `chunks` along the layer axis."""
        return cls(torch.cat([chunk.difference for chunk in chunks]), torch.cat([chunk.mean for chunk in chunks]))
