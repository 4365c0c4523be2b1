"""The coverage and bias of `concept_depth` on synthetic activations whose true depth is known."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.stats import norm

import probing
from benchmarks.timing import print_header, print_row

LAYER_COUNT, FEATURE_COUNT = 24, 16
_LAYER_INDICES = np.arange(LAYER_COUNT)
# The distance between the class means at each layer, as a fraction of its maximum.
CURVE_SHAPES = {
    "step": (_LAYER_INDICES >= 8).astype(float),
    "ramp": np.clip((_LAYER_INDICES - 4) / 14, 0, 1),
    "hump": np.exp(-(((_LAYER_INDICES - 12) / 5) ** 2)),
}
# The maximum distance, in standard deviations. The Bayes-optimal scores are 0.73 and 0.93.
MAX_DISTANCES = {"weak": 1.2, "strong": 3.0}
# (row_count, rows_per_positive)
CLASS_BALANCES = {"balanced, 500 rows": (500, 2), "5% of 2,000 rows": (2000, 20), "5% of 1,000 rows": (1000, 20)}


def generate_activations(
    distances: np.ndarray, row_count: int, rows_per_positive: int, seed: int
) -> tuple[torch.Tensor, np.ndarray]:
    """Return activations [layers, rows, features] of two Gaussian classes that are `distances` apart, and labels."""
    labels = (np.arange(row_count) % rows_per_positive == 0).astype(int)
    activations = torch.randn(LAYER_COUNT, row_count, FEATURE_COUNT, generator=torch.Generator().manual_seed(seed))
    activations[..., 0] += torch.tensor(np.outer(distances, labels))
    return activations, labels


def simulate_run(
    distances: np.ndarray, row_count: int, rows_per_positive: int, seed: int
) -> tuple[probing.Result, np.ndarray]:
    """Fit default probes on two Gaussian classes. Return the result and each layer's closed-form population score."""
    activations, labels = generate_activations(distances, row_count, rows_per_positive, seed)
    result = probing.fit_probes(activations, labels, seed=seed)
    probes = result._run.probes
    weight = probes.probe.weight[:, 0].numpy()
    bias = probes.probe.bias[:, 0].numpy() + np.log(rows_per_positive - 1)
    weight_norm = np.linalg.norm(weight, axis=1)
    return result, (norm.cdf((weight[:, 0] * distances + bias) / weight_norm) + norm.cdf(-bias / weight_norm)) / 2


def measure_calibration(
    distances: np.ndarray, row_count: int, rows_per_positive: int, run_count: int, layers: Sequence[int] = ()
) -> tuple[float, float, float, float]:
    """Return the fraction of runs that report a depth and, over those, the coverage, bias and mean interval width.

    The true depth is the first layer at which the population score, averaged over the runs, reaches 90% of its maximum
    margin over chance. With `layers`, the estimates use only those layers, and the true depth still uses all.
    """
    results, population_scores = zip(
        *(simulate_run(distances, row_count, rows_per_positive, seed) for seed in range(run_count))
    )
    margin = np.mean(population_scores, 0) - 0.5
    true_layer = np.argmax(margin >= 0.9 * margin.max())
    if layers:
        results = [
            probing.fit_probes(activations[list(layers)], labels, layers=list(layers), depth=LAYER_COUNT, seed=seed)
            for seed in range(run_count)
            for activations, labels in [generate_activations(distances, row_count, rows_per_positive, seed)]
        ]
    estimates = [result.points.concept_depth for result in results if result.points.concept_depth]
    detection_rate = len(estimates) / run_count
    if not estimates or not distances.any():
        return detection_rate, np.nan, np.nan, np.nan
    low, high = np.transpose([estimate.layer_interval for estimate in estimates])
    bias = np.mean([estimate.layer for estimate in estimates]) - true_layer
    return detection_rate, np.mean((low <= true_layer) & (true_layer <= high)), bias, np.mean(high - low)


def run_benchmark(repeat_count: int) -> None:
    run_count = 200
    columns = "Curve", "Classes", "Detection rate", "Coverage", "Bias (layers)", "Interval width"
    print_header(f"Concept depth in simulation, {run_count} runs each", *columns)
    for class_balance, sizes in CLASS_BALANCES.items():
        for shape, fractions in CURVE_SHAPES.items():
            for strength, distance in MAX_DISTANCES.items():
                print_row(
                    f"{strength} {shape}", class_balance, *measure_calibration(distance * fractions, *sizes, run_count)
                )
        print_row("noise", class_balance, *measure_calibration(np.zeros(LAYER_COUNT), *sizes, run_count))
