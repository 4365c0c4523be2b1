"""Faster attention and linear kernels, substituted during a forward pass without modifying the model."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from probing.extraction.execution.attention import TreeAttention
from probing.runtime.matmul import apply_onednn_linear, is_onednn_faster

# cuDNN attention is excluded, because its planning for each new input shape takes longer than a whole forward pass.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class FastKernels(TorchFunctionMode):
    """A mode that dispatches large CPU matrix products to oneDNN, and attention under a tree's mask to `attention`."""

    def __init__(self, attention: TreeAttention | None) -> None:
        super().__init__()
        self.attention = attention

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and not kwargs and is_onednn_faster(*args[:2]) and args[1].is_contiguous():
            return apply_onednn_linear(*args)
        if func is torch.addmm and not kwargs and is_onednn_faster(*args) and args[0].ndim == 1:  # GPT-2's Conv1D
            return apply_onednn_linear(args[1], args[2].contiguous().T, args[0])
        if func is functional.scaled_dot_product_attention:
            with sdpa_kernel(_ATTENTION_BACKENDS):
                if self.attention is not None and kwargs.get("attn_mask") is self.attention.full_mask:
                    return self.attention(*args, **kwargs)
                return func(*args, **kwargs)
        return func(*args, **kwargs)
