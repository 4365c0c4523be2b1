"""Equivalence checks that determine which optimizations are exact for a model.

Each check runs on dummy tokens. A comparison with an unoptimized forward pass must tolerate rounding error, and in half
precision that tolerance can hide a small information leak between rows. Leaks are therefore detected by comparing two
forward passes of the same shape, which have the same rounding error and must be equal.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from itertools import cycle, islice

import torch
from torch import Tensor, nn

from probing.extraction.execution.attention import AttentionMethod, get_candidate_methods
from probing.extraction.execution.forward import prepare_batch, prepare_tree, run_batch, run_inputs, run_tree
from probing.extraction.execution.layer_major import LayerMajorPass
from probing.extraction.execution.prefix_tree import get_tile_size
from probing.models.execution.block_calls import trace_block_outputs
from probing.models.execution.fusion import FusedModules
from probing.models.execution.last_mlp import find_dense_mlp
from probing.models.execution.prefix_cache import PrefixCache
from probing.models.hooks import HookPoint
from probing.models.wrapper import ModelWrapper, get_full_attention_length
from probing.runtime.memory import is_out_of_memory
from probing.tokenization.items import ExtractionItem

# This relative error exceeds float32 rounding error, but is less than a change in one half-precision value.
_EQUALITY_TOLERANCE = 1e-5
CHECK_ROW_LENGTH = 5  # in tokens
MIN_UNRELATED_ROWS = 16
# The exceptions that a model can raise for an input that it does not support, such as a tree attention mask.
UNSUPPORTED_INPUT_ERRORS = (RuntimeError, ValueError, TypeError, IndexError, AttributeError)


@dataclass(frozen=True)
class ModelCapabilities:
    """The optimizations that leave a model's activations unchanged."""

    max_tree_length: int = 0  # the maximum token count of a prompt in a prefix tree; 0 disables trees
    max_padded_length: int = 0  # the maximum token count of a right-padded batch; 0 disables padding
    supports_batching: bool = False
    attention_method: AttentionMethod = AttentionMethod.DENSE_MASK
    supports_fusion: bool = False
    supports_layer_major: bool = False
    cached_prefix: Sequence[int] = ()  # the token IDs whose cached state plain batches continue from

    def uses_cached_prefix(self, prompt: ExtractionItem) -> bool:
        return bool(self.cached_prefix) and self.max_tree_length < len(prompt.ids) <= self.max_padded_length


def detect_capabilities(
    wrapper: ModelWrapper,
    node_count: int,
    depth: int,
    has_short_branches: bool = False,
    max_dense_node_count: int | None = None,
) -> ModelCapabilities:
    """Run the equivalence checks, and return the optimizations that pass.

    Args:
        wrapper: The model, in evaluation mode.
        node_count: The node count of the largest prefix tree that will run, or 0 to skip the check of trees.
        depth: The token count of the longest prompt in a prefix tree.
        has_short_branches: Whether the prompts share most of their tokens, which makes tiles the faster attention.
        max_dense_node_count: A lower limit for trees that need a dense mask, whose size is quadratic.
    """
    if wrapper.has_batch_dependent_outputs or wrapper.has_user_code() or not _is_batching_exact(wrapper):
        return ModelCapabilities()
    capabilities = ModelCapabilities(supports_batching=True, supports_fusion=_is_fusion_exact(wrapper))
    if not is_causal(wrapper):
        return capabilities
    capabilities = replace(capabilities, max_padded_length=get_full_attention_length(wrapper.model.config))
    if not node_count or not wrapper.accepts_position_ids:
        return capabilities
    for method in get_candidate_methods(wrapper.backbone.dtype, wrapper.device, has_short_branches):
        if method is AttentionMethod.DENSE_MASK and max_dense_node_count:
            node_count, depth = (
                min(node_count, max_dense_node_count + get_tile_size(depth)),
                min(depth, max_dense_node_count),
            )
        if _is_tree_exact(wrapper, node_count, depth, method):
            return replace(capabilities, max_tree_length=depth, attention_method=method)
    return capabilities


def fail_on_unsupported_input[**Parameters](check: Callable[Parameters, bool]) -> Callable[Parameters, bool]:
    """Make `check` return False if the model raises an error other than running out of memory."""

    @wraps(check)
    def run_check(*args: Parameters.args, **kwargs: Parameters.kwargs) -> bool:
        try:
            return check(*args, **kwargs)
        except UNSUPPORTED_INPUT_ERRORS as error:
            if is_out_of_memory(error):
                raise
            return False

    return run_check


@fail_on_unsupported_input
def is_layer_major_exact(wrapper: ModelWrapper, capabilities: ModelCapabilities) -> bool:
    """Return whether interleaving the blocks of two batches gives the activations of separate forward passes."""
    items, hook_points = _make_check_items(wrapper), _get_representative_hook_points(wrapper)
    batches = [prepare_batch(wrapper, [item]) for item in items]
    if capabilities.max_tree_length:
        batches.append(prepare_tree(wrapper, items, capabilities.attention_method))
    structures, layers = trace_block_outputs(wrapper), wrapper.get_representative_layers()
    layer_major = LayerMajorPass(wrapper, batches, structures, hook_points, layers)  # records every layer's call
    for layer in layers:
        layer_major.run_layer(layer)
    return all(
        are_close(activations, run_inputs(wrapper, hook_points, inputs), _EQUALITY_TOLERANCE)
        for activations, inputs in zip(layer_major.activations, batches)
    )


@fail_on_unsupported_input
def is_prefix_cache_exact(wrapper: ModelWrapper, prefix: Sequence[int]) -> bool:
    """Return whether a batch that continues from the cached state of `prefix` equals one that includes the prefix.

    Recurrent layers have separate code for a single new token, so both cases are checked.
    """
    hook_points, prefix_cache = _get_representative_hook_points(wrapper), PrefixCache(wrapper, prefix)
    max_suffix_length = get_full_attention_length(wrapper.model.config) - len(prefix)
    for length in (1, min(CHECK_ROW_LENGTH, max_suffix_length)):
        suffixes = wrapper.make_dummy_input_ids(2 * length).view(2, -1).tolist()
        items = [ExtractionItem([*prefix, *suffix], range(len(prefix), len(prefix) + length)) for suffix in suffixes]
        activations = run_inputs(wrapper, hook_points, prepare_batch(wrapper, items, prefix_cache))
        if not are_close(activations, run_batch(wrapper, hook_points, items), get_rounding_tolerance(wrapper)):
            return False
    return True


@fail_on_unsupported_input
def _is_fusion_exact(wrapper: ModelWrapper) -> bool:
    fused_modules = FusedModules(wrapper.blocks)
    if not fused_modules:
        return False
    items, hook_points = _make_check_items(wrapper), _get_representative_hook_points(wrapper)
    with fused_modules.replace_modules():
        activations = run_batch(wrapper, hook_points, items)
    return are_close(activations, run_batch(wrapper, hook_points, items), get_rounding_tolerance(wrapper))


def _make_check_items(wrapper: ModelWrapper) -> list[ExtractionItem]:
    prompts = wrapper.make_dummy_input_ids(2 * CHECK_ROW_LENGTH).view(2, -1).tolist()
    return [ExtractionItem(ids, range(1, CHECK_ROW_LENGTH)) for ids in prompts]


def is_causal(wrapper: ModelWrapper) -> bool:
    """Return whether a token's activations are independent of both the values and the number of later tokens."""
    prefix, *suffixes = wrapper.make_dummy_input_ids(3 * CHECK_ROW_LENGTH).view(3, -1).tolist()
    hook_points, prefix_indices = _get_representative_hook_points(wrapper), range(CHECK_ROW_LENGTH)
    items = [ExtractionItem(prefix + suffix, prefix_indices) for suffix in suffixes]
    first, second = run_batch(wrapper, hook_points, items).unbind(1)
    if not are_close(first, second, _EQUALITY_TOLERANCE):
        return False
    if get_full_attention_length(wrapper.model.config) < 2 * CHECK_ROW_LENGTH:
        return True  # prompts of this length are never padded
    without_suffix = run_batch(wrapper, hook_points, [ExtractionItem(prefix, prefix_indices)])[:, 0]
    return are_close(first, without_suffix, get_rounding_tolerance(wrapper))


def find_skippable_mlp(wrapper: ModelWrapper, layer: int) -> nn.Module | None:
    """Return the MLP of block `layer` if a token's block output is unchanged when the MLP skips all other tokens.

    The check runs on the first block of the same type, which needs a shorter forward pass.
    """
    checked_layer = wrapper.find_first_similar_layer(layer)
    mlp = find_dense_mlp(wrapper, layer)
    return mlp if mlp is not None and _is_restricted_mlp_exact(wrapper, checked_layer) else None


@fail_on_unsupported_input
def _is_restricted_mlp_exact(wrapper: ModelWrapper, layer: int) -> bool:
    mlp, hook_points = find_dense_mlp(wrapper, layer), [HookPoint(wrapper.blocks[layer])]
    items = [ExtractionItem(wrapper.make_dummy_input_ids(CHECK_ROW_LENGTH).tolist(), [CHECK_ROW_LENGTH - 2])]
    restricted = run_inputs(wrapper, hook_points, prepare_batch(wrapper, items), mlp)
    return mlp is not None and are_close(
        restricted, run_batch(wrapper, hook_points, items), get_rounding_tolerance(wrapper)
    )


def _is_batching_exact(wrapper: ModelWrapper) -> bool:
    items, hook_points = _make_check_items(wrapper), _get_representative_hook_points(wrapper)
    batched, unbatched = run_batch(wrapper, hook_points, items), run_batch(wrapper, hook_points, items[1:])
    return are_close(batched[:, 1:], unbatched, get_rounding_tolerance(wrapper))


@fail_on_unsupported_input
def _is_tree_exact(wrapper: ModelWrapper, node_count: int, depth: int, method: AttentionMethod) -> bool:
    """Return whether a prefix tree gives the same activations as separate forward passes.

    The test tree is as large and as deep as any real one, because some models use a token's sequence index instead of
    its position ID. A long branch and many unrelated one-token branches separate a short prompt's first token from its
    remaining tokens.
    """
    hook_points = _get_representative_hook_points(wrapper)
    root, *dummy_ids = wrapper.make_dummy_input_ids(CHECK_ROW_LENGTH + 2 * MIN_UNRELATED_ROWS).tolist()
    short_ids = [root, *dummy_ids[: CHECK_ROW_LENGTH - 1]][: max(depth, 2)]
    filler_ids = dummy_ids[CHECK_ROW_LENGTH - 1 :]
    long_ids = [root, *islice(cycle(filler_ids[:MIN_UNRELATED_ROWS]), depth - 1)]
    unrelated_count = max(MIN_UNRELATED_ROWS, node_count - len(long_ids) - len(short_ids) + 1)
    unrelated_ids = islice(cycle(filler_ids[MIN_UNRELATED_ROWS:]), unrelated_count)
    unrelated_items = [ExtractionItem([root, token_id], [1]) for token_id in unrelated_ids]
    unrelated_subset = unrelated_items[:MIN_UNRELATED_ROWS]
    long_item = ExtractionItem(long_ids, [len(long_ids) - 1])
    # Every token is extracted, because a short convolution leaks non-ancestor tokens only into the first few.
    short_items = [ExtractionItem(short_ids, [index]) for index in range(1, len(short_ids))]

    activations = run_tree(wrapper, hook_points, [long_item, *unrelated_items, *short_items], method)
    # Reordering the same tokens preserves each expert's load in a mixture of experts, and therefore its rounding.
    original_order, reversed_order = (
        run_tree(wrapper, hook_points, [*preceding_items, *short_items], method)[:, len(unrelated_subset) :]
        for preceding_items in (unrelated_subset, unrelated_subset[::-1])
    )
    long_activations, short_activations = activations[:, :1], activations[:, -len(short_items) :]
    tolerance = get_rounding_tolerance(wrapper)
    return (
        are_close(original_order, reversed_order, _EQUALITY_TOLERANCE)
        and are_close(short_activations, run_batch(wrapper, hook_points, short_items), tolerance)
        and are_close(long_activations, run_batch(wrapper, hook_points, [long_item]), tolerance)
    )


def _get_representative_hook_points(wrapper: ModelWrapper) -> list[HookPoint]:
    return [HookPoint(wrapper.blocks[layer]) for layer in wrapper.get_representative_layers()]


def get_rounding_tolerance(wrapper: ModelWrapper) -> float:
    """Return the relative error that is tolerated between forward passes of different shapes in the model's dtype."""
    return max(_EQUALITY_TOLERANCE, 4 * torch.finfo(wrapper.backbone.dtype).eps)


def are_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Return whether the relative L2 error along the last axis is at most `tolerance` everywhere."""
    errors = (actual.float() - expected.float()).norm(dim=-1)
    return bool((errors <= tolerance * expected.float().norm(dim=-1)).all())
