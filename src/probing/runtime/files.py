"""Atomic file writes, permission checks and content hashes."""

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import file_digest
from pathlib import Path

import xxhash

from probing.runtime.errors import ProbingError


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` if the `with` block succeeds."""
    temporary_path = _make_temporary_path(path)
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def apply_umask(path: Path) -> None:
    """Give `path` the default permissions of a new file in its directory.

    Some libraries create files that only the owner can read, which prevents users from sharing a cache.
    """
    reference_path = _make_temporary_path(path)
    reference_path.touch()
    shutil.copymode(reference_path, path)
    reference_path.unlink()


def check_writable(directory: Path, remedy: str) -> None:
    """Create `directory` and verify that it is writable, so that a job fails before it computes its results.

    Raises:
        ProbingError: If no file can be created in `directory`. The message ends with `remedy`.
    """
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise ProbingError(f"Cannot write to the directory {directory} ({error.strerror}). {remedy}") from error


def hash_json(value: object) -> str:
    """Return the hash of a JSON-serializable value, independent of the order of its keys."""
    return hash_bytes(json.dumps(value, sort_keys=True).encode())


def hash_bytes(content: bytes) -> str:
    """Return the 128-bit XXH3 hash of `content` in hexadecimal."""
    return xxhash.xxh3_128_hexdigest(content)


def hash_file(path: Path) -> str:
    """Return the 128-bit XXH3 hash of the contents of `path` in hexadecimal."""
    with path.open("rb") as file:
        return file_digest(file, xxhash.xxh3_128).hexdigest()


def _make_temporary_path(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}.partial")


def read_cached_text(path: Path) -> str | None:
    """Return the content of a cache file, or None if it cannot be read."""
    with suppress(OSError):
        return path.read_text()
    return None


def write_cached_text(path: Path, text: str) -> None:
    """Write a cache file. An unwritable cache only makes the next run slower, so it is not an error."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(text)
