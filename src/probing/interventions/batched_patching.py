"""Forward passes that apply many additive interventions at once.

An intervention affects neither earlier tokens nor lower blocks, so it can be computed as a branch of the prefix tree.
A branch duplicates its prompt's nodes from the patched token onward. Branches are stored after the unpatched nodes,
sorted by layer, so each block processes only the active nodes: the unpatched ones and the branches of lower layers.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from probing.extraction.execution.attention import TiledAttention
from probing.extraction.execution.equivalence import (
    CHECK_ROW_LENGTH,
    MIN_UNRELATED_ROWS,
    UNSUPPORTED_INPUT_ERRORS,
    are_close,
    get_rounding_tolerance,
)
from probing.extraction.execution.forward import make_token_pooler, run_batch
from probing.extraction.execution.kernels import FastKernels
from probing.extraction.execution.prefix_tree import PrefixTree, build_tree
from probing.models.hooks import HookPoint
from probing.models.wrapper import ModelWrapper
from probing.runtime.devices import move_to_device
from probing.runtime.memory import is_out_of_memory
from probing.tokenization.items import ExtractionItem


class AdditiveIntervention(NamedTuple):
    """The location at which a steering vector is added: one block's output at one token of a prompt."""

    ids: Sequence[int]  # The prompt's token IDs.
    token_index: int  # An index into `ids`.
    layer: int


def run_patched_batch(
    wrapper: ModelWrapper, interventions: Sequence[AdditiveIntervention], steering_vectors: Tensor
) -> Tensor:
    """Run one batch row per intervention, and return the LM head's input at each prompt's last token.

    All prompts must have the same length. `steering_vectors` and the result are [interventions, features].
    """
    length, device = len(interventions[0].ids), wrapper.device

    def add_vectors(rows: list[int], hidden_states: Tensor) -> Tensor:
        flat_indices = [row * length + interventions[row].token_index for row in rows]
        patched = hidden_states.flatten(0, -2).index_add(
            0, torch.tensor(flat_indices, device=hidden_states.device), steering_vectors[rows].to(hidden_states)
        )
        return patched.view(hidden_states.shape)

    with ExitStack() as hooks, FastKernels(None):
        for layer in {intervention.layer for intervention in interventions}:
            rows = [row for row, intervention in enumerate(interventions) if intervention.layer == layer]
            hooks.enter_context(wrapper.register_editor(HookPoint(wrapper.blocks[layer]), partial(add_vectors, rows)))
        last_token_pooler = make_token_pooler([[(row + 1) * length - 1] for row in range(len(interventions))], device)
        input_ids = move_to_device(torch.tensor([list(intervention.ids) for intervention in interventions]), device)
        return wrapper.run_with_hooks([wrapper.get_lm_head_input()], last_token_pooler, input_ids=input_ids)[0]


def run_patched_tree(
    wrapper: ModelWrapper, interventions: Sequence[AdditiveIntervention], steering_vectors: Tensor
) -> Tensor:
    """Compute the result of `run_patched_batch` with a single prefix tree. The prompts may differ in length."""
    layout = build_patched_tree(interventions, len(wrapper.blocks))
    patched_nodes, sorted_vectors = (
        move_to_device(tensor, wrapper.device)
        for tensor in (layout.patched_nodes, steering_vectors[layout.intervention_order])
    )

    def add_vectors(layer: int, hidden_states: Tensor) -> None:
        layer_slice = slice(*layout.intervention_offsets[layer : layer + 2])
        hidden_states.index_add_(
            0, patched_nodes[layer_slice].to(hidden_states.device), sorted_vectors[layer_slice].to(hidden_states)
        )

    return run_tree_layout(wrapper, layout, add_vectors, layout.tree.output_nodes)


def run_tree_layout(
    wrapper: ModelWrapper,
    layout: "PatchedTreeLayout",
    patch_branches: Callable[[int, Tensor], None],
    output_nodes: list[list[int]],
) -> Tensor:
    """Run the tree of `layout`, and return the LM head's input at `output_nodes`.

    `patch_branches(layer, hidden_states)` edits a block's output, [nodes, features], in place. It is called when the
    branches of that layer have been initialized from their source nodes.
    """
    tree, node_count, device = layout.tree, len(layout.tree.tokens), wrapper.device
    full_attention = TiledAttention(tree, wrapper.backbone.dtype, device)
    kernels, source_nodes = FastKernels(full_attention), move_to_device(layout.source_nodes, device)
    inactive_states: list[Tensor] = []

    def slice_block_inputs(layer: int, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Restrict each per-node argument of a block to the active nodes, rounded up to a multiple of the tile size."""
        active_count = layout.node_offsets[layer] + -layout.node_offsets[layer] % tree.tile_size
        attention = kernels.attention = full_attention.slice_nodes(active_count)
        inactive_states.append((*args, *kwargs.values())[0][:, active_count:])

        def slice_tensor(tensor: Tensor) -> Tensor:
            if tensor is full_attention.full_mask:
                return attention.full_mask
            if tensor.shape == full_attention.full_mask.shape:
                return tensor[..., :active_count, :active_count]
            if node_count in tensor.shape:
                return tensor.narrow(tensor.shape.index(node_count), 0, active_count)
            return tensor

        return tree_map_only(Tensor, slice_tensor, (args, kwargs))

    def start_branches(layer: int, output: Tensor) -> Tensor:
        """Initialize the branches of `layer` from their source nodes, and patch them."""
        hidden_states = torch.cat([output, inactive_states.pop().to(output)], dim=1)
        node_slice = slice(*layout.node_offsets[layer : layer + 2])
        hidden_states[0, node_slice] = hidden_states[0, source_nodes[node_slice].to(hidden_states.device)]
        patch_branches(layer, hidden_states[0])
        return hidden_states

    inputs = {
        "input_ids": move_to_device(tree.tokens[None], device),
        "position_ids": move_to_device(tree.depths[None], device),
    }
    with ExitStack() as hooks, kernels:
        for layer, block in enumerate(wrapper.blocks):
            hooks.enter_context(block.register_forward_pre_hook(partial(slice_block_inputs, layer), with_kwargs=True))
            hooks.enter_context(HookPoint(block).register_editor(partial(start_branches, layer)))
        return wrapper.run_with_hooks(
            [wrapper.get_lm_head_input()],
            make_token_pooler(output_nodes, device),
            attention_mask=full_attention.full_mask,
            **inputs,
        )[0]


@dataclass(frozen=True)
class PatchedTreeLayout:
    """A prefix tree with one branch per intervention, and the indices that the hooks need to start each branch."""

    tree: PrefixTree  # Its output nodes are the last nodes of the branches, in the original order of the interventions.
    source_nodes: Tensor  # For each node, the unpatched node that it is initialized from.
    intervention_order: list[int]  # The indices that sort the interventions by layer.
    patched_nodes: Tensor  # For each sorted intervention, the node that receives its steering vector.
    # Entries `layer` and `layer + 1` delimit the branch nodes, and the sorted interventions, of a layer.
    node_offsets: list[int]
    intervention_offsets: list[int]


def build_patched_tree(interventions: Sequence[AdditiveIntervention], layer_count: int) -> PatchedTreeLayout:
    """Lay out one branch per intervention. A branch's nodes are consecutive, and end at its prompt's last token."""
    prompts = [(ids, len(list(group))) for ids, group in groupby(interventions, lambda intervention: intervention.ids)]
    base_tree = build_tree([ExtractionItem(ids, range(len(ids))) for ids, _ in prompts])
    paths = [path for path, (_, count) in zip(base_tree.output_nodes, prompts) for _ in range(count)]
    source_nodes = list(range(len(base_tree.tokens)))
    subtree_ends, anchors = base_tree.ends.tolist(), [-1] * len(base_tree.tokens)

    indices_by_layer: list[list[int]] = [[] for _ in range(layer_count)]
    for index, intervention in enumerate(interventions):
        indices_by_layer[intervention.layer].append(index)
    output_nodes, patched_nodes = [[0]] * len(interventions), list[int]()
    node_offsets, intervention_offsets = [len(source_nodes)], [0]
    for indices in indices_by_layer:
        for index in indices:
            path, token_index = paths[index], interventions[index].token_index
            branch_length = len(path) - token_index
            patched_nodes.append(len(source_nodes))
            source_nodes += path[token_index:]
            subtree_ends += [len(source_nodes)] * branch_length
            anchors += [path[token_index - 1] if token_index else -1] * branch_length
            output_nodes[index] = [len(source_nodes) - 1]
        node_offsets.append(len(source_nodes))
        intervention_offsets.append(len(patched_nodes))

    # Pad to a multiple of the tile size with isolated root nodes, which no other node attends to.
    padding_nodes = range(len(source_nodes), len(source_nodes) + -len(source_nodes) % base_tree.tile_size)
    padded_sources = torch.tensor(source_nodes + [0] * len(padding_nodes))
    tree = PrefixTree(
        base_tree.tokens[padded_sources],
        base_tree.depths[padded_sources],
        torch.tensor(subtree_ends + [node + 1 for node in padding_nodes]),
        output_nodes,
        base_tree.tile_size,
        torch.tensor(anchors + [-1] * len(padding_nodes)),
    )
    intervention_order = [index for indices in indices_by_layer for index in indices]
    return PatchedTreeLayout(
        tree, padded_sources, intervention_order, torch.tensor(patched_nodes), node_offsets, intervention_offsets
    )


def supports_patched_tree(wrapper: ModelWrapper) -> bool:
    """Return whether `run_patched_tree` matches `run_patched_batch` for a model that supports prefix trees.

    The model's blocks must also be stateless, and accept fewer nodes than its `forward` passes to them.
    """
    ids, last_layer = wrapper.make_dummy_input_ids(2 * CHECK_ROW_LENGTH).tolist(), len(wrapper.blocks) - 1
    middle_hook_point = HookPoint(wrapper.blocks[last_layer // 2])
    hidden_norm = (
        run_batch(wrapper, [middle_hook_point], [ExtractionItem(ids, [CHECK_ROW_LENGTH])]).float().norm().item()
    )
    compared_interventions = [
        AdditiveIntervention(ids, 2 * CHECK_ROW_LENGTH - 3, 0),
        AdditiveIntervention(ids, 2 * CHECK_ROW_LENGTH - 3, last_layer // 2),
        AdditiveIntervention(ids, 2 * CHECK_ROW_LENGTH - 1, last_layer),
    ]
    # Long branches at the last layer ensure that the blocks have inactive nodes to skip.
    interventions = compared_interventions + [AdditiveIntervention(ids, 1, last_layer)] * MIN_UNRELATED_ROWS
    steering_vectors = torch.randn(len(interventions), wrapper.hidden_size, generator=torch.Generator().manual_seed(0))
    steering_vectors *= hidden_norm / wrapper.hidden_size**0.5 / 2
    try:
        actual = run_patched_tree(wrapper, interventions, steering_vectors)[: len(compared_interventions)]
    except UNSUPPORTED_INPUT_ERRORS as error:
        if is_out_of_memory(error):
            raise
        return False
    expected = run_patched_batch(wrapper, compared_interventions, steering_vectors)
    # The tolerance allows for rounding error that accumulates over all blocks. An incorrect patch would cause a much
    # larger error, on the order of the steering vector's norm.
    return are_close(actual, expected, max(1e-3, 4 * get_rounding_tolerance(wrapper)))
