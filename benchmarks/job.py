"""The default job on Cities against the baseline script, each in a new process with an empty cache."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers

import probing
from benchmarks import solvers
from benchmarks.extraction import find_fastest_batch_size
from benchmarks.timing import SMOLLM, load_preset, print_header, print_row, run_command, time_interleaved
from probing.config.presets import build_config
from probing.data.splitting.splits import make_splits


def run_benchmark(repeat_count: int) -> None:
    examples, prompts = load_preset("cities")
    (split,) = make_splits(examples, build_config())
    folds = np.full(len(examples), -1)
    folds[split.train] = split.search_folds
    base_model = transformers.AutoModel.from_pretrained(SMOLLM, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    batch_size = find_fastest_batch_size(base_model, tokenizer, prompts[::6], (16, 32, 64), reuse_prefix=True)
    activations = probing.extract(SMOLLM, prompts, precision="fp32")[:, split.train].numpy()
    labels = examples.targets[split.train]
    expected_C = solvers.select_reference_C(activations, labels, split.search_folds)
    search_config = solvers.find_fastest_search(activations, labels, split.search_folds, expected_C, min_agreement=1.0)
    refit_config = solvers.find_fastest_fit(activations[::3], labels, expected_C[::3])

    with tempfile.TemporaryDirectory() as directory:
        table_path, run_directory = Path(directory, "rows.csv"), Path(directory, "run")
        table = pd.DataFrame({"prompt": prompts, "label": examples.targets, "group": examples.groups, "fold": folds})
        table.to_csv(table_path)

        def run_probing() -> np.ndarray:
            shutil.rmtree(run_directory, ignore_errors=True)
            paths = f"cache_dir={run_directory}/cache", f"hydra.run.dir={run_directory}"
            run_command("train", "dataset=cities", "trainer.accelerator=cpu", *paths)
            return pd.read_csv(run_directory / "layers.csv").accuracy.to_numpy()

        def run_baseline() -> list[float]:
            solver_options = json.dumps(search_config.options), json.dumps(refit_config.options)
            arguments = [SMOLLM, table_path, batch_size, *solver_options, search_config.thread_count]
            environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
            command = [sys.executable, "-m", "benchmarks.baseline", *map(str, arguments)]
            return json.loads(subprocess.run(command, capture_output=True, check=True, env=environment).stdout)

        (probing_seconds, accuracy), (baseline_seconds, baseline_accuracy) = time_interleaved(
            repeat_count, run_probing, run_baseline
        )
    row_difference = np.abs(accuracy - baseline_accuracy).max() * len(split.test)
    if row_difference > 2.001:
        raise SystemExit(f"The baseline's accuracy differs from probing's by {row_difference:.0f} test rows (limit 2).")
    print_header("The full job on Cities, including startup", "Baseline (s)", "probing (s)", "Speedup")
    print_row(baseline_seconds, probing_seconds, baseline_seconds / probing_seconds)
