"""A view of each layer's features once per target, so that the solver treats a (layer, target) pair as a layer.

Each pair then has its own C, early stopping and convergence, while a layer's matrix is stored and multiplied once.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from probing.probes.optim.features import FeatureMatrix
from probing.probes.optim.matrices import MatrixStack, split_matrix_stack


def repeat_features(features: FeatureMatrix, target_count: int) -> FeatureMatrix:
    """Return features whose index `layer * target_count + target` is that layer's, without copying any per target."""
    layers = [layer for layer in range(len(features.eigenvalues)) for _ in range(target_count)]
    return replace(
        features,
        matrix=_RepeatedStack(split_matrix_stack(features.matrix), layers),
        eigenvectors=_RepeatedStack(split_matrix_stack(features.eigenvectors), layers),
        eigenvalues=features.eigenvalues[layers],
    )


@dataclass(frozen=True)
class _RepeatedStack:
    """A stack in which consecutive elements share a matrix, and therefore one matrix product."""

    single_stacks: list[MatrixStack]  # Each has one matrix.
    layers: list[int]  # Each element's index in `single_stacks`.

    def multiply_left(self, left: Tensor) -> Tensor:
        return self._map_matrices(lambda stack, chunk: stack.multiply_left(chunk), left)

    def multiply_transposed(self, left: Tensor) -> Tensor:
        return self._map_matrices(lambda stack, chunk: stack.multiply_transposed(chunk), left)

    def select_layers(self, layers: Tensor) -> MatrixStack:
        return replace(self, layers=[self.layers[layer] for layer in layers.tolist()])

    def to_dense(self) -> Tensor:
        return torch.cat([self.single_stacks[layer].to_dense() for layer in self.layers])

    def _map_matrices(self, multiply: Callable[[MatrixStack, Tensor], Tensor], left: Tensor) -> Tensor:
        layers, sizes = zip(*((layer, len(list(repeats)) * left.shape[1]) for layer, repeats in groupby(self.layers)))
        chunks = left.flatten(0, 1)[None].split(sizes, 1)
        products = [multiply(self.single_stacks[layer], chunk) for layer, chunk in zip(layers, chunks)]
        return torch.cat(products, 1)[0].unflatten(0, left.shape[:2])
