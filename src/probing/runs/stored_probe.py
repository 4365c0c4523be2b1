"""A reader for an exported probe file as plain JSON and NumPy arrays, which does not import torch."""

import json
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter
from safetensors import safe_open

from probing.runs.stored import FORMAT_VERSION, Json, translate_parse_errors
from probing.runtime.checksums import load_and_verify
from probing.runtime.errors import ProbingError
from probing.tokenization.spec import ExtractionSpec

FILE_TYPE = "concept-depth exported probe"


@dataclass(frozen=True)
class StoredProbe:
    """The content of an exported probe file."""

    metadata: Json
    arrays: dict[str, np.ndarray]

    def parse_spec(self) -> ExtractionSpec:
        """Return the extraction settings with which the probe was trained."""
        return TypeAdapter(ExtractionSpec).validate_python(self.metadata)


def read_stored_probe(path: Path) -> StoredProbe:
    """Read and verify the file at `path`. Raise `ProbingError` if it is not a valid exported probe."""
    if not path.is_file():
        raise ProbingError(f"There is no file {path}. Pass a file that export_probe or probing-export wrote.")
    with translate_probe_file_errors(path):
        with safe_open(path, "np") as file:  # Reads only the header, because the file may be a large checkpoint.
            header = file.metadata() or {}
        if header.get("file_type") != json.dumps(FILE_TYPE):
            raise ProbingError(
                f"{path} is not an exported probe. Create one from a run with export_probe or probing-export."
            )
        if json.loads(header["format_version"]) > FORMAT_VERSION:
            raise ProbingError(
                f"{path} has format_version={header['format_version']}, but this release reads formats up to "
                f"{FORMAT_VERSION}. Upgrade concept-depth."
            )
        arrays, encoded_metadata = load_and_verify(path, has_checksum=True)
        return StoredProbe({key: json.loads(value) for key, value in sorted(encoded_metadata.items())}, arrays)


def translate_probe_file_errors(path: Path) -> AbstractContextManager[None]:
    """Report errors from parsing the file at `path` as a `ProbingError` that names the file."""
    return translate_parse_errors(f"{path} is corrupted or is not an exported probe", "Copy or export the probe again.")
