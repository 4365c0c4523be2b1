"""The two decoding loops: one on the model's cache that drops finished rows, and `generate` for all other models."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from probing.generation.sequences import SequenceBatch
from probing.models.execution.prefix_cache import PrefixCache, find_cache
from probing.models.wrapper import ModelWrapper


class CachedBatch:
    """The model's cached state for a batch of sequences. Each forward pass returns only the last token's logits.

    A row is the prefix, then padding, then the rest of its prompt, so that all rows end at the same index.
    """

    def __init__(self, wrapper: ModelWrapper, prefix_cache: PrefixCache | None) -> None:
        self._wrapper, self._prefix_cache = wrapper, prefix_cache
        accepts_limit = "logits_to_keep" in inspect.signature(wrapper.model.forward).parameters
        self._options: dict[str, Any] = {"use_cache": True, **({"logits_to_keep": 1} if accepts_limit else {})}
        self._cache_inputs: dict[str, Any] = {}
        self._attention_mask: Tensor | None = None  # [rows, tokens], or None if no row is padded

    def prefill(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Run the tokens of `prompts` that follow the prefix, and return the logits [rows, vocabulary]."""
        start, device = self._prefix_cache.length if self._prefix_cache else 0, self._wrapper.device
        max_length = max(map(len, prompts))
        padding_counts = [max_length - len(ids) for ids in prompts]
        input_ids = [[*[ids[start]] * count, *ids[start:]] for ids, count in zip(prompts, padding_counts)]
        if any(padding_counts):
            indices = torch.arange(max_length) - start
            is_padding = (indices >= 0) & (indices < torch.tensor(padding_counts)[:, None])
            self._attention_mask = (~is_padding).long().to(device)
        if self._prefix_cache:
            self._cache_inputs = self._prefix_cache.expand_inputs(len(prompts))
        return self._run_forward(torch.tensor(input_ids, device=device))

    def decode_step(self, tokens: Tensor) -> Tensor:
        """Append `tokens` [rows], and return the logits [rows, vocabulary]."""
        if self._attention_mask is not None:
            self._attention_mask = torch.nn.functional.pad(self._attention_mask, (0, 1), value=1)
        return self._run_forward(tokens[:, None].to(self._wrapper.device))

    def select_rows(self, indices: list[int]) -> None:
        """Keep only the rows at `indices`. A repeated index copies its row."""
        index_tensor = torch.tensor(indices, device=self._wrapper.device)
        (cache,) = self._cache_inputs.values()
        cache.reorder_cache(index_tensor)
        if self._attention_mask is not None:
            self._attention_mask = self._attention_mask[index_tensor]

    def _run_forward(self, input_ids: Tensor) -> Tensor:
        inputs = self._options | self._cache_inputs
        if self._attention_mask is not None:
            position_ids = (self._attention_mask.cumsum(1) - 1).clamp_min(0)[:, -input_ids.shape[1] :]
            inputs |= {"attention_mask": self._attention_mask, "position_ids": position_ids}
        output = self._wrapper.model(input_ids=input_ids, **inputs)
        self._cache_inputs = dict([find_cache(self._wrapper, output)])
        return output.logits[:, -1]


def decode_with_cache(wrapper: ModelWrapper, sequences: SequenceBatch, prefix_cache: PrefixCache | None) -> None:
    """Finish `sequences`. The samples of a prompt share its prefill, and a finished row leaves the batch."""
    prompt_indices: dict[tuple[int, ...], int] = {}
    cache_rows = [prompt_indices.setdefault(request.prompt_ids, len(prompt_indices)) for request in sequences.requests]
    batch = CachedBatch(wrapper, prefix_cache)
    logits, cache_row_count = batch.prefill(list(prompt_indices))[cache_rows], len(prompt_indices)
    while True:
        tokens, remaining_indices = sequences.append_tokens(logits)
        if not remaining_indices:
            return
        remaining_rows = [cache_rows[index] for index in remaining_indices]
        if remaining_rows != list(range(cache_row_count)):
            batch.select_rows(remaining_rows)
        logits = batch.decode_step(tokens[remaining_indices])
        cache_rows, cache_row_count = list(range(len(logits))), len(logits)


def decode_with_generate(wrapper: ModelWrapper, sequences: SequenceBatch, max_new_tokens: int) -> None:
    """Finish `sequences`, whose prompts must have equal lengths, with the model's `generate` method."""

    def force_next_tokens(_: Tensor, logits: Tensor) -> Tensor:
        active_rows = sequences.active_rows
        scores = torch.zeros_like(logits)
        scores[active_rows, sequences.append_tokens(logits[active_rows])[0]] = 1
        return scores

    def is_finished(input_ids: Tensor, *_: object, **__: object) -> Tensor:
        return torch.full((len(input_ids),), not sequences.active_rows, device=input_ids.device)

    input_ids = torch.tensor([request.prompt_ids for request in sequences.requests], device=wrapper.device)
    config = GenerationConfig(do_sample=False, max_new_tokens=max_new_tokens)
    # `generate` fills each unset option from the checkpoint's config, which may have a repetition penalty or beams.
    original_config, wrapper.model.generation_config = wrapper.model.generation_config, config
    try:
        wrapper.model.generate(
            input_ids=input_ids,
            attention_mask=torch.ones_like(input_ids),
            generation_config=config,
            logits_processor=LogitsProcessorList([force_next_tokens]),
            stopping_criteria=StoppingCriteriaList([is_finished]),
        )
    finally:
        wrapper.model.generation_config = original_config
