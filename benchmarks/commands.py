"""The default job in a new process: alone, concurrently with a second job, and with a warm cache or an early exit."""

import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch
from uuid import uuid4

from benchmarks.timing import print_header, print_row, run_command, time_interleaved


def run_benchmark(repeat_count: int) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        (directory / "invalid.csv").write_text("text,other\na,1\n")

        def run_job(cache_name: str = "", run_name: str = "") -> None:
            """Run the default job. An empty name selects a new directory."""
            cache_directory, run_directory = (f"{directory}/{name or uuid4()}" for name in (cache_name, run_name))
            run_command("train", f"cache_dir={cache_directory}", f"hydra.run.dir={run_directory}")

        def run_concurrent_jobs() -> None:
            with ThreadPoolExecutor() as pool:
                list(pool.map(run_job, ["", ""]))

        def run_with_spin_waiting() -> None:
            with patch.dict(os.environ, GOMP_SPINCOUNT="300000"):  # This is OpenMP's default.
                run_job()

        def run_with_invalid_file() -> None:
            with suppress(subprocess.CalledProcessError):
                run_command("train", f"dataset.path={directory}/invalid.csv", f"hydra.run.dir={directory}/invalid")

        run_job("cache", "first")
        cases = {
            "empty cache": run_job,
            "... with spin-waiting threads": run_with_spin_waiting,
            "... two concurrent jobs": run_concurrent_jobs,
            "warm cache": partial(run_job, "cache"),
            "probing-report": partial(run_command, "report", directory / "first"),
            "invalid data file": run_with_invalid_file,
            "--help": partial(run_command, "train", "--help"),
        }
        print_header("The default job", "Command", "Seconds")
        for title, (seconds, _) in zip(cases, time_interleaved(repeat_count, *cases.values())):
            print_row(title, seconds)
