"""The saving stage: writing runs and sweeps with their reports, and regenerating the reports."""

__lazy_modules__ = ["probing.reporting.tensorboard"]

import time
from dataclasses import replace
from pathlib import Path

from probing.reporting.figures.style import select_png_files
from probing.reporting.html.run_page import render_run_report
from probing.reporting.html.sweep_page import render_sweep_report
from probing.reporting.tensorboard import render_event_files
from probing.runs.directory import find_finished_run, load_run, write_run
from probing.runs.manifest import check_run_directory, check_sweep_directory, replace_tracked_files, write_tracked_files
from probing.runs.record import Run
from probing.sweeps.run_names import write_run_names
from probing.sweeps.sweep import Sweep

_OPTIONAL_SWEEP_FILES = ("figures/*", "contrasts.csv", "cosines.csv")  # Which of these exist depends on the runs.


def save_run(run: Run, directory: Path, start_time: float | None = None, in_sweep: bool = False) -> None:
    """Write `run` and its reports to `directory`, unless the directory already contains that run.

    If `start_time` (a `time.perf_counter` value) is set, the stored `seconds.total` includes rendering the reports.
    """
    if find_finished_run(directory, run.identity, run.config, run.original_format_version):
        return
    check_run_directory(directory)
    reports = render_run_report(run, in_sweep)
    reports.update(render_event_files(run, select_png_files(reports)))
    if start_time is not None:
        run = replace(run, seconds=replace(run.seconds, total=time.perf_counter() - start_time))
    write_run(run, reports, directory)


def save_sweep(sweep: Sweep, directory: Path) -> None:
    """Write each run of `sweep` to the subdirectory with its job name, then write the sweep report."""
    check_sweep_directory(directory, has_report=True)
    for job_name, run in sweep.runs.items():
        save_run(run, directory / job_name, in_sweep=True)
    write_run_names(directory, sweep.names)
    write_sweep_report(directory)


def write_run_report(directory: Path) -> None:
    """Regenerate the report of the run that is stored in `directory`."""
    in_sweep = all((directory.resolve().parent / name).exists() for name in ("report.html", "summary.csv"))
    write_tracked_files(directory, render_run_report(load_run(directory), in_sweep))


def write_sweep_report(directory: Path) -> Sweep:
    """Write the report that compares all runs below `directory`, and return their sweep."""
    sweep = Sweep.from_directory(directory)
    replace_tracked_files(directory, render_sweep_report(sweep, name=directory.resolve().name), _OPTIONAL_SWEEP_FILES)
    return sweep
