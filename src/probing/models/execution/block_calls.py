"""A forward pass taken apart into one call per block, so that the caller decides when each block runs."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from probing.models.hooks import replace_forward
from probing.models.wrapper import ModelWrapper, StopForward


@dataclass(frozen=True)
class _PreviousOutput:
    """A stand-in for an element of the previous block's output. Index 0 is the hidden states."""

    index: int


def trace_block_outputs(wrapper: ModelWrapper) -> list[Any]:
    """Return the structure of each block's output: a tensor in most models, and a tuple or list in some.

    Each tensor in the output is replaced by a reference to its index.
    """
    layers, structures = wrapper.get_representative_layers(), []

    def record_structure(_: nn.Module, __: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            structures.append(_PreviousOutput(0))
        else:
            structures.append(
                type(output)(None if part is None else _PreviousOutput(index) for index, part in enumerate(output))
            )
        if len(structures) == len(layers):
            raise StopForward

    with ExitStack() as hooks, suppress(StopForward):
        for layer in layers:
            hooks.enter_context(wrapper.blocks[layer].register_forward_hook(record_structure))
        wrapper.call_model(wrapper.backbone, input_ids=wrapper.make_dummy_input_ids(4)[None].to(wrapper.device))
    return [structures[wrapper.find_first_similar_layer(layer)] for layer in range(len(wrapper.blocks))]


class BlockCalls:
    """The arguments that a model passes to each block for one batch, and the batch's current hidden states.

    They are recorded by running the model's own `forward` with every block replaced by the identity. Mutable
    arguments are kept as they are, so blocks that share keys and values through a dictionary still do.
    """

    def __init__(self, wrapper: ModelWrapper, inputs: Mapping[str, Any], output_structures: Sequence[Any]) -> None:
        """Record the first `len(output_structures)` blocks. Raise ValueError if the model computes between them."""
        self._blocks = wrapper.blocks
        self._calls: list[tuple[list[Any], dict[str, Any]]] = []
        self._outputs: Sequence[Any] = ()

        def record_call(layer: int, *args: Any, **kwargs: Any) -> Any:
            hidden_states = (*args, *kwargs.values())[0]
            self._outputs = self._outputs or [hidden_states]
            # `is_set_to` also accepts a slice of the whole tensor, which Gemma 4 passes to its shared-KV layers.
            if layer != len(self._calls) or not hidden_states.is_set_to(self._outputs[0]):
                raise ValueError(f"The input of block {layer} is not the output of the previous block.")

            def to_reference(value: Any) -> Any:
                return _PreviousOutput(0) if value is hidden_states else value

            self._calls.append(
                (list(map(to_reference, args)), {key: to_reference(value) for key, value in kwargs.items()})
            )
            if len(self._calls) == len(output_structures):
                raise StopForward
            structure = output_structures[layer]
            return (
                hidden_states
                if isinstance(structure, _PreviousOutput)
                else type(structure)([hidden_states, *structure[1:]])
            )

        with ExitStack() as replacements, suppress(StopForward):
            replacements.enter_context(wrapper.stream.skip_block_loading() if wrapper.stream else nullcontext())
            for layer, block in enumerate(wrapper.blocks):
                replacements.enter_context(replace_forward(block, partial(record_call, layer)))
            wrapper.call_model(wrapper.backbone, **inputs)
        if len(self._calls) != len(output_structures):
            raise ValueError(f"The model called {len(self._calls)} of {len(output_structures)} blocks.")

    def count_bytes(self) -> int:
        """Return the memory of the hidden states and the recorded arguments."""
        tensors = [value for value in tree_leaves((self._calls, self._outputs)) if isinstance(value, Tensor)]
        storages = (tensor.untyped_storage() for tensor in tensors)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def run_block(self, layer: int) -> None:
        """Run block `layer` on the output of the previous one. Each layer runs once, in ascending order."""
        args, kwargs = self._calls[layer]
        self._calls[layer] = [], {}

        def resolve_reference(value: Any) -> Any:
            return self._outputs[value.index] if isinstance(value, _PreviousOutput) else value

        output = self._blocks[layer](
            *map(resolve_reference, args), **{key: resolve_reference(value) for key, value in kwargs.items()}
        )
        self._outputs = [output] if isinstance(output, Tensor) else output
