"""A single forward pass of the frozen model, as a prefix tree or as a plain batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain, groupby
from typing import Any

import torch
from torch import Tensor, nn

from probing.extraction.execution.attention import AttentionMethod, TreeAttention, create_attention
from probing.extraction.execution.kernels import FastKernels
from probing.extraction.execution.prefix_tree import build_tree
from probing.models.execution.last_mlp import restrict_mlp_tokens
from probing.models.execution.prefix_cache import PrefixCache
from probing.models.hooks import HookPoint
from probing.models.wrapper import ModelWrapper
from probing.runtime.devices import move_to_device
from probing.tokenization.items import ExtractionItem


class ModelInputs:
    """One batch as the model receives it, for resident and layer-major execution alike.

    Args:
        kwargs: The model's keyword arguments, including `input_ids` of shape `[batch, tokens]`.
        token_indices: For each item, the indices of its extracted tokens in the flattened input.
        attention: The attention of a prefix tree.
    """

    def __init__(
        self, kwargs: dict[str, Any], token_indices: list[list[int]], attention: TreeAttention | None = None
    ) -> None:
        self.kwargs, self._token_indices, self._attention = kwargs, token_indices, attention
        self.shape: tuple[int, int] = kwargs["input_ids"].shape
        self.pool_tokens = make_token_pooler(token_indices, kwargs["input_ids"].device)

    def disable_pooling(self) -> None:
        """Make `pool_tokens` return the extracted tokens of all items, concatenated, instead of each item's mean."""
        single_tokens = [[index] for index in chain.from_iterable(self._token_indices)]
        self.pool_tokens = make_token_pooler(single_tokens, self.kwargs["input_ids"].device)

    @contextmanager
    def use_kernels(self, last_mlp: nn.Module | None = None) -> Iterator[None]:
        """Enable this batch's attention. `last_mlp`, if set, computes only the extracted tokens."""
        device = self.kwargs["input_ids"].device
        with FastKernels(self._attention), restrict_mlp_tokens(last_mlp, self._token_indices, self.shape, device):
            yield


def prepare_tree(wrapper: ModelWrapper, items: Sequence[ExtractionItem], method: AttentionMethod) -> ModelInputs:
    """Return `items` as a prefix tree. Its nodes form a single sequence, and a node's position ID is its depth."""
    tree, device = build_tree(items), wrapper.device
    attention = create_attention(tree, method, wrapper.backbone.dtype, device)
    kwargs = {
        "input_ids": move_to_device(tree.tokens[None], device),
        "position_ids": move_to_device(tree.depths[None], device),
        "attention_mask": attention.full_mask,
    }
    return ModelInputs(kwargs, tree.output_nodes, attention)


def prepare_batch(
    wrapper: ModelWrapper, items: Sequence[ExtractionItem], prefix_cache: PrefixCache | None = None
) -> ModelInputs:
    """Return `items` as a right-padded batch, which continues from `prefix_cache` if that is set.

    No attention mask is passed, so the prompts may differ in length only if the model is causal.
    """
    start = prefix_cache.length if prefix_cache else 0
    end = max(len(item.ids) for item in items)
    batch_indices: dict[tuple[int, ...], int] = {}  # items with the same prompt share one sequence of the batch
    flat_indices = []
    for ids, prompt_items in groupby(items, lambda item: item.ids):
        offset = batch_indices.setdefault(tuple(ids), len(batch_indices)) * (end - start) - start
        flat_indices += [[offset + index for index in item.token_indices] for item in prompt_items]
    input_ids = torch.tensor([[*ids[start:], *[ids[-1]] * (end - len(ids))] for ids in batch_indices])
    kwargs = prefix_cache.expand_inputs(len(input_ids)) if prefix_cache else {}
    return ModelInputs({"input_ids": move_to_device(input_ids, wrapper.device), **kwargs}, flat_indices)


def run_inputs(
    wrapper: ModelWrapper, hook_points: list[HookPoint], inputs: ModelInputs, last_mlp: nn.Module | None = None
) -> Tensor:
    """Run one forward pass, and return the activations `[hook_points, items, features]`."""
    with inputs.use_kernels(last_mlp):
        return wrapper.run_with_hooks(hook_points, inputs.pool_tokens, **inputs.kwargs)


def run_tree(
    wrapper: ModelWrapper,
    hook_points: list[HookPoint],
    items: Sequence[ExtractionItem],
    method: AttentionMethod = AttentionMethod.DENSE_MASK,
) -> Tensor:
    """Return the activations `[hook_points, items, features]` from a prefix tree."""
    return run_inputs(wrapper, hook_points, prepare_tree(wrapper, items, method))


def run_batch(wrapper: ModelWrapper, hook_points: list[HookPoint], items: Sequence[ExtractionItem]) -> Tensor:
    """Return the activations `[hook_points, items, features]` from a plain batch."""
    return run_inputs(wrapper, hook_points, prepare_batch(wrapper, items))


def make_token_pooler(token_indices: list[list[int]], device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return a function that maps `[tokens, features]` to `[rows, features]` without synchronizing the device.

    Row `i` of its result is the mean over the tokens in `token_indices[i]`.
    """
    indices = move_to_device(torch.tensor(list(chain.from_iterable(token_indices))), device)
    if len(indices) == len(token_indices):
        return lambda hidden_states: hidden_states.index_select(0, indices.to(hidden_states.device))
    offsets = move_to_device(torch.tensor([0, *accumulate(map(len, token_indices[:-1]))]), device)

    def average_tokens(hidden_states: Tensor) -> Tensor:
        means = nn.functional.embedding_bag(
            indices.to(hidden_states.device), hidden_states.float(), offsets.to(hidden_states.device)
        )
        return means.to(hidden_states.dtype)

    return average_tokens
