"""Verification of the output projections that `projections.py` found, with one forward pass on dummy tokens.

The heads are verified by an intervention. The attention result of every second head is set to zero where it is
computed, and the slices of exactly those heads must then be zero in the projection's input. This allows for a gate or
an RMSNorm in between, but fails for a wrong module, head size or order, and for models that mix their heads.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from probing.models.hooks import HookPoint
from probing.models.projections import HEAD_SITE, Projection, ProjectionShape, get_input_size, make_unsupported_error
from probing.models.wrapper import ModelWrapper

_TOKEN_COUNT = 5
_ATTENTION_FUNCTIONS = ("scaled_dot_product_attention", "matmul", "__matmul__", "bmm", "einsum")


def verify_projections(wrapper: ModelWrapper, site: str, projections: Mapping[int, Projection]) -> None:
    """Raise `ProbingError` unless the first of `projections` in each type of block behaves as `site` requires."""
    first_layers: dict[tuple[int, ProjectionShape], int] = {}
    for layer, projection in projections.items():
        first_layers.setdefault((wrapper.find_first_similar_layer(layer), projection.shape), layer)
    checked = {layer: projections[layer] for layer in first_layers.values()}
    inputs, last_linear_layers = _trace_projections(wrapper, checked, masks_heads=site == HEAD_SITE)
    for layer, (module, _, shape) in checked.items():
        if [tuple(values.shape) for values in inputs[layer]] != [(_TOKEN_COUNT, shape.feature_count)]:
            reason = "does not receive exactly one activation per token"
        elif site == HEAD_SITE and not _has_masked_heads(inputs[layer][0], shape):
            reason = f"does not receive a concatenation of {shape.head_count} heads of size {shape.head_size}"
        elif last_linear_layers[layer] is not module:
            reason = "is not the last linear layer of its sublayer"
        else:
            continue
        raise make_unsupported_error(wrapper, site, f"the output projection of layer {layer} {reason}")


class _HeadMasking(TorchFunctionMode):
    """A mode that zeroes the even heads in each matrix product that has the shape of an attention result."""

    shape: ProjectionShape | None = None  # None outside the checked attention sublayers.

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if self.shape is None or getattr(func, "__name__", None) not in _ATTENTION_FUNCTIONS:
            return result
        head_count, head_size = self.shape
        if result.numel() != _TOKEN_COUNT * head_count * head_size or result.shape[-2:] != (_TOKEN_COUNT, head_size):
            return result
        is_even = torch.arange(head_count, device=result.device) % 2 == 0
        return result.reshape(head_count, -1).masked_fill(is_even[:, None], 0).view(result.shape)


def _has_masked_heads(inputs: Tensor, shape: ProjectionShape) -> bool:
    """Return whether the even heads of `inputs` [tokens, features] are zero, and not all of the odd heads."""
    is_zero = (inputs.unflatten(1, shape) == 0).all(2).all(0)
    return bool(is_zero[::2].all()) and (shape.head_count == 1 or not is_zero[1::2].all())


def _trace_projections(
    wrapper: ModelWrapper, projections: Mapping[int, Projection], masks_heads: bool
) -> tuple[dict[int, list[Tensor]], dict[int, nn.Module]]:
    """Return, by layer, the projection's inputs [tokens, features] and the last linear layer that its parent called."""
    inputs: dict[int, list[Tensor]] = {layer: [] for layer in projections}
    last_linear_layers: dict[int, nn.Module] = {}
    masking = _HeadMasking()

    def start_masking(shape: ProjectionShape, *_: object) -> None:
        masking.shape = shape if masks_heads else None

    def record_input(layer: int, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        masking.shape = None
        inputs[layer] += [values.flatten(0, -2)[:_TOKEN_COUNT].clone() for values in args[:1]]

    def record_call(layer: int, module: nn.Module, *_: object) -> None:
        last_linear_layers[layer] = module

    with ExitStack() as hooks:
        for layer, (module, parent, shape) in projections.items():
            hooks.enter_context(wrapper.blocks[layer].register_forward_pre_hook(partial(start_masking, shape)))
            # This precedes the hooks of `steer`, which would add to the zeros.
            hooks.enter_context(module.register_forward_pre_hook(partial(record_input, layer), prepend=True))
            for linear_layer in filter(get_input_size, {module, *parent.children()}):
                hooks.enter_context(linear_layer.register_forward_hook(partial(record_call, layer)))
        input_ids = wrapper.make_dummy_input_ids(_TOKEN_COUNT)[None].to(wrapper.device)
        last_block = HookPoint(wrapper.blocks[max(projections)])
        with wrapper.use_eval_mode(), _use_traceable_attention(wrapper.backbone.config), masking:
            wrapper.run_with_hooks([last_block], lambda hidden_states: hidden_states[:1], input_ids=input_ids)
    return inputs, last_linear_layers


@contextmanager
def _use_traceable_attention(config: Any) -> Iterator[None]:
    """Replace a custom kernel such as FlashAttention, which a `TorchFunctionMode` cannot intercept."""
    implementation = config._attn_implementation_internal
    if implementation != "sdpa":
        config._attn_implementation_internal = "eager"
    try:
        yield
    finally:
        config._attn_implementation_internal = implementation
