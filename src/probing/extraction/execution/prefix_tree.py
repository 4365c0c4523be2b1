"""The prefix tree, which lets a causal model compute a prefix that several prompts share only once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from probing.runtime.devices import move_to_device
from probing.tokenization.items import ExtractionItem
from probing.tokenization.sequences import get_common_prefix_length


def get_tile_size(depth: int) -> int:
    """Return the number of nodes per attention tile for a tree of the given depth.

    Larger tiles gather each ancestor's key less often. Smaller tiles compute fewer scores for non-ancestor nodes.
    """
    return 32 if depth <= 160 else 128


@dataclass(frozen=True)
class PrefixTree:
    """A trie of token IDs, with its nodes in depth-first order.

    Node `j` is node `i` or an ancestor of it if `j <= i < ends[j]`. A branch can also be appended outside that order.
    Its nodes then have an anchor, and additionally attend to the anchor and the anchor's ancestors.
    """

    tokens: Tensor  # [nodes]: token IDs
    depths: Tensor  # [nodes]: position IDs
    ends: Tensor  # [nodes]: the exclusive end index of each node's subtree
    output_nodes: list[list[int]]  # for each item, the nodes whose activations are extracted
    tile_size: int  # a divisor of the node count
    anchors: Tensor | None = None  # [nodes]: -1 for a node without an anchor

    def build_mask(self, queries: Tensor, keys: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the additive attention mask `[..., queries, keys]` for the given node indices.

        The mask is additive because eager attention would misinterpret a boolean mask.
        """
        is_masked = ~self._can_attend(queries[..., :, None], keys[..., None, :])
        return torch.zeros_like(is_masked, dtype=dtype).masked_fill_(is_masked, torch.finfo(dtype).min)

    def get_tile_keys(self) -> Tensor:
        """Return the node indices `[tiles, keys]` to which each tile can attend, padded with masked nodes.

        A tile attends to its own nodes, the ancestors of its first node, and its nodes' anchors with their ancestors.
        """
        nodes = torch.arange(len(self.tokens))
        tile_starts = nodes[:: self.tile_size, None]
        is_visible = (nodes < tile_starts + self.tile_size) & (self.ends > tile_starts)
        if self.anchors is not None:
            anchors, candidates = self.anchors.view(-1, self.tile_size, 1), nodes[: self.anchors.max() + 1]
            is_visible[:, candidates] |= ((candidates <= anchors) & (anchors < self.ends[candidates])).any(1)
        key_count = -(-int(is_visible.sum(1).max()) // 8) * 8  # attention kernels require a multiple of 8
        return is_visible.argsort(dim=1, descending=True, stable=True)[:, :key_count]

    def to(self, device: torch.device) -> "PrefixTree":
        """Return a copy in which the tensors that `build_mask` uses, `ends` and `anchors`, are on `device`."""
        anchors = None if self.anchors is None else move_to_device(self.anchors, device)
        return replace(self, ends=move_to_device(self.ends, device), anchors=anchors)

    def _can_attend(self, queries: Tensor, keys: Tensor) -> Tensor:
        ends = self.ends[keys]
        is_ancestor = (keys <= queries) & (queries < ends)
        if self.anchors is None:
            return is_ancestor
        anchors = self.anchors[queries]
        return is_ancestor | ((keys <= anchors) & (anchors < ends))


def build_tree(items: Sequence[ExtractionItem]) -> PrefixTree:
    """Build the prefix tree of `items`. Any order is correct, and lexicographic order shares the most nodes."""
    tokens: list[int] = []
    depths: list[int] = []
    ends: dict[int, int] = {}
    path: list[int] = []  # the nodes of the previous item
    previous_ids: Sequence[int] = ()
    output_nodes = []
    for ids, token_indices in items:
        prefix_length = get_common_prefix_length(previous_ids, ids)
        ends.update(dict.fromkeys(path[prefix_length:], len(tokens)))
        path[prefix_length:] = range(len(tokens), len(tokens) + len(ids) - prefix_length)
        tokens += ids[prefix_length:]
        depths += range(prefix_length, len(ids))
        output_nodes.append([path[index] for index in token_indices])
        previous_ids = ids
    ends.update(dict.fromkeys(path, len(tokens)))

    tile_size = get_tile_size(max(depths))
    padding_count = -len(tokens) % tile_size  # padding nodes are childless roots, to which no other node attends
    return PrefixTree(
        tokens=torch.tensor(tokens + tokens[:1] * padding_count),
        depths=torch.tensor(depths + [0] * padding_count),
        ends=torch.tensor([ends.get(node, node + 1) for node in range(len(tokens) + padding_count)]),
        output_nodes=output_nodes,
        tile_size=tile_size,
    )
