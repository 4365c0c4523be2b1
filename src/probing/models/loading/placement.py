"""The choice between resident and streamed weights, and the construction of a streamed model."""

from itertools import chain

import torch
from torch import nn
from transformers import PreTrainedModel

from probing.config.schema import ModelConfig
from probing.models.execution.streaming import WeightStream
from probing.models.hooks import HookPoint
from probing.models.loading.deferred import DeferredLoader
from probing.models.wrapper import ModelWrapper
from probing.runtime.errors import ProbingError
from probing.runtime.memory import get_free_bytes

MAX_WEIGHT_MEMORY_FRACTION = 0.9  # the fraction of the available memory that resident weights may use


def get_available_bytes(options: ModelConfig, device: torch.device, used_bytes: int = 0) -> int:
    """Return the free memory of `device`, limited to what `model.max_memory_gb` leaves after `used_bytes`."""
    free_bytes = get_free_bytes(device)
    return (
        free_bytes if options.max_memory_gb is None else min(free_bytes, int(options.max_memory_gb * 1e9) - used_bytes)
    )


def count_peak_weight_bytes(wrapper: ModelWrapper) -> int:
    """Return the maximum memory that the weights use at once. A streamed model holds two of its blocks."""
    total_bytes = _count_bytes(wrapper.model)
    if wrapper.stream is None:
        return total_bytes
    block_bytes = sorted(map(_count_bytes, wrapper.blocks))
    embedding_bytes = sorted(map(_count_bytes, filter(wrapper.stream.is_streamed, _select_embeddings(wrapper))))
    return total_bytes - sum(block_bytes[:-2]) - sum(embedding_bytes[:-1])


def select_streamed_modules(model: PreTrainedModel, streams_embeddings: bool) -> list[nn.Module]:
    wrapper = ModelWrapper(model)
    return [*wrapper.blocks, *(_select_embeddings(wrapper) if streams_embeddings else [])]


def create_stream(model: PreTrainedModel, deferred: DeferredLoader, device: torch.device) -> WeightStream:
    """Attach a stream to a model that `from_pretrained` returned under `deferred.intercept_loading()`."""
    modules = {name: model.get_submodule(name) for name in deferred.module_names}
    return WeightStream(modules, ModelWrapper(model).blocks, deferred.load_module, device)


def check_streamed_model(wrapper: ModelWrapper) -> None:
    """Raise `ProbingError` if a forward pass fails, or reads a placeholder by using a module without calling it."""
    hook_points = [HookPoint(wrapper.blocks[layer]) for layer in wrapper.get_representative_layers()]
    input_ids = wrapper.make_dummy_input_ids(2)[None].to(wrapper.device)
    model_class = type(wrapper.model).__name__
    try:
        with wrapper.use_eval_mode():
            activations = wrapper.run_with_hooks(hook_points, lambda hidden_states: hidden_states, input_ids=input_ids)
    except (RuntimeError, TypeError) as error:  # RWKV, for example, rescales all weights in place in its first pass.
        raise ProbingError(f"{model_class} cannot run before all weights are loaded ({error}).") from error
    if activations.isnan().all(-1).any():
        raise ProbingError(f"{model_class} uses a layer's weights outside that layer.")


def _select_embeddings(wrapper: ModelWrapper) -> list[nn.Module]:
    """Return the input embedding and the LM head, unless the model has tied weights, which must load together."""
    if wrapper.model.all_tied_weights_keys:
        return []
    modules = wrapper.backbone.get_input_embeddings(), wrapper.model.get_output_embeddings()
    return [module for module in modules if isinstance(module, nn.Embedding | nn.Linear)]


def _count_bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in chain(module.parameters(), module.buffers()))
