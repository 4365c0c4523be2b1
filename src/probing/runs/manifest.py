"""The manifest of files written to an output directory, which protects the user's files from being overwritten.

A file is tracked if this package wrote it and it has not changed since. Only tracked files are replaced. The commands
import this module at startup, so it must not import slow libraries.
"""

import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from probing.runs.report_files import is_report_file
from probing.runtime.errors import ProbingError
from probing.runtime.files import check_writable, hash_bytes, hash_file, write_atomically

RESULTS_FILE = "results.json"  # Written last, so its presence marks a finished run.
UNFINISHED_FILE = "unfinished.txt"  # Contains the reason why a job has no results.
OUTPUT_DIRECTORY_HINT = "Choose another output directory (hydra.run.dir or hydra.sweep.dir)."
_RUN_OUTPUTS = (
    "layers.csv",
    "heads.csv",
    "predictions.csv",
    "responses.csv",
    "subgroups.csv",
    "probes.safetensors",
    "arrays.safetensors",
    "report.html",
    "figures",
    "tensorboard",
)
_MANIFEST_FILE = ".concept-depth.written"  # One line per write, with the content hash and the file name.
_BACKUP_DIRECTORY = ".concept-depth.replaced"


def write_tracked_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write each of `files` atomically. If any would overwrite an untracked file, write none and raise ProbingError."""
    check_files_tracked(directory, files)
    check_writable(directory, OUTPUT_DIRECTORY_HINT)
    for name in files.keys() - _read_manifest(directory).keys():
        if (directory / name).exists():
            _back_up_file(directory, name)
    with (directory / _MANIFEST_FILE).open("a", encoding="utf-8") as manifest:
        manifest.writelines(f"{hash_bytes(content)} {name}\n" for name, content in files.items())
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_bytes(content)


def replace_tracked_files(directory: Path, files: Mapping[str, bytes], patterns: Iterable[str]) -> None:
    """Write `files` as `write_tracked_files` does, and delete other tracked files that match the glob `patterns`."""
    paths = [path for pattern in patterns for path in directory.glob(pattern)]
    other_names = {path.relative_to(directory).as_posix() for path in paths} - files.keys()
    # Without a manifest, figures are recognized by the old report, so this must precede the write.
    stale_names = other_names.difference(_find_untracked_files(directory, other_names))
    write_tracked_files(directory, files)
    for name in stale_names - _read_manifest(directory).keys():
        _back_up_file(directory, name)
    for name in stale_names:
        (directory / name).unlink(missing_ok=True)


def check_files_tracked(directory: Path, names: Iterable[str]) -> None:
    """Raise ProbingError if any of `names` exists in `directory` and is not tracked."""
    untracked_names = _find_untracked_files(directory, names)
    if untracked_names:
        raise ProbingError(
            f"{directory / untracked_names[0]} was not written by concept-depth, or was modified afterward, and would "
            "be overwritten. Move or rename it."
        )


def check_run_directory(directory: Path) -> None:
    """Raise ProbingError unless a new run can be written to `directory`. An interrupted run's files may be replaced."""
    check_writable(directory, OUTPUT_DIRECTORY_HINT)
    conflicts = _list_run_files(directory)
    if (directory / UNFINISHED_FILE).exists():
        conflicts = _find_untracked_files(directory, [UNFINISHED_FILE, *conflicts])
    if conflicts:
        raise ProbingError(
            f"{directory} already has a {conflicts[0]} file, which the run would overwrite. {OUTPUT_DIRECTORY_HINT}"
        )


def check_sweep_directory(directory: Path, has_report: bool) -> None:
    """Raise ProbingError if `directory` contains a single run, or an untracked file that the report would overwrite."""
    if (directory / RESULTS_FILE).exists():
        raise ProbingError(
            f"{directory} contains a single run, so a sweep cannot be written to it. {OUTPUT_DIRECTORY_HINT}"
        )
    if has_report:
        check_files_tracked(directory, ["summary.csv", "report.html", "contrasts.csv"])


def clear_unfinished(directory: Path) -> None:
    """Delete the output files of an interrupted run."""
    check_run_directory(directory)
    for name in _list_run_files(directory):
        (directory / name).unlink()


def mark_unfinished(directory: Path, reason: str) -> None:
    """Record `reason` for the sweep report: in `directory`, or in `DIRECTORY.refused` if it contains other outputs."""
    marker_directory = directory if _can_write_marker(directory) else _get_refused_directory(directory)
    write_tracked_files(marker_directory, {UNFINISHED_FILE: f"{reason}\n".encode(errors="replace")})


def mark_started(directory: Path, reason: str) -> None:
    """Record the `reason` that remains if the job is killed, replacing the marker of any earlier attempt."""
    refused_directory = _get_refused_directory(directory)
    manifest_path = refused_directory / _MANIFEST_FILE
    if manifest_path.exists() and not _find_untracked_files(refused_directory, [UNFINISHED_FILE]):
        (refused_directory / UNFINISHED_FILE).unlink(missing_ok=True)
        manifest_path.unlink()
        with suppress(OSError):
            refused_directory.rmdir()
    if _can_write_marker(directory):
        mark_unfinished(directory, reason)


def _back_up_file(directory: Path, name: str) -> None:
    """Copy a file that is not in the manifest, and so has no hash to show whether the user edited it."""
    backup_path = directory / _BACKUP_DIRECTORY / f"{name}.old"
    backup_path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(directory / name, backup_path)


def _can_write_marker(directory: Path) -> bool:
    if (directory / RESULTS_FILE).exists() or _find_untracked_files(directory, [UNFINISHED_FILE]):
        return False
    return (directory / UNFINISHED_FILE).exists() or not _list_run_files(directory)


def _get_refused_directory(directory: Path) -> Path:
    return directory.with_name(f"{directory.name}.refused")


def _list_run_files(directory: Path) -> list[str]:
    paths = [path for name in _RUN_OUTPUTS for path in (directory / name, *(directory / name).rglob("*"))]
    return [path.relative_to(directory).as_posix() for path in paths if path.is_file() and path.suffix != ".partial"]


def _read_manifest(directory: Path) -> dict[str, set[str]]:
    """Return the hashes of every content that was written under each file name."""
    manifest_path = directory / _MANIFEST_FILE
    hashes: dict[str, set[str]] = {}
    for line in manifest_path.read_text("utf-8").splitlines() if manifest_path.exists() else ():
        content_hash, _, name = line.partition(" ")
        hashes.setdefault(name, set()).add(content_hash)
    return hashes


def _find_untracked_files(directory: Path, names: Iterable[str]) -> list[str]:
    """Return the `names` that exist in `directory` and are not tracked."""
    manifest = _read_manifest(directory)

    def is_tracked(name: str) -> bool:
        path = directory / name
        if not path.is_file():
            return False
        return hash_file(path) in manifest[name] if name in manifest else is_report_file(directory, name)

    return [name for name in names if (directory / name).exists() and not is_tracked(name)]
