"""Architecture-independent access to a `transformers` model's blocks, LM head and length limits."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModel, PreTrainedModel

from probing.models.execution.streaming import WeightStream
from probing.models.hooks import HookPoint
from probing.runtime.errors import ProbingError

LOGITS_SITE = "logits"  # an internal site for next-token logits, which are computed from the LM head's input
NO_LM_HEAD_MESSAGE = (
    "baselines.zero_shot and causal require a model that predicts the next token, but this model has no causal LM "
    "head. Disable them, or use a causal language model."
)

_UNLIMITED_LENGTH = 10**9
_CONTEXT_LENGTH_KEYS = (
    "max_position_embeddings",
    "max_seq_len",
    "max_encoder_position_embeddings",
    "max_target_positions",
)
_WINDOW_SIZE_KEYS = ("sliding_window", "attention_chunk_size", "window_size", "sliding_window_size")
# These model types pad their inputs internally, to a multiple of the attention window.
_SELF_PADDING_MODEL_TYPES = ("longformer", "led", "big_bird", "bigbird_pegasus", "pegasus_x", "reformer")
_LIBRARY_PACKAGES = ("torch", "transformers", "accelerate", "peft", "bitsandbytes")


class StopForward(Exception):
    """The exception that ends a forward pass after the last requested activation is recorded."""


def get_text_config(config: Any) -> Any:
    """Return the config of the text model. An encoder-decoder config is returned unchanged."""
    return config if config.is_encoder_decoder else config.get_text_config()


def get_context_length(config: Any) -> int:
    """Return the maximum number of tokens that the model's position embeddings support."""
    config = get_text_config(config)
    limits = (getattr(config, key, None) for key in _CONTEXT_LENGTH_KEYS)
    # XLNet's limit is -1.
    position_count = next((limit for limit in limits if isinstance(limit, int) and limit > 0), _UNLIMITED_LENGTH)
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING:  # RoBERTa-style position IDs start at padding_idx + 1
        for name, module in build_meta_model(AutoModel, config).named_modules():
            if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
                return position_count - module.padding_idx - 1
    return position_count


def build_meta_model(auto_class: Any, config: Any, trust_remote_code: bool = False) -> Any:
    """Build the model on the meta device, which allocates no memory and downloads no weights."""
    with torch.device("meta"):
        return auto_class.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)


def get_full_attention_length(config: Any) -> int:
    """Return the maximum sequence length at which neither a sliding window nor RoPE rescaling takes effect."""
    config = get_text_config(config)
    limits = [getattr(config, key, None) for key in _WINDOW_SIZE_KEYS]
    rope_parameters = getattr(config, "rope_parameters", None) or {}
    for scaling in (rope_parameters, *(value for value in rope_parameters.values() if isinstance(value, dict))):
        if scaling.get("rope_type") in ("longrope", "dynamic"):
            limits.append(scaling.get("original_max_position_embeddings", config.max_position_embeddings))
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=_UNLIMITED_LENGTH)


class ModelWrapper:
    """A `transformers` model, with access to its text blocks that does not depend on attribute names.

    Attributes:
        model: The wrapped model.
        stream: The source of the weights of a streamed model, or None if all weights are resident.
        blocks: The `nn.ModuleList` of the text model whose length equals the config's `num_hidden_layers`.
        body: The innermost `PreTrainedModel` that contains `blocks`. It has no LM head.
        forward_parameters: The parameter names of `body.forward`.
        hidden_size: The hidden size of the text model.
        core_modules: The submodules of `body` on which activations depend, by name.
    """

    def __init__(self, model: Any, stream: WeightStream | None = None) -> None:
        self.model, self.stream = model, stream
        text_model = model.get_encoder() if model.config.is_encoder_decoder else model.get_decoder()
        layer_count = get_text_config(model.config).num_hidden_layers
        module_lists = [
            module for root in (text_model, model) for module in root.modules() if isinstance(module, nn.ModuleList)
        ]
        submodels = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
        for blocks in (module_list for module_list in module_lists if len(module_list) == layer_count):
            self.backbone = [
                submodel for submodel in submodels if any(child is blocks for child in submodel.modules())
            ][-1]
            self.forward_parameters = set(inspect.signature(self.backbone.forward).parameters)
            if "input_ids" in self.forward_parameters:  # this excludes a vision tower with the same layer count
                break
        else:
            raise ProbingError(
                f"{type(model).__name__} is not supported: it has no nn.ModuleList of "
                f"num_hidden_layers={layer_count} text blocks."
            )
        self.blocks = blocks
        self.hidden_size: int = get_text_config(model.config).hidden_size
        # BERT's pooler runs after the blocks, and many checkpoints omit its weights.
        self.core_modules = {
            name: module for name, module in self.backbone.named_modules() if not name.startswith("pooler")
        }

    @property
    def device(self) -> torch.device:
        """The device on which the model expects its input IDs."""
        embedding = self.backbone.get_input_embeddings()
        mapped_device = getattr(getattr(embedding, "_hf_hook", None), "execution_device", None)  # set by `device_map`
        return embedding.weight.device if mapped_device is None else torch.device(mapped_device)

    @property
    def has_batch_dependent_outputs(self) -> bool:
        """Whether a row's activations depend on the other rows. LLM.int8() selects outlier columns per batch."""
        return bool(getattr(self.model, "is_loaded_in_8bit", False))

    @property
    def accepts_position_ids(self) -> bool:
        return "position_ids" in self.forward_parameters and not getattr(self.backbone.config, "alibi", False)

    def get_representative_layers(self) -> list[int]:
        """Return the leading layers that include every block type of a hybrid model, and one further layer."""
        return list(range(max(self._first_similar_layers) + 2))[: len(self.blocks)]

    def find_first_similar_layer(self, layer: int) -> int:
        """Return the first layer whose block has the same type as block `layer`."""
        return self._first_similar_layers[layer]

    @cached_property
    def _first_similar_layers(self) -> list[int]:
        """Computed once, because loading or running a quantized block changes its attributes."""
        signatures = [_get_block_signature(block) for block in self.blocks]
        return list(map(signatures.index, signatures))

    def make_dummy_input_ids(self, count: int) -> Tensor:
        """Return `count` seeded random token IDs from a range of the vocabulary that has no special tokens.

        The IDs are distinct unless `count` exceeds the size of that range.
        """
        vocabulary_size = self.backbone.get_input_embeddings().weight.shape[0]
        candidate_ids = torch.arange(vocabulary_size // 8, vocabulary_size // 2)
        permutation = torch.randperm(len(candidate_ids), generator=torch.Generator().manual_seed(0))
        return candidate_ids[permutation[torch.arange(count) % len(permutation)]]

    def has_user_code(self) -> bool:
        """Return whether user-defined hooks, `forward` overrides or wrapper modules run inside the model.

        Such code may depend on a token's index in the batch, as a steering hook does.
        """
        module_namespace = nn.modules.module
        callables: list[object] = [*module_namespace._global_forward_hooks.values()]
        callables += module_namespace._global_forward_pre_hooks.values()
        for module in self.model.modules():
            callables += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
            callables += [vars(module)[name] for name in ("forward", "_old_forward") if name in vars(module)]
        # A module with children may wrap a block or a sublayer. Leaf modules are skipped, as quantizers replace them.
        callables += [type(module) for module in self.blocks.modules() if any(True for _ in module.children())]
        if self.stream:
            callables = [function for function in callables if function != self.stream.load_before_forward]
        packages = set(map(_get_defining_package, callables))
        return not packages <= {*_LIBRARY_PACKAGES, _get_defining_package(type(self.backbone))}

    def get_lm_head_input(self) -> HookPoint:
        """Return the hook point of the LM head's input, or raise `ProbingError` if the model has no causal LM head."""
        lm_head = self.model.get_output_embeddings()
        if lm_head is None or self.model.config.is_encoder_decoder:
            raise ProbingError(NO_LM_HEAD_MESSAGE)
        return HookPoint(lm_head, reads_input=True)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the model's logits `[rows, vocabulary]` for the LM head inputs `hidden_states`, `[rows, features]`."""
        with self.get_lm_head_input().register_editor(lambda original: hidden_states[None].to(original)):
            return self.call_model(self.model, input_ids=self.make_dummy_input_ids(1)[None].to(self.device)).logits[0]

    def call_model(self, module: nn.Module, **inputs: Any) -> Any:
        """Call `module`, which is `model` or `body`, without a KV cache unless `inputs` asks for one."""
        return module(**({"use_cache": False} if "use_cache" in self.forward_parameters else {}) | inputs)

    def run_with_hooks(
        self, hook_points: list[HookPoint], pool_tokens: Callable[[Tensor], Tensor], **inputs: Any
    ) -> Tensor:
        """Run a forward pass that stops as soon as all `hook_points` are recorded.

        Args:
            hook_points: The hook points to record.
            pool_tokens: Maps a hook point's hidden states `[batch * tokens, features]` to `[rows, features]`.
            **inputs: The model's keyword arguments, including `input_ids` of shape `[batch, tokens]`.

        Returns:
            The activations, `[hook_points, rows, features]`.
        """
        is_inside_body = any(hook_points[-1].module is module for module in self.backbone.modules())
        # The outer model is skipped, unless it has a pre-hook, which may change the inputs.
        has_pre_hooks = bool(self.model._forward_pre_hooks) and not self.model.config.is_encoder_decoder
        with self.record_activations(hook_points, pool_tokens, inputs["input_ids"].shape, stops=True) as activations:
            self.call_model(self.backbone if is_inside_body and not has_pre_hooks else self.model, **inputs)
        return torch.stack([values.to(activations[0].device) for values in activations])

    @contextmanager
    def record_activations(
        self,
        hook_points: Sequence[HookPoint],
        pool_tokens: Callable[[Tensor], Tensor],
        input_shape: tuple[int, int],
        stops: bool,
    ) -> Iterator[list[Tensor]]:
        """Yield a list that, after the context, holds the pooled hidden states `[rows, features]` of each hook point.

        `input_shape` is the shape of the input IDs. With `stops`, the context ends when the last one is recorded.
        """
        batch_size, sequence_length = input_shape
        results: list[Tensor] = []
        model_name = type(self.model).__name__
        activations: dict[int, Tensor] = {}
        subtrahends: dict[int, Tensor] = {}

        def record_subtrahend(index: int, hidden_states: Tensor) -> None:
            # The clone is needed because a block may update its hidden states in place.
            subtrahends[index] = self.flatten_tokens(hidden_states, batch_size, sequence_length).clone()

        def record_hidden_states(index: int, hidden_states: Tensor) -> None:
            hidden_states = self.flatten_tokens(hidden_states, batch_size, sequence_length)
            if index in activations:
                raise ProbingError(
                    f"{model_name} is not supported: it runs a block twice, so a layer index does not identify a depth."
                )
            if hook_points[index].subtrahend:
                hidden_states = hidden_states - subtrahends.pop(index)
            activations[index] = pool_tokens(hidden_states)
            if stops and len(activations) == len(hook_points):
                raise StopForward

        with ExitStack() as hooks, suppress(StopForward):
            for index, hook_point in enumerate(hook_points):
                if hook_point.subtrahend:
                    hooks.enter_context(hook_point.subtrahend.register_reader(partial(record_subtrahend, index)))
                # A sublayer's update must exclude whatever a user's hook adds to the block's output.
                is_difference = hook_point.subtrahend is not None
                callback = partial(record_hidden_states, index)
                hooks.enter_context(hook_point.register_reader(callback, before_other_hooks=is_difference))
            yield results
        if len(activations) != len(hook_points):
            raise ProbingError(f"{model_name} is not supported: it skips some of its layers for text inputs.")
        results += (activations[index] for index in range(len(hook_points)))

    def register_editor(
        self, hook_point: HookPoint, edit: Callable[[Tensor], Tensor], before_other_hooks: bool = False
    ) -> RemovableHandle:
        """Register a hook that replaces the hidden states `[..., features]` at `hook_point` with `edit`'s result.

        Gemma 3n has four residual streams. Only its active stream, from which activations are extracted, is edited.
        """
        active_index = getattr(self.backbone.config, "altup_active_idx", None)

        def edit_active_stream(hidden_states: Tensor) -> Tensor:
            if active_index is None or hidden_states.ndim != 4:
                return edit(hidden_states)
            return hidden_states.select_scatter(edit(hidden_states[active_index]), 0, active_index)

        return hook_point.register_editor(edit_active_stream, before_other_hooks)

    def flatten_tokens(self, hidden_states: Tensor, batch_size: int, sequence_length: int) -> Tensor:
        """Convert hidden states from the architecture's layout to `[batch_size * sequence_length, features]`."""
        config = self.backbone.config
        if hidden_states.ndim == 4 and hasattr(config, "altup_active_idx"):  # Gemma 3n has four residual streams
            hidden_states = hidden_states[config.altup_active_idx]
        if hidden_states.ndim == 3 and config.model_type in _SELF_PADDING_MODEL_TYPES:
            hidden_states = hidden_states[:, :sequence_length]
        if hidden_states.shape[:-1].numel() != batch_size * sequence_length:
            raise ProbingError(
                f"{type(self.model).__name__} is not supported: it does not keep one hidden state per token (shape "
                f"{list(hidden_states.shape)} for input_ids of shape {[batch_size, sequence_length]})."
            )
        return hidden_states.flatten(0, -2)

    @contextmanager
    def use_eval_mode(self) -> Iterator[None]:
        """Disable dropout, gradients and compiled code, and restore each module's `training` flag on exit."""
        training_modules = [module for module in self.model.modules() if module.training]
        try:
            for module in training_modules:
                module.training = False
            with torch.no_grad(), force_eager_mode():
                yield
        finally:
            for module in training_modules:
                module.training = True


def force_eager_mode() -> AbstractContextManager[object]:
    """Return a context manager that disables `torch.compile`, because compiled code skips newly registered hooks.

    If `torch._dynamo` has not been imported, nothing is compiled, and its slow import is avoided.
    """
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def unwrap_compiled(module: Any) -> Any:
    """Return the original module inside a `torch.compile` wrapper, or `module` itself if it is not wrapped."""
    return getattr(module, "_orig_mod", module)


def _get_block_signature(block: nn.Module) -> set[object]:
    """Return the classes and flag attributes of all submodules. Local and global attention often share a class."""
    signature: set[object] = set()
    for module in block.modules():
        signature.add(type(module))
        signature.update(item for item in vars(module).items() if isinstance(item[1], bool | str | None))
    return signature


def _get_defining_package(function: object) -> str:
    """Return the name of the top-level package that defines a function or class.

    `__globals__` takes precedence over `__module__`, which `functools.wraps` copies from the wrapped function.
    """
    while isinstance(function, partial | MethodType):
        function = function.func if isinstance(function, partial) else function.__func__
    module_name = getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", "")
    return str(module_name).partition(".")[0]
