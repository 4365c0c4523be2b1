"""A reader for a run's files as plain JSON and NumPy arrays, which does not import torch."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import TypeAdapter
from safetensors import SafetensorError

from probing.config.schema import ModelConfig
from probing.runs.manifest import RESULTS_FILE
from probing.runs.response_table import RESPONSES_FILE, read_response_table
from probing.runtime.checksums import load_and_verify
from probing.runtime.errors import ProbingError
from probing.runtime.spreadsheet import unescape_cell
from probing.tokenization.spec import ExtractionSpec

FORMAT_VERSION = 3  # Applies to a run's directory and every file in it.

Json = dict[str, Any]

_SPEC_ADAPTER = TypeAdapter(ExtractionSpec)
# Extraction settings that format 1 did not store, with the values that release 0.1.0 used.
_FORMAT_1_SPEC_DEFAULTS = {"strip": False, "special_tokens": "text", "chat_date": ModelConfig.chat_date}


@dataclass(frozen=True)
class StoredRun:
    """The content of the files in a run's directory."""

    results: Json
    metadata: Json  # The metadata of probes.safetensors.
    probe_arrays: dict[str, np.ndarray]
    arrays: dict[str, np.ndarray]
    predictions: pd.DataFrame
    responses: pd.DataFrame | None = None
    subgroups: pd.DataFrame | None = None

    def parse_spec(self) -> ExtractionSpec:
        """Return the extraction settings with which the probes were trained."""
        defaults = _FORMAT_1_SPEC_DEFAULTS if self.results["format_version"] == 1 else {}
        if self.results["format_version"] <= 2:
            defaults = {**defaults, "pools_attention_sink": True}
        return _SPEC_ADAPTER.validate_python({**self.metadata, **defaults})


def read_stored_run(directory: Path) -> StoredRun:
    """Read and verify the files in `directory`. Raise ProbingError if the run is unfinished or corrupted."""
    results = _read_results(directory)
    with translate_corruption_errors(directory):
        has_checksums = results["format_version"] > 1
        probe_arrays, encoded_metadata = load_and_verify(directory / "probes.safetensors", has_checksums)
        metadata = {key: json.loads(value) for key, value in encoded_metadata.items()}
        arrays, _ = load_and_verify(directory / "arrays.safetensors", has_checksums)
        predictions = _read_predictions(directory / "predictions.csv", metadata["classes"])
        if len(predictions) != results["dataset"]["test_rows"]:
            raise ValueError(f"predictions.csv has {len(predictions):,} of {results['dataset']['test_rows']:,} rows")
        subgroups = (
            _read_subgroups(directory / "subgroups.csv") if results["config"]["dataset"].get("subgroups") else None
        )
        responses = None
        if metadata.get("generation"):
            responses = read_response_table(directory / RESPONSES_FILE, metadata["classes"], results["dataset"]["rows"])
        return StoredRun(results, metadata, probe_arrays, arrays, predictions, responses=responses, subgroups=subgroups)


def translate_corruption_errors(directory: Path) -> AbstractContextManager[None]:
    """Report errors from parsing the files in `directory` as a ProbingError that names the directory."""
    return translate_parse_errors(
        f"The run in {directory} is corrupted", "Restore it from a backup, or delete it and retrain."
    )


@contextmanager
def translate_parse_errors(problem: str, remedy: str) -> Iterator[None]:
    """Report an error from parsing a stored file as a `ProbingError` with `problem`, the cause and `remedy`."""
    try:
        yield
    except ProbingError:
        raise
    except (OSError, ValueError, LookupError, TypeError, SafetensorError) as error:
        cause = " ".join(str(error).splitlines()[:2])
        raise ProbingError(f"{problem} ({cause}). {remedy}") from error


def _read_results(directory: Path) -> Json:
    try:
        results = json.loads((directory / RESULTS_FILE).read_text("utf-8"))
    except (OSError, ValueError) as error:
        raise ProbingError(f"{directory} is not a finished run: {RESULTS_FILE} cannot be read ({error}).") from error
    if not isinstance(results, dict) or not isinstance(results.get("format_version"), int) or "identity" not in results:
        raise ProbingError(
            f"{directory / RESULTS_FILE} was not written by concept-depth: it lacks format_version or identity. "
            "Pass the output directory of a run."
        )
    if results["format_version"] > FORMAT_VERSION:
        raise ProbingError(
            f"{directory} has format_version={results['format_version']}, but this release reads formats up to "
            f"{FORMAT_VERSION}. Upgrade concept-depth."
        )
    return results


def _read_subgroups(path: Path) -> pd.DataFrame:
    converters = dict.fromkeys(["column", "value"], unescape_cell)
    return pd.read_csv(path, converters=converters, keep_default_na=False, na_values=[""])


def _read_predictions(path: Path, classes: list[object]) -> pd.DataFrame:
    string_columns = ["text", "label", "prediction"] if classes and isinstance(classes[0], str) else ["text"]
    converters = dict.fromkeys([*string_columns, "word", "span", "response"], unescape_cell)
    return pd.read_csv(path, converters=converters, keep_default_na=False)
