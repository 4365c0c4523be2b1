"""The forward passes of one extraction: which optimizations apply, how prompts are batched, and in which order."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from more_itertools import divide
from torch import Tensor

from probing.extraction.execution import equivalence
from probing.extraction.execution.attention import AttentionMethod
from probing.extraction.execution.equivalence import ModelCapabilities
from probing.extraction.execution.forward import ModelInputs, prepare_batch, prepare_tree, run_inputs
from probing.extraction.execution.layer_major import LayerMajorPass, get_max_chunk_tokens
from probing.extraction.execution.out_of_memory import detect_with_budget_halving, run_with_batch_halving
from probing.extraction.execution.scheduling import (
    Batch,
    choose_token_budget,
    count_batch_tokens,
    estimate_tree_size,
    find_reusable_prefix,
    has_short_branches,
    pack_batches,
    schedule_batches,
    trim_unused_suffix,
)
from probing.models.execution.block_calls import BlockCalls, trace_block_outputs
from probing.models.execution.fusion import FusedModules
from probing.models.execution.prefix_cache import PrefixCache
from probing.models.hooks import HookPoint
from probing.models.projections import get_input_size
from probing.models.wrapper import ModelWrapper, get_full_attention_length
from probing.runtime.errors import ProbingError
from probing.runtime.memory import is_out_of_memory
from probing.tokenization.items import ExtractionItem

BatchOutput = tuple[list[int], Tensor]  # prompt indices, and their activations [hook_points, items, features]
Step = Callable[[], Iterator[BatchOutput]]

_WORKSPACE_VALUES = 20  # a block's intermediate values per token, in multiples of the hidden size


class BatchExecutor:
    """Runs prompts through a model. Call its methods and its steps inside `wrapper.use_eval_mode()`.

    Args:
        wrapper: The model.
        hook_points: The hook points to record.
        hook_layers: The layer of each hook point, or None if they are outside the blocks.
        prompts: For each distinct prompt, the item whose last extracted token is latest.
        token_indices: For each prompt, the extracted tokens of each item that is requested. It may be empty.
        format_origin: Returns the source row of a prompt index, for error messages.
        averages_tokens: If False, an output has one row per extracted token instead of one per item.
    """

    def __init__(
        self,
        wrapper: ModelWrapper,
        hook_points: list[HookPoint],
        hook_layers: Sequence[int] | None,
        prompts: Sequence[ExtractionItem],
        token_indices: Sequence[Sequence[Sequence[int]]],
        format_origin: Callable[[int], str],
        averages_tokens: bool = True,
    ) -> None:
        self._averages_tokens = averages_tokens
        self._wrapper, self._hook_points, self._hook_layers = wrapper, hook_points, hook_layers
        self._prompts, self._token_indices, self._format_origin = prompts, token_indices, format_origin
        self._last_layer = max(hook_layers) if hook_layers else len(wrapper.blocks) - 1
        self._split_threshold = math.inf  # a batch with at least this many tokens is halved without an attempt

    def detect_capabilities(
        self, token_budget: int | None, free_bytes: int, checks_layer_major: bool = False
    ) -> tuple[ModelCapabilities, int]:
        """Run the equivalence checks. Return their result and the token budget, which is lower if memory ran out.

        Layer-major execution is checked for a streamed model, and with `checks_layer_major` for a resident one.
        """
        wrapper, prompts = self._wrapper, self._prompts
        max_length = max(len(prompt.ids) for prompt in prompts)
        choose_budget = partial(choose_token_budget, wrapper, free_bytes, max_length)
        if len(prompts) == 1:
            return ModelCapabilities(), token_budget or choose_budget()
        tree_limit = get_full_attention_length(wrapper.model.config)
        capabilities, budget = detect_with_budget_halving(
            partial(
                equivalence.detect_capabilities,
                wrapper,
                has_short_branches=has_short_branches(prompts),
                max_dense_node_count=token_budget or choose_budget(has_dense_mask=True),
            ),
            lambda budget: estimate_tree_size(prompts, tree_limit, budget, wrapper.hidden_size),
            token_budget or choose_budget(),
        )
        if capabilities.max_tree_length and capabilities.attention_method is AttentionMethod.DENSE_MASK:
            budget = min(budget, token_budget or choose_budget(has_dense_mask=True))
        if wrapper.stream:
            is_exact = self._hook_layers is not None and equivalence.is_layer_major_exact(wrapper, capabilities)
            return replace(capabilities, supports_layer_major=is_exact), budget
        # Recording the blocks' arguments would run the caller's hooks a second time.
        if (
            checks_layer_major
            and not wrapper.has_user_code()
            and equivalence.is_layer_major_exact(wrapper, capabilities)
        ):
            return replace(capabilities, supports_layer_major=True), budget
        prefix = find_reusable_prefix(prompts, self._token_indices, capabilities)
        if prefix and equivalence.is_prefix_cache_exact(wrapper, prefix):
            capabilities = replace(capabilities, cached_prefix=prefix)
        return capabilities, budget

    def plan_steps(
        self, capabilities: ModelCapabilities, token_budget: int, free_bytes: int, rank_slice: slice
    ) -> list[Step]:
        """Return this rank's steps. A step is one batch, or in layer-major execution one layer of several batches."""
        batches = self._plan_batches(capabilities, token_budget)[rank_slice]
        if not capabilities.supports_layer_major or len(batches) < 2:
            return [partial(self.run_batch, batch) for batch in batches]
        workspace_bytes = (
            _WORKSPACE_VALUES * token_budget * self._wrapper.hidden_size * self._wrapper.backbone.dtype.itemsize
        )
        chunks = self._split_into_chunks(batches, max(1, free_bytes - workspace_bytes))
        return [step for chunk in chunks for step in self._plan_chunk(chunk)]

    def plan_layer_steps(self, capabilities: ModelCapabilities, token_budget: int) -> list[Step]:
        """Return one step per block, which runs all prompts through it and yields only that layer's activations."""
        batches = self._plan_batches(capabilities, token_budget)
        layer_major = self._start_pass(batches)

        def run_layer(layer: int) -> Iterator[BatchOutput]:
            with self._use_fusion():
                for activations, batch in zip(layer_major.iter_layer_outputs(layer), batches):
                    if activations:
                        yield batch.indices, torch.stack(activations)

        return [partial(run_layer, layer) for layer in range(self._last_layer + 1)]

    def run_batch(self, batch: Batch) -> Iterator[BatchOutput]:
        """Run `batch` through all blocks, halving it while it does not fit in memory."""
        return run_with_batch_halving(batch, self._run_forward, self._handle_out_of_memory)

    def _plan_batches(self, capabilities: ModelCapabilities, token_budget: int) -> list[Batch]:
        self._capabilities = capabilities
        self._last_mlp = self._find_last_mlp() if capabilities.supports_batching else None
        indices = [index for index, items in enumerate(self._token_indices) if items]
        return schedule_batches(self._prompts, indices, capabilities, token_budget)

    def _find_last_mlp(self) -> torch.nn.Module | None:
        """Return the MLP of the last extracted layer, if it can be restricted to the extracted tokens.

        The result is None if the MLP's input or neurons are extracted, because that hook would receive fewer tokens.
        """
        mlp = equivalence.find_skippable_mlp(self._wrapper, self._last_layer)
        points = [point for hook_point in self._hook_points for point in (hook_point, hook_point.subtrahend) if point]
        input_modules = {point.module for point in points if point.reads_input}
        return mlp if mlp is not None and input_modules.isdisjoint(mlp.modules()) else None

    @cached_property
    def _prefix_cache(self) -> PrefixCache | None:
        prefix = self._capabilities.cached_prefix
        return PrefixCache(self._wrapper, prefix) if prefix else None

    @cached_property
    def _fused_modules(self) -> FusedModules:
        return FusedModules(self._wrapper.blocks)

    @cached_property
    def _output_structures(self) -> list[Any]:
        return trace_block_outputs(self._wrapper)[: self._last_layer + 1]

    def _use_fusion(self) -> AbstractContextManager[None]:
        return self._fused_modules.replace_modules() if self._capabilities.supports_fusion else nullcontext()

    def _get_token_ids(self, batch: Batch) -> list[Sequence[int]]:
        return [trim_unused_suffix(self._prompts[index], self._capabilities).ids for index in batch.indices]

    def _prepare_inputs(self, batch: Batch) -> ModelInputs:
        items = [
            ExtractionItem(ids, indices)
            for prompt_index, ids in zip(batch.indices, self._get_token_ids(batch))
            for indices in self._token_indices[prompt_index]
        ]
        if batch.is_tree:
            inputs = prepare_tree(self._wrapper, items, self._capabilities.attention_method)
        else:
            has_prefix = all(self._capabilities.uses_cached_prefix(self._prompts[index]) for index in batch.indices)
            inputs = prepare_batch(self._wrapper, items, self._prefix_cache if has_prefix else None)
        if not self._averages_tokens:
            inputs.disable_pooling()
        return inputs

    def _run_forward(self, batch: Batch) -> Tensor | None:
        """Return the activations of `batch`, or None if a batch of similar size has already run out of memory."""
        if len(batch.indices) > 1 and sum(map(len, self._get_token_ids(batch))) >= self._split_threshold:
            return None
        inputs = self._prepare_inputs(batch)
        with self._use_fusion():
            return run_inputs(self._wrapper, self._hook_points, inputs, self._last_mlp)

    def _handle_out_of_memory(self, batch: Batch, error: Exception) -> None:
        token_count = sum(map(len, self._get_token_ids(batch)))
        if len(batch.indices) == 1:
            raise ProbingError(
                f"{self._format_origin(batch.indices[0])}: a prompt of {token_count:,} tokens does not fit in memory. "
                "Lower max_tokens, use precision=bf16, int8 or nf4, or set model.execution=streamed."
            ) from error
        self._split_threshold = 0.75 * token_count

    def _split_into_chunks(self, batches: list[Batch], max_bytes: int) -> list[list[Batch]]:
        """Group `batches` so that each group's hidden states, block arguments and activations fit in `max_bytes`."""
        wrapper, inputs = self._wrapper, self._prepare_inputs(batches[0])
        bytes_per_token = BlockCalls(wrapper, inputs.kwargs, self._output_structures).count_bytes() / math.prod(
            inputs.shape
        )
        input_sizes = [get_input_size(point.module) or 0 for point in self._hook_points if point.reads_input]
        feature_count = max([wrapper.hidden_size, *input_sizes])
        bytes_per_item = len(self._hook_points) * feature_count * wrapper.backbone.dtype.itemsize
        max_tokens = get_max_chunk_tokens(wrapper.device)

        def get_budget_fraction(_: list[int], index: int) -> float:
            token_count = count_batch_tokens(self._get_token_ids(batches[index]), batches[index].is_tree)
            items = [item for prompt_index in batches[index].indices for item in self._token_indices[prompt_index]]
            item_count = len(items) if self._averages_tokens else sum(map(len, items))
            byte_count = token_count * bytes_per_token + item_count * bytes_per_item
            return max(byte_count / max_bytes, token_count / max_tokens)

        groups = pack_batches(list(range(len(batches))), get_budget_fraction, 1)
        return [[batches[index] for index in group] for group in groups]

    def _plan_chunk(self, batches: list[Batch]) -> list[Step]:
        """Return one step per layer. After an out-of-memory error, that step runs both halves of `batches` instead."""
        state: list[LayerMajorPass] = []

        def run_layer(layer: int) -> Iterator[BatchOutput]:
            if layer and not state:
                return
            try:
                if not layer:
                    state.append(self._start_pass(batches))
                with self._use_fusion():
                    state[0].run_layer(layer)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                state.clear()
            if not state:  # outside the `except` block, because the traceback keeps the hidden states allocated
                for half in filter(None, map(list, divide(2, batches))):
                    for step in self._plan_chunk(half) if len(half) > 1 else [partial(self.run_batch, half[0])]:
                        yield from step()
            elif layer == self._last_layer:
                yield from zip((batch.indices for batch in batches), state.pop().activations)

        return [partial(run_layer, layer) for layer in range(self._last_layer + 1)]

    def _start_pass(self, batches: list[Batch]) -> LayerMajorPass:
        assert self._hook_layers is not None
        inputs = map(self._prepare_inputs, batches)
        return LayerMajorPass(
            self._wrapper, inputs, self._output_structures, self._hook_points, self._hook_layers, self._last_mlp
        )
