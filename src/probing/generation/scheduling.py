"""Assignment of generation requests to batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from probing.extraction.execution.scheduling import choose_token_budget, pack_batches
from probing.generation.equivalence import DecodingCapabilities
from probing.generation.sequences import GenerationRequest
from probing.models.wrapper import ModelWrapper
from probing.tokenization.sequences import get_common_prefix_length

_MAX_PADDING_FRACTION = 0.1  # relative to a prompt's length
_MIN_PREFIX_FRACTION = 0.1  # a cached prefix must save this fraction of the prompts' tokens
_PREFILL_BUDGET_FACTOR = 4  # relative to extraction, because each decoding step reads all weights for one token per row


@dataclass(frozen=True)
class BatchLimits:
    """The upper bounds on the size of a batch."""

    row_count: int
    prefill_token_count: int
    cached_token_count: int

    @classmethod
    def from_model(cls, wrapper: ModelWrapper, free_bytes: int, token_budget: int | None) -> Self:
        """Choose the limits for the device. The cache may use half of `free_bytes`, since each step copies it."""
        bytes_per_token = 2 * len(wrapper.blocks) * wrapper.hidden_size * wrapper.backbone.dtype.itemsize
        return cls(
            row_count=min(token_budget or 256, 256),
            prefill_token_count=token_budget or _PREFILL_BUDGET_FACTOR * choose_token_budget(wrapper, free_bytes),
            cached_token_count=max(1, free_bytes // (2 * bytes_per_token)),
        )


def find_shared_prefix(requests: Sequence[GenerationRequest]) -> Sequence[int]:
    """Return the prefix of all prompts that leaves each at least one token, or () if it saves too little."""
    prompts = {request.prompt_ids for request in requests}
    length = min(get_common_prefix_length(min(prompts), max(prompts)), min(map(len, prompts)) - 1)
    return min(prompts)[:length] if length * (len(prompts) - 1) >= _MIN_PREFIX_FRACTION * sum(map(len, prompts)) else ()


def schedule_requests(
    requests: Sequence[GenerationRequest], capabilities: DecodingCapabilities, limits: BatchLimits, max_new_tokens: int
) -> list[list[int]]:
    """Return the indices of each batch's requests.

    Batches are filled greedily in sorted order, so a resumed run assigns the remaining requests to the same batches.
    """
    indices = sorted(range(len(requests)), key=lambda index: (-len(requests[index].prompt_ids), requests[index]))
    if not capabilities.supports_batching:
        return [[index] for index in indices]

    def get_budget_fraction(members: list[int], index: int) -> float:
        prompt_ids = requests[index].prompt_ids
        batch_length = len(requests[members[0]].prompt_ids) if members else len(prompt_ids)
        # Longer responses take more steps per batch, so avoiding a batch is worth more padding.
        max_padding = _MAX_PADDING_FRACTION * len(prompt_ids) + max_new_tokens if capabilities.supports_padding else 0
        if batch_length - len(prompt_ids) > max_padding:
            return math.inf
        shares_prefill = capabilities.supports_cached_batch and members and requests[members[-1]][0] == prompt_ids
        return max(
            1 / limits.row_count,
            0 if shares_prefill else (batch_length - len(capabilities.cached_prefix)) / limits.prefill_token_count,
            (batch_length + max_new_tokens) / limits.cached_token_count,
        )

    return list(pack_batches(indices, get_budget_fraction, 1))
