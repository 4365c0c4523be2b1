"""A disk cache of activations with one entry per row, which several processes can share.

Rows are stored in safetensors shards. Each shard is named after the hash of its content, so corruption is detectable.
"""

import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from filelock import BaseFileLock, FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from probing.runtime.console import get_logger
from probing.runtime.errors import ProbingError
from probing.runtime.files import apply_umask, check_writable, hash_file

logger = get_logger(__name__)

# Buffered rows are written as a shard at either limit, which bounds memory use and the work that a killed run loses.
SHARD_BYTES = 64 * 2**20
SHARD_SECONDS = 30.0
_KEY_BYTES = 16


class DiskCache:
    """A reader and writer of the activations of the given rows and layers, in one directory of shards.

    Args:
        directory: The cache directory of one model and site.
        keys: The cache key of each row.
        layers: The layer indices that a shard must contain to be used.
    """

    def __init__(self, directory: Path, keys: Sequence[bytes], layers: list[int]) -> None:
        self.directory, self.keys, self.layers = directory, keys, layers
        self._shard_paths: list[Path] = []
        self._row_locations = torch.full((2, len(keys)), -1)  # each row's shard index, and its offset in that shard
        self._missing_rows = {key: row for row, key in enumerate(keys)}
        self._write_buffer: list[tuple[list[int], Tensor]] = []
        self._last_flush_time = time.monotonic()
        self._writer_id = uuid.uuid4().hex

    def find_missing_rows(self) -> list[int]:
        """Refresh the index, and return the rows that no valid shard contains."""
        self.refresh_index()
        return sorted(self._missing_rows.values())

    def refresh_index(self) -> None:
        """Scan the directory for new shards that contain missing rows."""
        for path in sorted(self.directory.glob("*.safetensors")):
            if self._missing_rows and path not in self._shard_paths:
                with suppress(OSError):  # the shard was deleted, or its permissions forbid reading or deleting it
                    self._index_or_discard_shard(path)

    def read_rows(self, layers: Sequence[int], rows: Tensor, device: torch.device) -> Tensor:
        """Return the activations `[layers, rows, features]` on `device`, memory-mapping one shard at a time."""
        activations, (shard_indices, offsets) = torch.empty(0), self._row_locations[:, rows]
        for shard_index in shard_indices.unique().tolist():
            output_indices = (shard_indices == shard_index).nonzero()[:, 0]
            shard_offsets, output_indices = offsets[output_indices].to(device), output_indices.to(device)
            with safe_open(self._shard_paths[shard_index], "pt") as shard:
                for index, layer in enumerate(layers):
                    layer_tensor = shard.get_tensor(str(layer)).to(device)
                    if not activations.numel():
                        activations = layer_tensor.new_empty(len(layers), len(rows), layer_tensor.shape[1])
                    activations[index].index_copy_(0, output_indices, layer_tensor.index_select(0, shard_offsets))
        return activations

    @contextmanager
    def claim_missing_rows(self) -> Iterator[None]:
        """Wait until no other process is computing any of the missing rows, then hold an exclusive claim on them."""
        check_writable(self.directory, "Set cache_dir or PROBING_CACHE_DIR to a writable directory.")
        claim_path = self.directory / f"{self._writer_id}.claim"
        try:
            with _create_lock(claim_path.with_suffix(".lock")):
                while conflicting_claim := self._try_claim_rows(claim_path):
                    logger.info("Waiting for another run that is extracting the same activations")
                    _create_lock(conflicting_claim.with_suffix(".lock")).acquire().lock.release()
                    self._remove_writer_files(conflicting_claim.stem)  # a killed process leaves its files behind
                try:
                    yield
                finally:
                    claim_path.unlink(missing_ok=True)
        finally:
            self._remove_writer_files(self._writer_id)

    def check_free_space(self, bytes_per_row: int) -> None:
        """Raise `ProbingError` if the missing rows do not fit on the disk."""
        required_bytes, free_bytes = len(self._missing_rows) * bytes_per_row, shutil.disk_usage(self.directory).free
        if required_bytes > free_bytes:
            raise ProbingError(
                f"The activations require {required_bytes / 1e9:.2f} GB, but {self.directory} has "
                f"{free_bytes / 1e9:.2f} GB free. Free disk space, set cache_dir to a larger disk, or extract less "
                "with layers or dataset.limit."
            )

    def write_rows(self, rows: list[int], activations: Tensor) -> None:
        """Buffer `activations`, `[layers, rows, features]`, and flush at `SHARD_BYTES` or after `SHARD_SECONDS`."""
        self._write_buffer.append((rows, activations))
        buffered_bytes = sum(chunk.nbytes for _, chunk in self._write_buffer)
        if buffered_bytes >= SHARD_BYTES or time.monotonic() - self._last_flush_time >= SHARD_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Write the buffered rows atomically as one shard."""
        buffer, self._write_buffer, self._last_flush_time = self._write_buffer, [], time.monotonic()
        if not buffer:
            return
        keys = bytearray().join(self.keys[row] for rows, _ in buffer for row in rows)
        chunks = [chunk for _, chunk in buffer]
        activations = torch.cat(chunks, dim=1) if len(chunks) > 1 else chunks[0].contiguous()
        tensors = dict(zip(map(str, self.layers), activations))
        tensors["keys"] = torch.frombuffer(keys, dtype=torch.uint8)
        # A directory is used because safetensors creates further temporary files next to its output.
        temporary_directory = self.directory / f"{self._writer_id}.partial"
        temporary_directory.mkdir(exist_ok=True)
        temporary_path = temporary_directory / "shard"
        try:
            save_file(tensors, temporary_path)
            apply_umask(temporary_path)
            path = temporary_path.replace(self.directory / f"{hash_file(temporary_path)}.safetensors")
        except (OSError, SafetensorError) as error:
            raise ProbingError(
                f"Writing to the cache directory {self.directory} failed ({error}). Free disk space and run the same "
                "command again to resume the extraction."
            ) from error
        finally:
            shutil.rmtree(temporary_directory)
        self._index_shard(path, verify_hash=False)

    def _index_or_discard_shard(self, path: Path) -> None:
        try:
            self._index_shard(path, verify_hash=True)
        except (SafetensorError, ValueError):
            if hash_file(path) != path.stem:
                logger.info(f"Discarding the corrupt shard {path}")
                path.unlink()

    def _index_shard(self, path: Path, verify_hash: bool) -> None:
        """Record the locations of the missing rows that a shard contains, if it has all of `layers`."""
        with safe_open(path, "np") as shard:
            if not set(map(str, self.layers)) <= set(shard.keys()):
                return
            keys = _split_keys(shard.get_tensor("keys").tobytes())
        offsets_by_key = {key: offset for offset, key in enumerate(keys) if key in self._missing_rows}
        if not offsets_by_key:
            return
        if verify_hash and hash_file(path) != path.stem:
            raise ValueError(f"The content hash of {path} does not match its name.")
        rows = [self._missing_rows.pop(key) for key in offsets_by_key]
        shard_index = len(self._shard_paths)
        self._row_locations[:, rows] = torch.tensor([[shard_index] * len(rows), list(offsets_by_key.values())])
        self._shard_paths.append(path)

    def _try_claim_rows(self, claim_path: Path) -> Path | None:
        """Write the missing rows' keys to `claim_path` and return None, or return the path of a conflicting claim."""
        with _create_lock(self.directory / "claims.lock"):
            for other_claim in self.directory.glob("*.claim"):
                try:
                    if not self._missing_rows.keys().isdisjoint(_split_keys(other_claim.read_bytes())):
                        return other_claim
                except FileNotFoundError:  # its process has just finished
                    continue
            claim_path.write_bytes(b"".join(self._missing_rows))
        return None

    def _remove_writer_files(self, writer_id: str) -> None:
        shutil.rmtree(self.directory / f"{writer_id}.partial", ignore_errors=True)
        for extension in ("claim", "lock"):
            (self.directory / f"{writer_id}.{extension}").unlink(missing_ok=True)


def _create_lock(path: Path) -> BaseFileLock:
    """Create a lock on an empty file, which every user of a shared cache must be able to open for writing."""
    return FileLock(path, mode=0o666)


def _split_keys(data: bytes) -> list[bytes]:
    return [data[start : start + _KEY_BYTES] for start in range(0, len(data), _KEY_BYTES)]
