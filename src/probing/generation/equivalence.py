"""The equivalence check that selects how a model's batches are decoded."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from probing.extraction.execution import equivalence
from probing.extraction.execution.forward import run_batch
from probing.generation.decoding import CachedBatch
from probing.models.execution.prefix_cache import PrefixCache
from probing.models.hooks import HookPoint
from probing.models.wrapper import ModelWrapper, get_full_attention_length, get_text_config
from probing.runtime.errors import ProbingError
from probing.tokenization.items import ExtractionItem

_CHECK_PREFIX_LENGTH = 3
_CHECK_SUFFIX_LENGTH = 7


@dataclass(frozen=True)
class DecodingCapabilities:
    """The optimizations that leave a model's logits unchanged."""

    supports_batching: bool = False
    supports_fusion: bool = False
    supports_cached_batch: bool = False  # if False, `generate` decodes
    supports_padding: bool = False
    cached_prefix: Sequence[int] = ()


def detect_decoding_capabilities(wrapper: ModelWrapper, prefix: Sequence[int], max_length: int) -> DecodingCapabilities:
    """Return the fastest way to decode that passes the check.

    Args:
        wrapper: The model, in evaluation mode.
        prefix: The token IDs with which all prompts start, or () if they are not worth caching.
        max_length: The maximum token count of a prompt with its response.
    """
    forward = equivalence.detect_capabilities(wrapper, node_count=0, depth=0)
    if forward.supports_batching and not forward.max_padded_length:
        raise ProbingError(f"generation requires a causal model, but {type(wrapper.model).__name__} is bidirectional.")
    capabilities = DecodingCapabilities(forward.supports_batching, forward.supports_fusion)
    # RoPE scaling depends on the longest row of a batch, so each row must have the same length at each step.
    if not forward.supports_batching or max_length > _get_max_left_padded_length(wrapper):
        return capabilities
    if max_length > forward.max_padded_length:  # Padding after a prefix would take up part of the sliding window.
        prefix = ()
    for cached_prefix in dict.fromkeys([tuple(prefix), ()]):
        for uses_padding in (True, False)[not wrapper.accepts_position_ids :]:
            if _is_cached_batch_exact(wrapper, bool(cached_prefix), uses_padding):
                return replace(
                    capabilities, supports_cached_batch=True, supports_padding=uses_padding, cached_prefix=cached_prefix
                )
    return capabilities


def _get_max_left_padded_length(wrapper: ModelWrapper) -> int:
    """Return the full attention length without a sliding window, which leading padding does not affect."""
    config = copy.copy(get_text_config(wrapper.model.config))
    vars(config)["sliding_window"] = None
    return get_full_attention_length(config)


@equivalence.fail_on_unsupported_input
def _is_cached_batch_exact(wrapper: ModelWrapper, uses_prefix: bool, uses_padding: bool) -> bool:
    """Return whether a prefill, a selection of rows and a decoding step give the hidden states of plain passes.

    The short prompt has one token after its padding, to which a convolution or a recurrence would leak the most.
    """
    hook_points = [HookPoint(wrapper.blocks[layer]) for layer in wrapper.get_representative_layers()]
    next_id, *dummy_ids = wrapper.make_dummy_input_ids(1 + _CHECK_PREFIX_LENGTH + 2 * _CHECK_SUFFIX_LENGTH).tolist()
    prefix = dummy_ids[: _CHECK_PREFIX_LENGTH * uses_prefix]
    long_suffix = dummy_ids[-_CHECK_SUFFIX_LENGTH:]
    short_suffix = dummy_ids[_CHECK_PREFIX_LENGTH:][: 1 if uses_padding else _CHECK_SUFFIX_LENGTH]
    prompts = [prefix + long_suffix, prefix + short_suffix]

    def record_last_tokens(run_forward: Callable[[], Tensor], shape: tuple[int, int]) -> Tensor:
        with wrapper.record_activations(
            hook_points, lambda states: states.unflatten(0, shape)[:, -1].clone(), shape, stops=False
        ) as activations:
            run_forward()
        return torch.stack([values.to(activations[0].device) for values in activations])

    batch, rows = CachedBatch(wrapper, PrefixCache(wrapper, prefix) if prefix else None), [1, 0, 1]
    prefill_states = record_last_tokens(lambda: batch.prefill(prompts), (len(prompts), _CHECK_SUFFIX_LENGTH))
    batch.select_rows(rows)
    step_states = record_last_tokens(lambda: batch.decode_step(torch.full((len(rows),), next_id)), (len(rows), 1))

    items = [ExtractionItem([*ids, next_id], [len(ids) + offset]) for offset in (-1, 0) for ids in prompts]
    expected_prefill_states, expected_step_states = run_batch(wrapper, hook_points, items).chunk(2, 1)
    return equivalence.are_close(
        torch.cat([prefill_states, step_states], 1),
        torch.cat([expected_prefill_states, expected_step_states[:, rows]], 1),
        equivalence.get_rounding_tolerance(wrapper),
    )
