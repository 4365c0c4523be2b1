"""The `probing-report` command."""

__lazy_modules__ = ["probing.pipeline.saving", "probing.reporting.terminal"]

import argparse
import sys
from pathlib import Path

from probing.cli.process import disable_thread_spinning
from probing.pipeline.saving import write_run_report, write_sweep_report
from probing.reporting.terminal import print_paths, print_sweep
from probing.runs.manifest import RESULTS_FILE
from probing.runtime.errors import exit_on_user_error
from probing.runtime.escaping import escape_control_characters


def write_report() -> None:
    """Write the report of the run or sweep directory that `sys.argv` specifies."""
    parser = argparse.ArgumentParser("probing-report", description="Write the report of a run or a sweep.")
    parser.add_argument("directory", type=Path, metavar="DIR", help="run directory, or a directory that contains runs")
    directory = parser.parse_args().directory
    disable_thread_spinning()
    with exit_on_user_error():
        if (directory / RESULTS_FILE).exists():
            write_run_report(directory)
            print_paths(directory)
        else:
            sweep = write_sweep_report(directory)
            for name, reason in sweep.failures.items():
                print(escape_control_characters(f"{name} has no result. {reason.strip()}"), file=sys.stderr)
            print_sweep(sweep, directory)
