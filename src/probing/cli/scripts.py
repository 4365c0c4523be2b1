"""The console scripts. Each runs one command and then terminates the process."""

import atexit
import gc
import os
import sys
from pathlib import Path
from pkgutil import resolve_name


def run_train() -> None:
    """Run `probing-train`."""
    _run_command("probing.cli.train:train")


def run_extract() -> None:
    """Run `probing-extract`."""
    _run_command("probing.cli.train:extract")


def run_report() -> None:
    """Run `probing-report`."""
    _run_command("probing.cli.report:write_report")


def run_apply() -> None:
    """Run `probing-apply`."""
    _run_command("probing.cli.apply:apply_probes")


def run_export() -> None:
    """Run `probing-export`."""
    _run_command("probing.cli.export:export_probe")


def enable_huge_pages() -> None:
    """Make torch allocate large tensors in huge pages on Linux. Call this before torch allocates any tensor.

    Each large tensor is mapped anew, and with 4 KB pages its page faults take longer than filling it.
    """
    if Path("/sys/kernel/mm/transparent_hugepage").exists():  # torch warns if the kernel lacks them.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def _run_command(function_name: str) -> None:
    """Import and call the function `module:name`, then exit without the interpreter's teardown.

    The libraries create about a million long-lived objects. Scanning them during the imports and deallocating them at
    exit takes two seconds each. `gc.freeze` would avoid both, but makes nanobind extensions report leaks at exit.
    """
    exit_status = 1

    @atexit.register  # Handlers run in reverse order, so those of all modules imported below run before this one.
    def exit_without_teardown() -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_status)

    gc.set_threshold(200_000)
    enable_huge_pages()
    try:
        resolve_name(function_name)()
    except SystemExit as error:
        exit_status = error.code if isinstance(error.code, int) else int(error.code is not None)
        raise
    exit_status = 0
