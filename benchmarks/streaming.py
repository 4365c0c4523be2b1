"""The default job on SmolLM2-1.7B in fp32, with streamed and with resident weights. Each job is a new process."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.timing import print_header, print_row, time_interleaved

_EXECUTIONS = ("resident", "streamed")


def measure_peak_memory(execution: str) -> float:
    """Run the job with an empty cache, and return its peak resident memory in GB."""
    with tempfile.TemporaryDirectory() as directory:
        overrides = ["model=smollm1.7b", "precision=fp32", "trainer.accelerator=cpu", f"model.execution={execution}"]
        paths = [f"cache_dir={directory}/cache", f"hydra.run.dir={directory}/run"]
        command = [str(Path(sys.executable).with_name("probing-train")), *overrides, *paths]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"The job with model.execution={execution} failed.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def run_benchmark(repeat_count: int) -> None:
    results = time_interleaved(repeat_count, *(partial(measure_peak_memory, execution) for execution in _EXECUTIONS))
    print_header("The default job, SmolLM2-1.7B in fp32", "model.execution", "Seconds", "Peak memory (GB)")
    for execution, (seconds, peak_memory) in zip(_EXECUTIONS, results):
        print_row(execution, seconds, peak_memory)
