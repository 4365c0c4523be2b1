"""Reading and writing a run's output directory."""

import json
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock

from probing.config.schema import Config
from probing.config.settings import get_settings
from probing.runs.manifest import (
    OUTPUT_DIRECTORY_HINT,
    RESULTS_FILE,
    UNFINISHED_FILE,
    clear_unfinished,
    write_tracked_files,
)
from probing.runs.migrations.format_1 import migrate_format_1
from probing.runs.migrations.format_2 import migrate_format_2
from probing.runs.record import Run
from probing.runs.response_table import RESPONSES_FILE
from probing.runs.serialization import build_layer_table, deserialize_run, serialize_run
from probing.runs.stored import FORMAT_VERSION, read_stored_run, translate_corruption_errors
from probing.runtime.checksums import serialize_with_checksum
from probing.runtime.errors import ProbingError
from probing.runtime.spreadsheet import to_csv_bytes

INTERRUPTED_WRITE_REASON = b"The job stopped while writing its output files.\n"


def find_finished_run(
    directory: Path, identity: str, config: Config, original_format_version: int = FORMAT_VERSION
) -> Run | None:
    """Return the finished run in `directory`, or None if there is none.

    Raises:
        ProbingError: If the run in `directory` does not match `identity`, `config` and `original_format_version`.
    """
    if not (directory / RESULTS_FILE).exists():
        return None
    run = load_run(directory)
    # The identity covers only a run's inputs, and each format corrects how some results are computed from them.
    if run.original_format_version != original_format_version:
        raise ProbingError(
            f"{directory} holds a different run: it was computed by a release with format "
            f"{run.original_format_version}, whose results can differ from those of format {original_format_version}. "
            f"It is unchanged, and can still be loaded. {OUTPUT_DIRECTORY_HINT} Or move the existing run elsewhere."
        )
    # The identity omits settings at their default values, and defaults may change between releases.
    if run.identity != identity or get_settings(run.config) != get_settings(config):
        raise ProbingError(
            f"{directory} holds a different run: its settings, data or model differ. {OUTPUT_DIRECTORY_HINT}"
        )
    return run


def write_run(run: Run, reports: Mapping[str, bytes], directory: Path) -> None:
    """Write `run` and its rendered `reports`, which are keyed by relative path, to `directory`."""
    stored = serialize_run(run)
    files = {
        "layers.csv": to_csv_bytes(build_layer_table(run)),
        **({"heads.csv": to_csv_bytes(run.heads.to_table())} if run.heads else {}),
        "predictions.csv": to_csv_bytes(stored.predictions),
        "probes.safetensors": serialize_with_checksum(
            stored.probe_arrays, {key: json.dumps(value) for key, value in stored.metadata.items()}
        ),
        "arrays.safetensors": serialize_with_checksum(stored.arrays, {}),
        **({} if stored.subgroups is None else {"subgroups.csv": to_csv_bytes(stored.subgroups)}),
        **({} if stored.responses is None else {RESPONSES_FILE: to_csv_bytes(stored.responses)}),
        **reports,
        # This file must be last, because it marks the run as finished.
        RESULTS_FILE: json.dumps(stored.results, indent=1, allow_nan=False).encode(),
    }
    with FileLock(directory / ".concept-depth.lock"):
        if find_finished_run(directory, run.identity, run.config, run.original_format_version):
            return  # Another process has written the same run.
        clear_unfinished(directory)
        write_tracked_files(directory, {UNFINISHED_FILE: INTERRUPTED_WRITE_REASON, **files})
        (directory / UNFINISHED_FILE).unlink()


def load_run(directory: Path) -> Run:
    """Load the run in `directory`, migrating an older format in memory."""
    stored = read_stored_run(directory)
    with translate_corruption_errors(directory):
        if stored.results["format_version"] == 1:
            migrate_format_1(stored)
        if stored.results["format_version"] <= 2:
            migrate_format_2(stored)
        return deserialize_run(stored)
