"""A stack of one matrix per layer, stored in the layout that the device multiplies fastest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from more_itertools import consecutive_groups
from torch import Tensor

from probing.runtime.matmul import apply_onednn_linear, is_onednn_faster, pack_onednn_weight, supports_onednn

# With fewer elements per matrix, packing and one call per layer cost more time than oneDNN saves.
_MIN_PACKED_ELEMENT_COUNT = 2**22


class MatrixStack(Protocol):
    """Matrices of shape [layers, rows, columns]."""

    def multiply_left(self, left: Tensor) -> Tensor:
        """Return `left @ matrix`, which maps [layers, batch, rows] to [layers, batch, columns]."""

    def multiply_transposed(self, left: Tensor) -> Tensor:
        """Return `left @ matrix.mT`, which maps [layers, batch, columns] to [layers, batch, rows]."""

    def select_layers(self, layers: Tensor) -> "MatrixStack":
        """Return the matrices at the indices `layers`, without copying them."""

    def to_dense(self) -> Tensor:
        """Return the matrices as one tensor."""


def create_matrix_stack(matrices: Tensor) -> MatrixStack:
    """Wrap matrices [layers, rows, columns], packing them for oneDNN where that is faster."""
    if matrices[0].numel() < _MIN_PACKED_ELEMENT_COUNT or not supports_onednn(matrices):
        return _DenseStack(matrices, list(range(len(matrices))))
    return _pack_matrices(matrices)


def split_matrix_stack(stack: MatrixStack) -> list[MatrixStack]:
    """Return a stack for each matrix, for products with many probes, which repay packing for AVX-512 at any size."""
    if isinstance(stack, _PackedStack):
        return [_PackedStack([pair]) for pair in stack.pairs]
    matrices = stack.to_dense()
    return list(map(_pack_matrices if is_onednn_faster(matrices) else create_matrix_stack, matrices.split(1)))


def _pack_matrices(matrices: Tensor) -> MatrixStack:
    return _PackedStack([(pack_onednn_weight(matrix), pack_onednn_weight(matrix.T)) for matrix in matrices])


@dataclass(frozen=True)
class _DenseStack:
    """A stack that uses one batched product per range of consecutive layers, so dropping a layer copies nothing."""

    matrices: Tensor
    layers: list[int]  # The selected indices of `matrices`.

    def multiply_left(self, left: Tensor) -> Tensor:
        return self._map_layer_ranges(torch.matmul, left)

    def multiply_transposed(self, left: Tensor) -> Tensor:
        if left.is_cpu and left.shape[1] <= 6:  # MKL is faster with the thin matrix on the right.
            return self._map_layer_ranges(lambda chunk, matrices: (matrices @ chunk.mT).mT, left).contiguous()
        return self._map_layer_ranges(lambda chunk, matrices: chunk @ matrices.mT, left)

    def select_layers(self, layers: Tensor) -> MatrixStack:
        return _DenseStack(self.matrices, [self.layers[layer] for layer in layers.tolist()])

    def to_dense(self) -> Tensor:
        return self.matrices if len(self.layers) == len(self.matrices) else self.matrices[self.layers]

    def _map_layer_ranges(self, multiply: Callable[[Tensor, Tensor], Tensor], left: Tensor) -> Tensor:
        views = [self.matrices[group[0] : group[-1] + 1] for group in map(list, consecutive_groups(self.layers))]
        products = list(map(multiply, left.split([len(view) for view in views]), views))
        return products[0] if len(views) == 1 else torch.cat(products)


@dataclass(frozen=True)
class _PackedStack:
    """A stack that is packed for oneDNN, which multiplies one matrix per call."""

    pairs: list[tuple[Tensor, Tensor]]  # Each layer's matrix and its transpose.

    def multiply_left(self, left: Tensor) -> Tensor:
        return torch.stack([apply_onednn_linear(inputs, pair[1]) for inputs, pair in zip(left, self.pairs)])

    def multiply_transposed(self, left: Tensor) -> Tensor:
        left = left.contiguous()
        return torch.stack([apply_onednn_linear(inputs, pair[0]) for inputs, pair in zip(left, self.pairs)])

    def select_layers(self, layers: Tensor) -> MatrixStack:
        return _PackedStack([self.pairs[layer] for layer in layers.tolist()])

    def to_dense(self) -> Tensor:
        return torch.stack([matrix.to_dense() for matrix, _ in self.pairs])
