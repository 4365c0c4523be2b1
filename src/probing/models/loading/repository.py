"""File lookup and revision resolution for a model or an adapter, without loading its weights."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError

from probing.models.loading.hub_errors import format_hub_error
from probing.runtime.errors import ProbingError
from probing.runtime.files import hash_file, hash_json, read_cached_text, write_cached_text

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_WEIGHT_PATTERNS = ("*.safetensors", "pytorch_model*.bin")
_REVISION_PATTERNS = ("config.json", "*.py", "adapter_config.json", "adapter_model.bin", *_WEIGHT_PATTERNS)


@dataclass(frozen=True)
class Repository:
    """A local directory or a repository on the Hugging Face Hub."""

    name: str
    is_local: bool
    requested_revision: str | None

    @classmethod
    def from_name(cls, name: str, revision: str | None) -> Self:
        """Interpret `name` as a local directory if one exists, and otherwise as a Hub repository ID."""
        directory = Path(name).expanduser()
        return cls(str(directory.resolve()), True, None) if name and directory.is_dir() else cls(name, False, revision)

    @property
    def is_pinned(self) -> bool:
        """Whether `requested_revision` is a Hub commit, whose files are immutable."""
        return re.fullmatch("[0-9a-f]{40}", self.requested_revision or "") is not None

    def find_file(self, filename: str) -> Path | None:
        """Return the local path of `filename`, downloading it if necessary, or None if it does not exist.

        Raises:
            ProbingError: If neither the Hub nor its cache can tell whether the file exists.
        """
        if self.is_local:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        if self.name.startswith(("/", ".", "~")):
            raise ProbingError(f"The directory {self.name} does not exist. Check model.name and model.adapter.")
        # The cache entry is a path, None if the file is unknown, or a sentinel if the file is recorded as missing.
        cache_entry = try_to_load_from_cache(self.name, filename, revision=self.requested_revision)
        is_recorded_missing = not isinstance(cache_entry, str | None)
        if is_recorded_missing and self.is_pinned:
            return None
        try:
            return Path(hf_hub_download(self.name, filename, revision=self.requested_revision))
        except RemoteEntryNotFoundError:
            return None
        except (LocalEntryNotFoundError, HfHubHTTPError) as error:
            # A mirror's 404 has no X-Error-Code header, so huggingface_hub reports it as a failed connection.
            cause = error.__cause__
            if is_recorded_missing or (type(cause) is HfHubHTTPError and cause.response.status_code == 404):
                return None
            if message := format_hub_error(error, self.name, filename):
                raise ProbingError(message) from error
            raise

    def find_optional_file(self, filename: str) -> Path | None:
        """Like `find_file`, but in offline mode a file that is not cached counts as missing.

        A snapshot from `hf download` does not record which files are missing, and must remain usable offline.
        """
        if self.is_local or not is_offline_mode():
            return self.find_file(filename)
        cache_entry = try_to_load_from_cache(self.name, filename, revision=self.requested_revision)
        return Path(cache_entry) if isinstance(cache_entry, str) else None

    def find_weights_file(self) -> Path | None:
        """Return the weight file, or the index of weight shards, that `from_pretrained` prefers."""
        return next(filter(None, map(self.find_optional_file, _WEIGHT_FILES)), None)

    def pin_revision(self, file_path: Path | None) -> Self:
        """Return this repository at the commit of a `find_file` result, so that the Hub resolves it only once."""
        return self if self.is_local or file_path is None else replace(self, requested_revision=file_path.parent.name)

    def has_model_weights(self) -> bool:
        """Return whether this is a local directory that contains weight files other than an adapter's."""
        paths = (
            [path for pattern in _WEIGHT_PATTERNS for path in Path(self.name).glob(pattern)] if self.is_local else []
        )
        return any(not path.name.startswith("adapter_") for path in paths)

    def resolve_revision(self, file_path: Path, cache_dir: Path) -> str:
        """Return the commit hash of a Hub repository, or a hash of a local directory's weights, config and code.

        Args:
            file_path: A result of `find_file`. For a Hub repository, its parent directory is named after the commit.
            cache_dir: The directory in which the hashes of local files are cached.
        """
        if not self.is_local:
            return file_path.parent.name
        paths = {path for pattern in _REVISION_PATTERNS for path in Path(self.name).glob(pattern)}
        with ThreadPoolExecutor() as executor:
            hashes = executor.map(partial(_hash_file_cached, cache_dir=cache_dir), paths)
            return hash_json(dict(zip((path.name for path in paths), hashes)))


def _hash_file_cached(path: Path, cache_dir: Path) -> str:
    """Hash a file, reusing the result until its size or timestamps change. An unwritable cache is not an error."""
    stat = path.stat()
    cache_key = hash_json([str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
    cache_path = cache_dir / "weights" / cache_key
    file_hash = read_cached_text(cache_path)
    if file_hash is None:
        file_hash = hash_file(path)
        write_cached_text(cache_path, file_hash)
    return file_hash
