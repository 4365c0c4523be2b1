"""The names that the caller of `probing.compare` gives to runs, which need not be valid directory names."""

import json
from collections.abc import Mapping
from pathlib import Path

from probing.runs.manifest import write_tracked_files
from probing.runtime.errors import ProbingError

_NAMES_FILE = "run_names.json"


def read_run_names(directory: Path) -> dict[str, str]:
    """Return the names that are stored in the sweep directory `directory`, indexed by job name."""
    path = directory / _NAMES_FILE
    try:
        names = json.loads(path.read_bytes()) if path.exists() else {}
        return {job_name: str(name) for job_name, name in names.items()}
    except (ValueError, AttributeError):
        raise ProbingError(f"{path} must be a JSON object that maps run directories to names.") from None


def write_run_names(directory: Path, names: Mapping[str, str]) -> None:
    """Add `names` to those that are stored in `directory`, so that `probing-report` uses them too."""
    stored_names = read_run_names(directory)
    if not names.items() <= stored_names.items():
        write_tracked_files(directory, {_NAMES_FILE: json.dumps({**stored_names, **names}, indent=2).encode()})
