"""Hooks that locate the tokens of each forward pass in their sequences, while the caller runs the model."""

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationMixin

from probing.models.hooks import replace_method
from probing.models.wrapper import ModelWrapper
from probing.runtime.errors import ProbingError


@dataclass(frozen=True)
class ForwardPass:
    """The input of one call of a model's backbone."""

    shape: tuple[int, int]  # (batch, tokens)
    start_index: int  # The number of tokens in the KV cache.
    continues_previous_pass: bool  # True if the KV cache is the nonempty one that the previous pass filled.
    attention_mask: object  # A 2D padding mask if the caller passed one, otherwise the backbone's argument.
    position_ids: Tensor | None
    input_ids: Tensor | None  # None if the backbone received embeddings.
    is_continuous_batch: bool  # True if the row concatenates tokens of several requests of continuous batching.

    def compute_padding_mask(self) -> Tensor:
        """Return a mask [batch, tokens] that is True for padding tokens."""
        mask, token_count = self.attention_mask, self.shape[1]
        end_index = self.start_index + token_count
        if isinstance(mask, Mapping):  # A hybrid model has one mask per layer type.
            mask = mask.get("full_attention", next(iter(mask.values()), None))
        if _is_padding_mask(mask):
            return (mask[:, :end_index][:, -token_count:] == 0).expand(self.shape)
        if isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[-1] >= end_index:
            # Only a padding token cannot attend to itself. An additive mask is hugely negative where it blocks.
            diagonal = mask[:, 0].diagonal(self.start_index, -2, -1)
            return (diagonal < -1e3 if mask.is_floating_point() else diagonal == 0).expand(self.shape)
        return torch.zeros(self.shape, dtype=torch.bool)

    def compute_first_token_mask(self) -> Tensor:
        """Return a mask [batch, tokens] that is True for the first non-padding token of each sequence."""
        mask, token_count = self.attention_mask, self.shape[1]
        end_index = self.start_index + token_count
        if _is_padding_mask(mask) and mask.shape[1] >= end_index:
            is_token = mask[:, :end_index] != 0
            return (is_token & (is_token.cumsum(1) == 1))[:, -token_count:].expand(self.shape)
        is_token = ~self.compute_padding_mask()
        is_first = is_token & (is_token.cumsum(1) == 1) & (self.start_index == 0)
        if self.position_ids is None or self.position_ids.ndim != 2:
            return is_first
        # Continuous batching and sequence packing put several sequences, or their continuations, in one row.
        return (self.position_ids == 0).expand(self.shape)


class ForwardPassTracker:
    """The description of the forward pass that a model is running, for hooks inside its blocks."""

    def __init__(self, wrapper: ModelWrapper) -> None:
        self._wrapper = wrapper
        self._current_pass: ForwardPass | None = None
        self._cache_reference: weakref.ref[Cache] | None = None
        # `generate` with a static cache and multimodal models expand the 2D mask before they call the backbone.
        self._generation_mask: Tensor | None = None
        self._outer_mask: Tensor | None = None

    @property
    def current_pass(self) -> ForwardPass:
        """The most recently started forward pass."""
        if self._current_pass is None:
            raise ProbingError("A block was called directly, so its token positions are unknown. Call the model.")
        return self._current_pass

    @contextmanager
    def register_hooks(self) -> Iterator[None]:
        """Track the model's forward passes inside this context."""
        model, backbone = self._wrapper.model, self._wrapper.backbone
        with ExitStack() as hooks:
            if model is not backbone:
                hooks.enter_context(model.register_forward_pre_hook(self._store_outer_mask, with_kwargs=True))
                hooks.enter_context(model.register_forward_hook(self._clear_outer_mask, always_call=True))
            if model is not backbone and isinstance(model, GenerationMixin):
                prepare_inputs = self._wrap_input_preparation(model.prepare_inputs_for_generation)
                hooks.enter_context(replace_method(model, "prepare_inputs_for_generation", prepare_inputs))
            hooks.enter_context(backbone.register_forward_pre_hook(self._start_pass, with_kwargs=True))
            hooks.enter_context(backbone.register_forward_hook(self._store_output_cache))
            yield

    def get_state(self) -> tuple[ForwardPass | None, weakref.ref[Cache] | None]:
        """Return the state that `set_state` restores, to disregard the forward passes between the two calls."""
        return self._current_pass, self._cache_reference

    def set_state(self, state: tuple[ForwardPass | None, weakref.ref[Cache] | None]) -> None:
        """Restore a result of `get_state`."""
        self._current_pass, self._cache_reference = state

    def _wrap_input_preparation(self, prepare_inputs: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(prepare_inputs)  # `generate` validates its keyword arguments against this signature.
        def store_generation_mask(*args: Any, **kwargs: Any) -> Any:
            inputs = prepare_inputs(*args, **kwargs)
            self._generation_mask = kwargs.get("attention_mask")
            return inputs

        return store_generation_mask

    def _store_outer_mask(self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        masks = _get_arguments_by_name(model, args, kwargs).get("attention_mask"), self._generation_mask
        self._outer_mask, self._generation_mask = next(filter(_is_padding_mask, masks), None), None

    def _clear_outer_mask(self, *_: object) -> None:
        self._outer_mask = None

    def _start_pass(self, backbone: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        arguments = _get_arguments_by_name(backbone, args, kwargs)
        candidates = (*args[:1], arguments.get("input_ids"), arguments.get("inputs_embeds"))
        batch_size, token_count = next(inputs for inputs in candidates if inputs is not None).shape[:2]
        mask, cache = arguments.get("attention_mask"), _find_cache([*args, *kwargs.values()])
        start_index = 0 if cache is None else self._get_cached_length(cache)
        self._current_pass = ForwardPass(
            (batch_size, token_count),
            start_index,
            continues_previous_pass=start_index > 0 and self._is_tracked_cache(cache),
            attention_mask=mask if _is_padding_mask(mask) or self._outer_mask is None else self._outer_mask,
            position_ids=arguments.get("position_ids"),
            input_ids=arguments.get("input_ids"),
            is_continuous_batch="read_index" in arguments,  # The paged attention cache requires this argument.
        )
        self._cache_reference = None if cache is None else weakref.ref(cache)

    def _store_output_cache(self, _: nn.Module, args: object, output: Any) -> None:
        cache = _find_cache(list(output.values() if isinstance(output, Mapping) else output))
        if cache is not None:
            self._cache_reference = weakref.ref(cache)

    def _is_tracked_cache(self, cache: Cache | None) -> bool:
        return self._cache_reference is not None and self._cache_reference() is cache

    def _get_cached_length(self, cache: Cache) -> int:
        if not cache.layers or any(hasattr(layer, "keys") for layer in cache.layers):
            return int(cache.get_seq_length())
        if not cache.has_previous_state():
            return 0
        # The cache of a state-space model stores no length. An untracked one has at least one token.
        if not self._is_tracked_cache(cache):
            return 1
        return self.current_pass.start_index + self.current_pass.shape[1]


def _get_arguments_by_name(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the arguments of a call of `module` by parameter name."""
    return {**dict(zip(inspect.signature(module.forward).parameters, args)), **kwargs} if args else kwargs


def _find_cache(values: Sequence[object]) -> Cache | None:
    return next((value for value in values if isinstance(value, Cache)), None)


def _is_padding_mask(mask: object) -> TypeGuard[Tensor]:
    return isinstance(mask, Tensor) and mask.ndim == 2
