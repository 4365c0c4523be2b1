"""Assignment of prompts to batches, each of which runs as a prefix tree or as a plain batch."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from probing.extraction.execution.equivalence import ModelCapabilities
from probing.extraction.execution.prefix_tree import get_tile_size
from probing.models.wrapper import ModelWrapper
from probing.tokenization.items import ExtractionItem
from probing.tokenization.sequences import get_common_prefix_length

_MAX_PADDING_FRACTION = 0.1  # relative to a prompt's length
_CACHED_TOKEN_COST = 0.25  # each row has its own copy of a cached prefix, which takes memory but no computation
_MIN_PREFIX_FRACTION = 0.1  # a cached prefix must save this fraction of the tokens to repay those copies


class Batch(NamedTuple):
    """The indices of the inputs to one forward pass, and whether they run as a prefix tree."""

    is_tree: bool
    indices: list[int]


def group_by_prompt(items: Sequence[ExtractionItem]) -> tuple[list[ExtractionItem], list[list[int]]]:
    """Group the items that have the same token IDs.

    Returns:
        For each group, the item whose last extracted token is latest, and the indices of all its items.
    """
    indices_by_prompt: dict[bytes, list[int]] = {}
    for index, item in enumerate(items):
        indices_by_prompt.setdefault(item.prompt_key, []).append(index)
    groups = list(indices_by_prompt.values())
    prompts = [max((items[index] for index in group), key=lambda item: item.token_indices[-1]) for group in groups]
    return prompts, groups


def estimate_tree_size(
    prompts: Sequence[ExtractionItem], max_length: int, token_budget: int, hidden_size: int
) -> tuple[int, int]:
    """Return upper bounds on a prefix tree's node count and depth, or zeros if plain batches are cheaper.

    Prompts longer than `max_length` or `token_budget` are excluded. A prompt that fills a batch shares no prefix, and
    its tree's mask would be quadratic in its length.
    """
    eligible_prompts = [prompt for prompt in prompts if len(prompt.ids) <= min(max_length, token_budget)]
    if len(eligible_prompts) < 2 or not is_tree_cheaper(eligible_prompts, hidden_size):
        return 0, 0
    depth = max(len(prompt.ids) for prompt in eligible_prompts)
    node_count = min(token_budget, sum(len(prompt.ids) for prompt in eligible_prompts))
    return node_count + -node_count % get_tile_size(depth), depth


def is_tree_cheaper(prompts: Sequence[ExtractionItem], hidden_size: int) -> bool:
    """Return whether the tokens that a prefix tree saves outweigh its higher attention cost.

    The unit of cost is one token's pass through the linear layers.
    """
    # A key costs about 4 * hidden_size FLOPs at a third of the throughput. A token costs 24 * hidden_size**2 FLOPs.
    key_cost = 1 / (2 * hidden_size)
    sorted_ids = sorted(prompt.trim_suffix().ids for prompt in prompts)  # type: ignore[type-var]
    tree_cost = sum(
        (len(ids) - get_common_prefix_length(previous, ids)) * (1 + key_cost * (len(ids) + get_tile_size(len(ids))))
        for previous, ids in pairwise([(), *sorted_ids])
    )
    batch_cost = sum(len(ids) * (1 + _MAX_PADDING_FRACTION / 2 + key_cost * len(ids) / 2) for ids in sorted_ids)
    return tree_cost < batch_cost


def schedule_batches(
    prompts: Sequence[ExtractionItem], indices: Sequence[int], capabilities: ModelCapabilities, token_budget: int
) -> list[Batch]:
    """Assign the prompts at `indices` to batches of at most `token_budget` tokens. A longer prompt runs alone.

    Batches are filled greedily in sorted order, so a resumed run assigns the remaining prompts to the same batches.
    """
    if not capabilities.supports_batching:
        return [Batch(False, [index]) for index in indices]
    ids = {index: trim_unused_suffix(prompts[index], capabilities).ids for index in indices}

    def count_new_nodes(members: list[int], index: int) -> float:
        return len(ids[index]) - (get_common_prefix_length(ids[members[-1]], ids[index]) if members else 0)

    def count_padded_tokens(members: list[int], index: int) -> float:
        if members and ids[members[-1]] == ids[index]:  # distinct prompts can be equal after trimming
            return 0
        first = members[0] if members else index
        batch_length, length = len(ids[first]), len(ids[index])
        cached_length = len(capabilities.cached_prefix) * capabilities.uses_cached_prefix(prompts[first])
        max_padding = _MAX_PADDING_FRACTION * (length - cached_length)
        can_pad = batch_length <= min(capabilities.max_padded_length, length + max_padding)
        cost = batch_length - (1 - _CACHED_TOKEN_COST) * cached_length
        return cost if can_pad or batch_length == length else float("inf")

    tree_indices = [index for index in indices if len(prompts[index].ids) <= capabilities.max_tree_length]
    plain_indices = [index for index in indices if len(prompts[index].ids) > capabilities.max_tree_length]
    tree_indices.sort(key=lambda index: (ids[index], index))
    plain_indices.sort(key=lambda index: (-len(ids[index]), ids[index]))
    plain_batches = [
        Batch(False, members) for members in pack_batches(plain_indices, count_padded_tokens, token_budget)
    ]
    tree_batches = [Batch(True, members) for members in pack_batches(tree_indices, count_new_nodes, token_budget)]
    return plain_batches + tree_batches


def count_batch_tokens(token_ids: Sequence[Sequence[int]], is_tree: bool) -> int:
    """Return the number of tokens that a batch computes: the nodes of a tree, or all tokens including padding."""
    if not is_tree:
        return len(token_ids) * max(map(len, token_ids))
    return sum(len(ids) - get_common_prefix_length(previous, ids) for previous, ids in pairwise([(), *token_ids]))


def has_short_branches(prompts: Sequence[ExtractionItem]) -> bool:
    """Return whether a tile spans several branches on average, so that tiles gather fewer keys than branches do."""
    token_ids = sorted(prompt.trim_suffix().ids for prompt in prompts)  # type: ignore[type-var]
    return count_batch_tokens(token_ids, is_tree=True) < get_tile_size(0) * len(prompts) / 2


def find_reusable_prefix(
    prompts: Sequence[ExtractionItem], token_indices: Sequence[Sequence[Sequence[int]]], capabilities: ModelCapabilities
) -> Sequence[int]:
    """Return the prefix of all padded prompts that precedes every extracted token, or () if it saves too little."""
    indices = [
        index
        for index, prompt in enumerate(prompts)
        if token_indices[index] and capabilities.max_tree_length < len(prompt.ids) <= capabilities.max_padded_length
    ]
    if len(indices) < 2:
        return ()
    token_ids = [prompts[index].ids for index in indices]
    first_extracted = min(extracted[0] for index in indices for extracted in token_indices[index])
    length = min(first_extracted, get_common_prefix_length(min(token_ids), max(token_ids)))  # type: ignore[type-var]
    return token_ids[0][:length] if length * len(indices) >= _MIN_PREFIX_FRACTION * sum(map(len, token_ids)) else ()


def choose_token_budget(
    wrapper: ModelWrapper, free_bytes: int, max_length: int = 0, has_dense_mask: bool = False
) -> int:
    """Return the default maximum number of tokens per batch, for prompts of at most `max_length` tokens.

    On a CPU, a batch should fit in the processor's cache. On a GPU, it should amortize the kernel launch overhead. A
    dense tree mask is quadratic in the budget, and so needs a smaller one.
    """
    if wrapper.device.type != "cuda":
        return 1024 if max_length <= 256 else 2048  # long prompts would leave a small batch half empty
    # These cover the MLP's intermediate values with a margin, and in a resident pass all layers' activations.
    max_token_count = free_bytes // ((200 if wrapper.stream else 400) * wrapper.hidden_size)
    max_token_count = min(max_token_count, (2**24 if has_dense_mask else 2**26) // wrapper.hidden_size)
    return next((budget for budget in (8192, 4096, 2048, 1024) if budget <= max_token_count), 512)


def trim_unused_suffix(item: ExtractionItem, capabilities: ModelCapabilities) -> ExtractionItem:
    """Remove the tokens after the last extracted one. This is exact at every length at which right padding is exact."""
    return item.trim_suffix() if len(item.ids) <= capabilities.max_padded_length else item


def pack_batches(indices: list[int], get_cost: Callable[[list[int], int], float], budget: float) -> Iterator[list[int]]:
    """Split `indices` greedily into consecutive batches that cost at most `budget` or have a single member.

    `get_cost(members, index)` returns the cost of appending `index` to a batch that contains `members`.
    """
    members: list[int] = []
    total_cost = 0.0
    for index in indices:
        total_cost += get_cost(members, index)
        if members and total_cost > budget:
            yield members
            members, total_cost = [], get_cost([], index)
        members.append(index)
    if members:
        yield members
