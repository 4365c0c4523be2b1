"""Validation and hashing of activations that the caller extracted."""

from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from probing.api.types import ActivationsLike
from probing.runtime.errors import ProbingError

_HASH_CHUNK_ELEMENTS = 2**22  # The maximum size of the float32 copy that `hash_rows` holds in memory.


def is_activations(values: Any) -> bool:
    """Return whether `values` is a 3-D array or a list of 2-D arrays, as opposed to texts."""
    if isinstance(values, list | tuple) and values:
        return getattr(values[0], "ndim", 0) == 2
    return getattr(values, "ndim", 0) == 3


def to_activation_tensor(activations: ActivationsLike) -> Tensor:
    """Convert `activations` to a finite floating-point tensor `[layers, rows, features]`, or raise `ProbingError`."""
    values: Any = activations
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        values = torch.stack(values)
    try:
        if isinstance(values, Tensor):
            tensor = values.detach()
        else:
            tensor = torch.as_tensor(np.require(values, requirements=["C", "W"]))
    except (TypeError, ValueError) as error:
        raise ProbingError("activations must be a numeric array of shape [layers, rows, features].") from error
    if tensor.ndim != 3 or not tensor.numel():
        raise ProbingError(f"activations must have shape [layers, rows, features], got {list(tensor.shape)}.")
    tensor = tensor if tensor.is_floating_point() else tensor.float()
    non_finite_indices = (~(tensor.amax(2).float() - tensor.amin(2)).isfinite()).nonzero()
    if len(non_finite_indices):
        layer, row = non_finite_indices[0].tolist()
        raise ProbingError(f"activations contain NaN or infinity at layer {layer}, row {row}.")
    return tensor


def hash_rows(activations: Tensor) -> np.ndarray:
    """Return a uint64 hash of each row's values at all layers. The values are hashed as float32 on every device."""
    hashes: list[int] = []
    for chunk in activations.split(max(1, _HASH_CHUNK_ELEMENTS // activations[:, 0].numel()), dim=1):
        rows = (chunk.transpose(0, 1).float() + 0.0).contiguous().cpu().numpy()  # Adding 0.0 converts -0.0 to 0.0.
        hashes += (xxhash.xxh3_64_intdigest(row.data) for row in rows)
    return np.array(hashes, np.uint64)


def hash_tensor(tensor: Tensor) -> str:
    """Return the hexadecimal hash of the bytes of `tensor`."""
    return xxhash.xxh3_128_hexdigest(tensor.cpu().contiguous().view(torch.uint8).numpy().data)
