"""The activations of every selected token, which are too large to store and are computed one layer at a time."""

import time
from collections.abc import Iterator, Sequence
from itertools import batched, chain

import pandas as pd
import torch
from torch import Tensor

from probing.data.parsing.cells import format_origin
from probing.extraction.execution.scheduling import group_by_prompt
from probing.extraction.executor import BatchExecutor, Step
from probing.extraction.storage.token_rows import Segments, TokenRows
from probing.models.loading.loader import ModelLoader
from probing.models.loading.site_layout import estimate_feature_count
from probing.models.sites import find_hook_points
from probing.models.wrapper import ModelWrapper
from probing.runtime.devices import move_to_device
from probing.runtime.errors import ProbingError
from probing.runtime.memory import get_free_bytes, is_out_of_memory, release_free_heap
from probing.tokenization.items import ExtractionItem

_MAX_LAYERS_PER_PASS = 4  # For a model that cannot run layer-major.
MEMORY_REMEDY = "Use fewer rows (dataset.limit), lower max_tokens, or select a part with position=NAME_all."


class TokenActivations:
    """A source of `TokenRows` that runs the model as its layers are read, and caches nothing.

    In layer-major execution only the hidden states after the last block that ran are kept, so reading all layers in
    ascending order costs one forward pass. Other models run one pass for every few layers.

    Args:
        loader: The model.
        site: The site to extract.
        layers: The layers that can be read, in ascending order.
        items: Each row's prompt and selected tokens.
        origins: Each row's source, for error messages.
        token_budget: The maximum number of tokens per batch, or None to select it for the device.
        truncated_count: The number of rows with a truncated field.
    """

    cache_hit = False
    head_shapes = None

    def __init__(
        self,
        loader: ModelLoader,
        site: str,
        layers: list[int],
        items: Sequence[ExtractionItem],
        origins: pd.Index,
        token_budget: int | None,
        truncated_count: int,
    ) -> None:
        self.layers, self.truncated_count = layers, truncated_count
        self.segments = Segments(torch.tensor([len(item.token_indices) for item in items]))
        self.token_count = int(self.segments.offsets[-1])
        self.extract_seconds = 0.0  # The time spent in `read_layers`.
        self._loader, self._site, self._origins, self._token_budget = loader, site, origins, token_budget
        self._prompts, self._rows_by_prompt = group_by_prompt(items)
        self._token_indices = [[items[row].token_indices for row in rows] for rows in self._rows_by_prompt]
        # One layer needs the hidden states, the selected tokens and a standardized float32 copy of these.
        value_count = self.token_count * estimate_feature_count(loader, site)
        self.layer_bytes = value_count * loader.precision.dtype.itemsize
        self.required_bytes = 2 * self.layer_bytes + 4 * value_count
        check_free_memory([self], loader.device)
        self._restart_pass()

    def __len__(self) -> int:
        return len(self.segments.token_counts)

    def read_layers(self, layers: Sequence[int], device: torch.device) -> TokenRows:
        """Return the tokens of a single layer on `device`, in the model's dtype. An earlier layer restarts the pass."""
        (layer,), start_time = layers, time.perf_counter()
        release_free_heap()
        if layer not in self._unread_layers:
            self._restart_pass()
        try:
            while self._unread_layers.pop(0) != layer:
                next(self._layer_tokens)
            tokens = next(self._layer_tokens).to(device)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise ProbingError(f"The tokens of layer {layer} do not fit in memory. {MEMORY_REMEDY}") from error
        if not self._unread_layers:
            del self._layer_tokens  # Releases the model, so that another one can replace it.
        segments = Segments(self.segments.token_counts.to(device))
        is_finite = tokens.sum(1, dtype=torch.float32).isfinite()
        if not is_finite.all():
            origin = format_origin(self._origins[int(segments.row_indices[is_finite.int().argmin()])])
            raise ProbingError(
                f"{origin}: layer {layer} produces NaN or infinity with precision={self._loader.precision.setting}. "
                "Use precision=bf16 or precision=fp32."
            )
        self.extract_seconds += time.perf_counter() - start_time
        return TokenRows(tokens[None], segments)

    def _restart_pass(self) -> None:
        self._unread_layers = list(self.layers)
        self._layer_tokens = self._iter_layer_tokens(self._loader.load_model(self._loader.device, self._site))

    def _iter_layer_tokens(self, wrapper: ModelWrapper) -> Iterator[Tensor]:
        """Yield each layer's tokens [tokens, features]. No reference to them remains here."""
        executor, free_bytes = self._create_executor(wrapper, self.layers), self._loader.get_working_bytes(wrapper)
        with wrapper.use_eval_mode():
            capabilities, budget = executor.detect_capabilities(self._token_budget, free_bytes, checks_layer_major=True)
        if capabilities.supports_layer_major:
            with wrapper.use_eval_mode():
                steps = executor.plan_layer_steps(capabilities, budget)
            for previous_layer, layer in zip([-1, *self.layers], self.layers):
                yield self._gather_tokens(wrapper, steps[previous_layer + 1 : layer + 1]).pop()
            return
        layers_per_pass = min(_MAX_LAYERS_PER_PASS, max(1, free_bytes // (8 * self.layer_bytes)))
        for layers in batched(self.layers, layers_per_pass):
            executor = self._create_executor(wrapper, list(layers))
            with wrapper.use_eval_mode():
                steps = executor.plan_steps(capabilities, budget, free_bytes, slice(None))
            layer_tokens = self._gather_tokens(wrapper, steps)
            while layer_tokens:
                yield layer_tokens.pop(0)

    def _create_executor(self, wrapper: ModelWrapper, layers: list[int]) -> BatchExecutor:
        return BatchExecutor(
            wrapper,
            find_hook_points(wrapper, self._site, layers),
            layers,
            self._prompts,
            self._token_indices,
            lambda prompt_index: format_origin(self._origins[self._rows_by_prompt[prompt_index][0]]),
            averages_tokens=False,
        )

    def _gather_tokens(self, wrapper: ModelWrapper, steps: Sequence[Step]) -> list[Tensor]:
        """Run `steps`, and return the tokens [tokens, features] of each hook point in the order of the rows."""
        results: list[Tensor] = []
        with wrapper.use_eval_mode():
            for prompt_indices, activations in chain.from_iterable(step() for step in steps):
                rows = torch.tensor([row for index in prompt_indices for row in self._rows_by_prompt[index]])
                indices = move_to_device(self.segments.select_rows(rows)[1], activations.device)
                shape = self.token_count, activations.shape[2]
                results = results or [activations.new_empty(shape) for _ in activations]
                for result, values in zip(results, activations):
                    result[indices.to(result.device)] = values.to(result.device)
        return results


def estimate_peak_bytes(sources: Sequence[TokenActivations]) -> int:
    """Estimate the memory for reading `sources` alternately. While one is read, the others keep their hidden states."""
    working_bytes = max(source.required_bytes - source.layer_bytes for source in sources)
    return working_bytes + sum(source.layer_bytes for source in sources)


def check_free_memory(sources: Sequence[TokenActivations], device: torch.device) -> None:
    """Raise `ProbingError` if `device` cannot hold one layer of `sources`: a dataset, followed by its transfer sets."""
    required_bytes, free_bytes = estimate_peak_bytes(sources), get_free_bytes(device)
    if required_bytes > free_bytes:
        scope = ", including those of the transfer sets" if len(sources) > 1 else ""
        raise ProbingError(
            f"A token-pooled probe holds one layer of all {sum(source.token_count for source in sources):,} tokens"
            f"{scope}, which needs {required_bytes / 1e9:.1f} GB, but {free_bytes / 1e9:.1f} GB are free. "
            + MEMORY_REMEDY
        )
