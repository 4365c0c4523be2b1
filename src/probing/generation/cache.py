"""A cache of responses with one JSON shard per batch. A shard is named after its hash, so corruption is detectable."""

import json
from collections.abc import Mapping, Set
from contextlib import suppress
from pathlib import Path

from probing.data.responses import Response
from probing.runtime.errors import ProbingError
from probing.runtime.files import hash_bytes, write_atomically


class ResponseCache:
    """The responses of one model and one set of generation settings.

    Args:
        directory: The directory of the shards, or None to keep the responses only in memory.
        keys: The keys of the responses to read.

    Attributes:
        responses: The responses that were read or written, by key.
    """

    def __init__(self, directory: Path | None, keys: Set[str]) -> None:
        self.directory = directory
        self.responses: dict[str, Response] = {}
        for path in sorted(directory.glob("*.json")) if directory else ():
            with suppress(OSError):  # the shard was deleted, or its permissions forbid reading it
                content = path.read_bytes()
                records = json.loads(content) if hash_bytes(content) == path.stem else {}
                self.responses |= {key: Response(**record) for key, record in records.items() if key in keys}

    def write_responses(self, responses: Mapping[str, Response]) -> None:
        """Add `responses`, and write them atomically as one shard."""
        self.responses |= responses
        if self.directory is None:
            return
        content = json.dumps({key: vars(response) for key, response in responses.items()}).encode()
        try:
            with write_atomically(self.directory / f"{hash_bytes(content)}.json") as temporary_path:
                temporary_path.write_bytes(content)
        except OSError as error:
            raise ProbingError(
                f"Writing to the cache directory {self.directory} failed ({error}). Free disk space and run the same "
                "command again to resume the generation."
            ) from error
