"""Token-pooled probes with random labels and with labels that depend on length, and their peak memory by depth."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

import probing
from benchmarks.documents import build_documents, split_statements
from benchmarks.timing import PYTHIA, SMOLLM, print_header, print_row

_RUN_COUNT = 30
_OPTIONS = {"position": "all", "precision": "fp32"}


def _count_spurious_depths(statements: pd.DataFrame) -> int:
    texts, depth_count = build_documents(statements, 160, 2).text, 0
    for seed in range(_RUN_COUNT):
        labels = np.random.default_rng(seed).permutation(len(texts)) % 2
        depth_count += probing.probe(PYTHIA, texts, labels, seed=seed, **_OPTIONS).points.concept_depth is not None
    return depth_count


def _has_length_finding(statements: pd.DataFrame) -> bool:
    texts = pd.concat([build_documents(statements, 80, statement_count).text for statement_count in (2, 4)])
    result = probing.probe(PYTHIA, texts, np.arange(160) // 80, **_OPTIONS)
    return any(finding["kind"] == "length" for finding in result.summary["findings"])


def _measure_peak_gigabytes(arguments: list[str]) -> float:
    """Run `probing-train`, and sample its resident memory. `ru_maxrss` would include this process's memory."""
    process = psutil.Popen([Path(sys.executable).with_name("probing-train"), *arguments], stdout=subprocess.DEVNULL)
    peak_bytes = 0
    while process.poll() is None:
        peak_bytes = max(peak_bytes, process.memory_info().rss)
        time.sleep(0.01)
    if process.returncode:
        raise SystemExit(f"probing-train {' '.join(arguments)} failed.")
    return peak_bytes / 1e9


def run_benchmark(repeat_count: int) -> None:
    (statements,) = split_statements([])
    depth_count, has_finding = _count_spurious_depths(statements), _has_length_finding(statements)
    print_header("Controls of token-pooled probes", "Random labels with a depth", "Length labels get the finding")
    print_row(f"{depth_count} of {_RUN_COUNT}", has_finding)

    print_header("Peak memory of a token-pooled run", "Layers", "Memory (GB)")
    peaks = []
    with tempfile.TemporaryDirectory() as directory:
        build_documents(statements, 120, 6).to_csv(path := Path(directory, "documents.csv"), index=False)
        for layer_count in (6, 30):
            arguments = [f"model.name={SMOLLM}", f"dataset.path={path}", f"layers={list(range(layer_count))}"]
            arguments += ["position=all", "precision=fp32", f"hydra.run.dir={directory}/{layer_count}"]
            peaks.append(_measure_peak_gigabytes(arguments))
            print_row(layer_count, peaks[-1])
    # The tokens of 24 more layers would take 0.37 GB.
    if depth_count >= 0.1 * _RUN_COUNT or not has_finding or peaks[1] > peaks[0] + 0.1:
        raise SystemExit("A control of token-pooled probes failed.")
