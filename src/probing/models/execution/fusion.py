"""Replacements for RMSNorm, SwiGLU and rotary embeddings that read and write memory less often.

`transformers` spells these out as chains of elementwise operations, which take a third of a block's time on a GPU.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from probing.models.hooks import replace_forward

_ROTARY_FUNCTION = "apply_rotary_pos_emb"
_SILU_TYPES = nn.SiLU, type(ACT2FN["silu"])


class FusedModules:
    """The modules of some blocks that have a fused replacement.

    `transformers` copies Llama's layers into most other models, so a module qualifies if its `forward` has the bytecode
    of Llama's. A comparison of outputs could miss a variant that differs only on large inputs, such as a clamp.
    """

    def __init__(self, blocks: nn.ModuleList) -> None:
        self._forwards: dict[nn.Module, Callable[..., Tensor]] = {}
        for module in blocks.modules():
            if _has_forward_of(module, LlamaRMSNorm):
                self._forwards[module] = partial(_apply_rms_norm, module)
            elif _has_forward_of(module, LlamaMLP) and type(module.act_fn) in _SILU_TYPES:
                self._forwards[module] = partial(_apply_swiglu, module)
        namespaces = [vars(sys.modules[name]) for name in {type(block).__module__ for block in blocks}]
        self._namespaces = [
            namespace for namespace in namespaces if _is_standard_rotary(namespace.get(_ROTARY_FUNCTION))
        ]

    def __bool__(self) -> bool:
        return bool(self._forwards or self._namespaces)

    @contextmanager
    def replace_modules(self) -> Iterator[None]:
        """Use the replacements inside this context. They work in place, so gradients must be disabled."""
        with ExitStack() as restore:
            for module, forward in self._forwards.items():
                restore.enter_context(replace_forward(module, forward))
            for namespace in self._namespaces:
                original = namespace[_ROTARY_FUNCTION]
                restore.callback(namespace.__setitem__, _ROTARY_FUNCTION, original)
                namespace[_ROTARY_FUNCTION] = partial(_apply_rotary, original)
            yield


def _has_forward_of(module: nn.Module, reference: type[nn.Module]) -> bool:
    """Return False if the instance has its own `forward`, as offloading and hub kernels give it."""
    code, expected = getattr(type(module).forward, "__code__", None), reference.forward.__code__
    fields = "co_code", "co_names", "co_consts"
    return "forward" not in vars(module) and all(
        getattr(code, name, None) == getattr(expected, name) for name in fields
    )


def _apply_rms_norm(norm: Any, hidden_states: Tensor) -> Tensor:
    weight, epsilon = norm.weight, norm.variance_epsilon
    if hidden_states.is_cuda and hidden_states.dtype == weight.dtype:
        return (
            functional.rms_norm(hidden_states, weight.shape, weight, epsilon)
            if weight.ndim == 1
            else type(norm).forward(norm, hidden_states)
        )
    if hidden_states.dtype == weight.dtype == torch.float32:  # On a CPU, `rms_norm` is itself a chain of operations.
        mean_square = torch.linalg.vector_norm(hidden_states, dim=-1, keepdim=True).square_() / hidden_states.shape[-1]
        return (hidden_states * mean_square.add_(epsilon).rsqrt_()).mul_(weight)
    return type(norm).forward(norm, hidden_states)


def _apply_swiglu(mlp: Any, x: Tensor) -> Tensor:
    gate = mlp.gate_proj(x)
    return mlp.down_proj(functional.silu(gate, inplace=True).mul_(mlp.up_proj(x)))


def _apply_rotary(
    original: Callable[..., Any], query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Rotate `query` and `key`, [batch, heads, tokens, head size], by `cos` and `sin`, [batch, tokens, head size]."""
    is_standard_call = not args and not kwargs and cos.ndim == 3 and cos.shape[-1] == query.shape[-1] == key.shape[-1]
    if not is_standard_call or cos.dtype != query.dtype:
        return original(query, key, cos, sin, *args, **kwargs)
    return _rotate_states(query, cos[:, None], sin[:, None]), _rotate_states(key, cos[:, None], sin[:, None])


def _rotate_states(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    rotated, half = states * cos, states.shape[-1] // 2
    rotated[..., :half].addcmul_(states[..., half:], sin[..., :half], value=-1)
    rotated[..., half:].addcmul_(states[..., :half], sin[..., half:])
    return rotated


@cache
def _is_standard_rotary(function: Callable[..., Any] | None) -> bool:
    """Compare on random inputs, which is conclusive because every variant is linear in each argument."""
    if function is None:
        return False
    query, key, angles = torch.randn(3, 1, 2, 3, 8, generator=torch.Generator().manual_seed(0))
    cos, sin = angles.unbind(1)
    try:
        torch.testing.assert_close(_apply_rotary(function, query, key, cos, sin), function(query, key, cos, sin))
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError):
        return False
    return True
