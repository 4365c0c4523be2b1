"""Checksums for safetensors files, because the format does not detect corrupted tensor data."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from probing.runtime.files import hash_bytes, hash_json


def serialize_with_checksum(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> bytes:
    """Return the contents of a safetensors file whose metadata includes a checksum of `arrays` and `metadata`."""
    contiguous_arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    return save(contiguous_arrays, {**metadata, "checksum": f'"{_compute_checksum(contiguous_arrays, metadata)}"'})


def load_and_verify(path: Path, has_checksum: bool) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return the arrays and the metadata of the safetensors file at `path`.

    Raises:
        ValueError: If `has_checksum` is true and the stored checksum is missing or does not match the contents.
    """
    with safe_open(path, "np") as file:
        arrays = {name: file.get_tensor(name).copy() for name in file.keys()}  # noqa: SIM118
        metadata = file.metadata() or {}
    if has_checksum and metadata.pop("checksum", None) != f'"{_compute_checksum(arrays, metadata)}"':
        raise ValueError(f"{path.name} does not match its checksum")
    return arrays, metadata


def _compute_checksum(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> str:
    contents = {name: [array.dtype.name, array.shape, hash_bytes(array.tobytes())] for name, array in arrays.items()}
    return hash_json([contents, metadata])
