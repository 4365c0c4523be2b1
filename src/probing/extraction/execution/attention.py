"""Attention over a prefix tree, in place of `scaled_dot_product_attention` under the tree's mostly empty mask."""

from copy import copy
from enum import Enum, auto
from itertools import accumulate, chain, pairwise
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn

from probing.extraction.execution.prefix_tree import PrefixTree
from probing.runtime.devices import move_to_device


class AttentionMethod(Enum):
    """How the attention of a prefix tree is computed, from the fastest method to the most general one.

    The model passes its mask on to `scaled_dot_product_attention`, where `FastKernels` recognizes it. With the first
    two methods that mask is a NaN placeholder, so a model that reads it fails the equivalence check.
    """

    VARIABLE_LENGTH = auto()
    TILED = auto()
    DENSE_MASK = auto()  # The model receives the real mask, in case it has its own attention implementation.


class TreeAttention(Protocol):
    full_mask: Tensor  # [1, 1, nodes, nodes]: the `attention_mask` to pass to the model

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, **kwargs: Any) -> Tensor:
        """Compute scaled dot-product attention. The inputs and the output are `[1, heads, nodes, head_features]`."""


def create_attention(
    tree: PrefixTree, method: AttentionMethod, dtype: torch.dtype, device: torch.device
) -> TreeAttention:
    if method is AttentionMethod.VARIABLE_LENGTH:
        return VariableLengthAttention(tree, dtype, device)
    return TiledAttention(tree, dtype, device, has_dense_mask=method is AttentionMethod.DENSE_MASK)


def get_candidate_methods(
    dtype: torch.dtype, device: torch.device, has_short_branches: bool = False
) -> list[AttentionMethod]:
    """Return the methods to check, fastest first. FlashAttention requires half precision on a GPU."""
    can_use_flash = device.type == "cuda" and dtype.itemsize == 2 and not has_short_branches
    return [method for method in AttentionMethod if can_use_flash or method is not AttentionMethod.VARIABLE_LENGTH]


class TiledAttention:
    """Attention in which each tile of consecutive nodes is multiplied only with the keys that are visible to it."""

    def __init__(self, tree: PrefixTree, dtype: torch.dtype, device: torch.device, has_dense_mask: bool = True) -> None:
        nodes = torch.arange(len(tree.tokens), device=device)
        self.key_indices = move_to_device(tree.get_tile_keys(), device)  # [tiles, keys]
        tree = tree.to(device)
        self.full_mask = (
            tree.build_mask(nodes, nodes, dtype)[None, None]
            if has_dense_mask
            else _make_mask_placeholder(len(nodes), dtype, device)
        )
        self.tile_mask = tree.build_mask(nodes.view(-1, tree.tile_size), self.key_indices, dtype)[:, None]

    def slice_nodes(self, node_count: int) -> "TiledAttention":
        """Return the attention over the first `node_count` nodes, which must be a multiple of the tile size.

        The result is exact, because no node attends to a later node.
        """
        sliced, tile_count = copy(self), node_count // self.tile_mask.shape[2]
        sliced.key_indices = self.key_indices[:tile_count].clamp_max(node_count - 1)  # later keys are masked padding
        sliced.full_mask = self.full_mask[..., :node_count, :node_count]
        sliced.tile_mask = self.tile_mask[:tile_count]
        return sliced

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, **kwargs: Any) -> Tensor:
        tile_count, key_indices = len(self.key_indices), self.key_indices.flatten()
        key, value = (tensor[0].contiguous().index_select(1, key_indices)[None] for tensor in (key, value))
        query, key, value = (tensor[0].unflatten(1, (tile_count, -1)).transpose(0, 1) for tensor in (query, key, value))
        kwargs["attn_mask"] = self.tile_mask
        output = functional.scaled_dot_product_attention(query, key, value, **kwargs)
        return output.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None]


class VariableLengthAttention:
    """FlashAttention on each branch of the tree, with no mask and no padding.

    A branch is a run of nodes in which each is the child of the previous one. Its keys are the path from the root to
    its last node, and FlashAttention aligns the causal mask with the end of that path.
    """

    def __init__(self, tree: PrefixTree, dtype: torch.dtype, device: torch.device) -> None:
        depths = tree.depths.numpy()
        boundaries = [0, *(np.flatnonzero(np.diff(depths) != 1) + 1).tolist(), len(depths)]
        path: list[int] = []
        paths = []
        for start, end in pairwise(boundaries):
            path = [*path[: depths[start]], *range(start, end)]
            paths.append(path)
        self.full_mask = _make_mask_placeholder(len(depths), dtype, device)
        self._key_indices = move_to_device(torch.from_numpy(np.fromiter(chain.from_iterable(paths), np.int64)), device)
        offsets = torch.tensor([boundaries, [0, *accumulate(map(len, paths))]], dtype=torch.int32)
        self._query_offsets, self._key_offsets = move_to_device(offsets, device)
        self._max_lengths = int(np.diff(boundaries).max()), max(map(len, paths))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, **kwargs: Any) -> Tensor:
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        key, value = (tensor.flatten(1)[self._key_indices].unflatten(1, tensor.shape[1:]) for tensor in (key, value))
        offsets = self._query_offsets, self._key_offsets
        output = varlen_attn(
            query, key, value, *offsets, *self._max_lengths, scale=kwargs.get("scale"), window_size=(-1, 0)
        )
        assert isinstance(output, Tensor)
        return output.transpose(0, 1)[None]


def _make_mask_placeholder(node_count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(1, 1, node_count, node_count)
