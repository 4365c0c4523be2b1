"""Layer-major execution: all batches run through one block before any runs through the next.

Each block's weights are then needed once for all batches, so a model can stream them.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from probing.extraction.execution.forward import ModelInputs
from probing.models.execution.block_calls import BlockCalls
from probing.models.hooks import HookPoint
from probing.models.wrapper import ModelWrapper


class LayerMajorPass:
    """The state of several batches between two blocks.

    Args:
        wrapper: The model, in evaluation mode.
        batches: The inputs of each batch.
        output_structures: The result of `trace_block_outputs`, up to the last layer that will run.
        hook_points: The hook points to record.
        hook_layers: The layer of each hook point.
        last_mlp: The MLP of the last layer, if it may be restricted to the extracted tokens.
    """

    def __init__(
        self,
        wrapper: ModelWrapper,
        batches: Iterable[ModelInputs],
        output_structures: Sequence[Any],
        hook_points: Sequence[HookPoint],
        hook_layers: Sequence[int],
        last_mlp: nn.Module | None = None,
    ) -> None:
        self._wrapper, self._hook_points, self._hook_layers = wrapper, hook_points, hook_layers
        self._last_mlp, self._layer_count = last_mlp, len(output_structures)
        self._batches = [(inputs, BlockCalls(wrapper, inputs.kwargs, output_structures)) for inputs in batches]
        self.activations: list[Tensor] = []  # for each batch, [hook_points, items, features]

    def run_layer(self, layer: int) -> None:
        """Run all batches through block `layer`. Call this once for each layer, in ascending order."""
        hook_indices = [index for index, hook_layer in enumerate(self._hook_layers) if hook_layer == layer]
        for batch_index, activations in enumerate(self.iter_layer_outputs(layer)):
            for hook_index, values in zip(hook_indices, activations):
                if batch_index == len(self.activations):
                    self.activations.append(values.new_empty(len(self._hook_points), *values.shape))
                self.activations[batch_index][hook_index] = values

    def iter_layer_outputs(self, layer: int) -> Iterator[list[Tensor]]:
        """Like `run_layer`, but yield each batch's activations at that layer's hook points instead of storing them."""
        blocks, is_last = self._wrapper.blocks, layer == self._layer_count - 1
        if self._wrapper.stream:
            self._wrapper.stream.switch_block(blocks[layer], None if is_last else blocks[layer + 1])
        hook_points = [point for point, hook_layer in zip(self._hook_points, self._hook_layers) if hook_layer == layer]
        for inputs, calls in self._batches:
            recorder = self._wrapper.record_activations(hook_points, inputs.pool_tokens, inputs.shape, stops=is_last)
            with inputs.use_kernels(self._last_mlp if is_last else None), recorder as activations:
                calls.run_block(layer)
            yield activations
        if is_last:
            self._batches.clear()


def get_max_chunk_tokens(device: torch.device) -> int:
    """Return the token count at which reading the weights takes a few percent of a layer-major pass.

    Activations are cached only at the end of a pass, so a larger chunk would only lose more work if the run is killed.
    """
    return 2**19 if device.type == "cuda" else 4096 * torch.get_num_threads()
