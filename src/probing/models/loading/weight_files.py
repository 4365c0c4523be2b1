"""Reading of individual tensors from the weight files of a checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from more_itertools import map_reduce
from safetensors import safe_open
from torch import Tensor

_PINNED_BYTES = 2**25  # The size of each host-to-device copy.


class _File(NamedTuple):
    path: Path
    is_safetensors: bool


class WeightFiles:
    """The safetensors or `torch.save` files of one checkpoint.

    A file stays memory-mapped only while its tensors are alive, so pages that were read do not accumulate in the
    process's resident memory.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        # Links are resolved because they may be temporary. In the Hub cache, their targets have no extension.
        files = [_File(Path(path).resolve(), path.endswith(".safetensors")) for path in paths]
        self._files = {key: file for file in files for key in _map_tensors(file)}
        self._copy_stream: torch.cuda.Stream | None = None

    @property
    def keys(self) -> list[str]:
        return list(self._files)

    def read_tensors(self, keys: Sequence[str], device: torch.device) -> dict[str, Tensor]:
        """Return the tensors `keys` on `device`. On a GPU, the copies overlap with the kernels of other streams."""
        tensors = {}
        for file, file_keys in map_reduce(keys, self._files.__getitem__).items():
            tensors.update(_map_tensors(file, file_keys))
        if device.type != "cuda":
            return tensors
        self._copy_stream = self._copy_stream or torch.cuda.Stream(device)
        with torch.cuda.stream(self._copy_stream):
            tensors = {key: _upload_tensor(tensor, device) for key, tensor in tensors.items()}
        self._copy_stream.synchronize()
        return tensors


def _map_tensors(file: _File, keys: Sequence[str] | None = None) -> dict[str, Tensor]:
    """Return memory-mapped tensors of one file: those of `keys`, or all."""
    if file.is_safetensors:
        with safe_open(file.path, "pt") as reader:
            return {key: reader.get_tensor(key) for key in keys or reader.keys()}
    state_dict = torch.load(file.path, map_location="cpu", weights_only=True, mmap=True)
    return {key: state_dict[key] for key in keys or state_dict}


def _upload_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` through small pinned buffers, which torch recycles, and fills with all of its threads."""
    uploaded = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    chunk_size = _PINNED_BYTES // tensor.itemsize
    for source, target in zip(tensor.flatten().split(chunk_size), uploaded.view(-1).split(chunk_size)):
        target.copy_(source.pin_memory(), non_blocking=True)
    return uploaded
