"""The size of a run's page, and the time until Chromium has drawn it, for up to 100,000 test rows."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from playwright.sync_api import Page, sync_playwright

import probing
from benchmarks.timing import print_header, print_row, time_call, time_interleaved
from probing.reporting.html.run_page import render_run_report
from probing.runs.record import Run

LAYER_COUNT = 32
FITTED_TEST_ROWS = 1000
TEST_ROW_COUNTS = (1000, 100_000)
WORDS_PER_TEXT = 30


def fit_run(task: str) -> Run:
    """Fit probes on synthetic activations whose signal increases with the layer."""
    rng = np.random.default_rng(0)
    targets = rng.normal(size=2 * FITTED_TEST_ROWS)
    activations = rng.normal(size=(LAYER_COUNT, len(targets), 8))
    activations[..., 0] += np.outer(np.linspace(0, 3, LAYER_COUNT), targets)
    split = ["test"] * FITTED_TEST_ROWS + ["train"] * FITTED_TEST_ROWS
    labels = targets if task == "regression" else targets > 0
    return probing.fit_probes(activations, labels, split=split, task=task, C=1, resamples=100)._run


def resample_test_rows(run: Run, row_count: int) -> Run:
    """Return `run` with `row_count` test rows. Their texts are random, so that they compress less than real ones."""
    rng, rows = np.random.default_rng(0), np.arange(row_count)
    indices = np.r_[rows[:FITTED_TEST_ROWS], rng.integers(FITTED_TEST_ROWS, size=row_count - FITTED_TEST_ROWS)]
    words = np.array([f"{number:x}" for number in rng.integers(2**20, size=10_000)], object)
    texts = list(map(" ".join, words[rng.integers(len(words), size=(row_count, WORDS_PER_TEXT))]))
    array_indices = run.arrays.rows.argsort()[indices]
    arrays = replace(
        run.arrays,
        rows=rows,
        targets=run.arrays.targets[array_indices],
        decisions=run.arrays.decisions[:, array_indices],
    )
    return replace(run, predictions=run.predictions.iloc[indices].assign(row=rows, text=texts), arrays=arrays)


def open_page(page: Page, path: Path) -> None:
    page.goto(path.as_uri())
    page.wait_for_selector("main[aria-busy=false]")


def run_benchmark(repeat_count: int) -> None:
    title = f"A run's page with {LAYER_COUNT} layers, and {WORDS_PER_TEXT} words in each text"
    print_header(title, "Task", "Test rows", "Page, MB", "Rendering with figures, s", "Opening, s")
    with TemporaryDirectory() as directory, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        path = Path(directory, "report.html")
        for task in ("classification", "regression"):
            run = fit_run(task)
            for row_count in TEST_ROW_COUNTS:
                render_seconds, files = time_call(partial(render_run_report, resample_test_rows(run, row_count), False))
                path.write_bytes(files["report.html"])
                ((open_seconds, _),) = time_interleaved(repeat_count, partial(open_page, page, path))
                assert f"{row_count:,} test rows" in page.inner_text("#error-count")
                print_row(task, f"{row_count:,}", path.stat().st_size / 1e6, render_seconds, open_seconds)
