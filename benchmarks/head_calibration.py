"""The accuracies of the 270 heads of SmolLM2-135M against a stored reference, and their peak on random labels."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import probing
from benchmarks.timing import load_preset, print_header, print_row
from probing.config.schema import Config

_RUN_COUNT, _ROW_COUNT = 40, 300


def compare_with_reference(cities_path: Path, layers: list[int]) -> np.ndarray:
    """Return, for each head of `layers`, the absolute difference from the reference's number of correct test rows."""
    reference = json.loads(Path(__file__).with_name("smollm135m_cities_heads.json").read_text())
    cities = pd.read_csv(cities_path)
    split = np.where(pd.factorize(cities.city)[0] % 5 >= 3, "test", "train")
    options = {"C": 0.1, "precision": "fp32", "layers": layers, "search_folds": 2, "resamples": 100}
    result = probing.probe("smollm135m", cities.statement, cities.label, site="attention_heads", split=split, **options)
    differences = result.heads.accuracy.to_numpy() - np.array(reference["accuracy"])[layers].ravel()
    return np.abs(differences * reference["test_rows"]).round()


def run_benchmark(repeat_count: int) -> None:
    _, prompts = load_preset("cities", _ROW_COUNT)
    row_differences = compare_with_reference(Path(Config().data_dir, "cities.csv"), list(range(30)))
    print_header("Head accuracies against scikit-learn", "Heads", "Equal", "Largest difference (test rows)")
    print_row(len(row_differences), (row_differences == 0).sum(), row_differences.max())
    if row_differences.max() > 2:
        raise SystemExit("The accuracy of a head differs from the reference by more than two test rows.")

    peaks, maximum_scores, has_depth = [], [], []
    for seed in range(_RUN_COUNT):
        labels = np.random.default_rng(seed).permutation(len(prompts)) % 2
        result = probing.probe("smollm135m", prompts, labels, site="attention_heads", seed=seed)
        peaks.append(result.summary["peak"]["value"])
        maximum_scores.append(result.heads.accuracy.max())
        has_depth.append(result.points.concept_depth is not None)
    standard_error = np.std(peaks, ddof=1) / np.sqrt(_RUN_COUNT)
    columns = "Mean peak", "Standard error", "Runs without a depth", "Mean of the highest test score of any head"
    print_header(f"Random labels, {len(result.heads)} heads, {len(prompts)} rows, {_RUN_COUNT} runs", *columns)
    print_row(np.mean(peaks), standard_error, _RUN_COUNT - sum(has_depth), np.mean(maximum_scores))
    if abs(np.mean(peaks) - 0.5) > 3 * standard_error or np.mean(has_depth) > 0.1:
        raise SystemExit("The peak differs from chance, or more than 10% of the runs report a depth.")
