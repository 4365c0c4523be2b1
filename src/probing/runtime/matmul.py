"""Float32 matrix multiplication on the CPU with oneDNN, for the cases in which it is faster than torch's default.

torch defaults to MKL, which does not use AVX-512 on AMD processors. oneDNN, which torch also includes, uses AVX-512 on
every processor that has it, at the same precision. Without AVX-512, oneDNN is faster only for the product of a thin
matrix and a large, packed matrix.
"""

from functools import cache

import torch
from torch import Tensor, nn


def supports_onednn(*tensors: Tensor) -> bool:
    """Return whether oneDNN is available and all `tensors` are float32 CPU tensors."""
    supported_types = (Tensor, nn.Parameter)  # A subclass, such as a quantized weight, overrides matmul.
    return (
        all(type(tensor) in supported_types and tensor.is_cpu and tensor.dtype == torch.float32 for tensor in tensors)
        and _has_onednn()
    )


def is_onednn_faster(*tensors: Tensor) -> bool:
    """Return whether oneDNN supports `tensors` and the CPU has AVX-512, so that it is faster without packing."""
    return supports_onednn(*tensors) and torch.backends.cpu.get_cpu_capability() == "AVX512"


def apply_onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `inputs @ weight.T + bias`. `weight` must be contiguous, or the transpose of a contiguous matrix."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def pack_onednn_weight(weight: Tensor) -> Tensor:
    """Return a copy of `weight` in oneDNN's layout, so that `apply_onednn_linear` need not reorder it in every call."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, 32)


@cache
def _has_onednn() -> bool:
    """Return whether the oneDNN operators exist and are correct. They are private, so any torch release may differ."""
    if not torch.backends.mkldnn.is_available() or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    inputs, weight, bias = torch.arange(6.0).view(2, 3), torch.arange(12.0).view(4, 3), torch.arange(4.0)
    try:
        weight_layouts = weight, weight.T.contiguous().T, pack_onednn_weight(weight)
        return all(
            torch.equal(apply_onednn_linear(inputs, layout, bias), inputs @ weight.T + bias)
            for layout in weight_layouts
        )
    except (AttributeError, RuntimeError, TypeError):
        return False
