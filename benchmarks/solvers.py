"""A search for the fastest scikit-learn solver, dtype, tolerance and thread count that give a required result."""

import math
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import joblib
import numpy as np
from scipy.special import logsumexp
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from benchmarks import baseline
from benchmarks.baseline import SolverOptions
from benchmarks.timing import time_call
from probing.probes.optim.solver import TOLERANCE

REFERENCE_OPTIONS = {"solver": "newton-cg", "tol": 1e-9, "dtype": "float64"}
_SOLVER_NAMES = "newton-cg", "lbfgs", "newton-cholesky"
MIN_C_AGREEMENT = 0.95  # The fraction of layers in which a search must select the same C as a converged search.

FittedProbe = tuple[StandardScaler, LogisticRegression]


class SolverConfig(NamedTuple):
    options: SolverOptions
    thread_count: int

    def __str__(self) -> str:
        return "{solver}, {dtype}, tol {tol:g}".format(**self.options) + f", threads: {self.thread_count}"


def run_with_threads(thread_count: int, function: Callable[[], Any]) -> Any:
    """Call `function` with at most `thread_count` threads, and suppress its warnings."""
    with threadpool_limits(thread_count), warnings.catch_warnings(action="ignore"):
        return function()


def fit_probe(activations: np.ndarray, labels: np.ndarray, C: float, options: SolverOptions) -> FittedProbe:
    """Standardize one layer's `activations` [rows, features], and fit a logistic regression at a fixed `C`."""
    scaler = StandardScaler()
    features = scaler.fit_transform(activations.astype(options["dtype"], copy=False))
    return scaler, baseline.create_classifier(options, alpha=1 / C).fit(features, labels)


def compute_objective(
    activations: np.ndarray, labels: np.ndarray, scaler: StandardScaler, classifier: LogisticRegression
) -> float:
    """Return the summed cross-entropy of a fitted classifier plus its L2 penalty, computed in float64."""
    coef = classifier.coef_.astype(float)
    logits = scaler.transform(activations.astype(float)) @ coef.T + classifier.intercept_
    logits = np.hstack([0 * logits, logits]) if len(coef) == 1 else logits
    losses = logsumexp(logits, 1) - logits[np.arange(len(labels)), labels]
    return float(losses.sum() + classifier.alpha * (coef**2).sum() / 2)


def find_fastest_fit(activations: np.ndarray, labels: np.ndarray, C_values: Collection[float]) -> SolverConfig:
    """Return the fastest configuration whose objective is within the `TOLERANCE` of `probing` of the optimum.

    `activations` is [layers, rows, features], and `C_values` has one value per layer.
    """

    def fit_layers(options: SolverOptions) -> list[FittedProbe]:
        return [fit_probe(layer, labels, C, options) for layer, C in zip(activations, C_values)]

    def compute_objectives(probes: list[FittedProbe]) -> np.ndarray:
        return np.array([compute_objective(layer, labels, *probe) for layer, probe in zip(activations, probes)])

    def is_converged(probes: list[FittedProbe]) -> bool:
        return (compute_objectives(probes) / optimum - 1).max() <= TOLERANCE

    optimum = compute_objectives(run_with_threads(2, partial(fit_layers, REFERENCE_OPTIONS)))
    solver_names = _select_solvers(activations, labels)
    return _find_fastest_config(fit_layers, is_converged, (1e-4, 1e-5, 1e-6, 1e-7), solver_names)


def select_reference_C(activations: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return each layer's C from a search that solves every value of C to convergence on every fold."""
    options = {"solver": "newton-cg", "tol": 1e-6, "stop_ratio": math.inf}
    return run_with_threads(1, partial(_select_C_per_layer, activations, labels, folds, options))


def find_fastest_search(
    activations: np.ndarray,
    labels: np.ndarray,
    folds: np.ndarray,
    expected_C: np.ndarray,
    min_agreement: float = MIN_C_AGREEMENT,
) -> SolverConfig:
    """Return the fastest configuration whose search selects `expected_C` in a fraction `min_agreement` of the layers.

    As in `probing`, the fits need not converge, and the search stops once the validation loss has clearly increased.
    """
    return _find_fastest_config(
        partial(_select_C_per_layer, activations, labels, folds),
        lambda selected_C: np.mean(selected_C == expected_C) >= min_agreement,
        (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5),
        _select_solvers(activations, labels),
        stop_ratio=1.1,
    )


def _select_solvers(activations: np.ndarray, labels: np.ndarray) -> Sequence[str]:
    """Omit newton-cholesky where its Hessian is too large: with many classes, or far more features than rows."""
    is_small = labels.max() == 1 and activations.shape[2] <= 4 * activations.shape[1]
    return _SOLVER_NAMES if is_small else _SOLVER_NAMES[:2]


def _select_C_per_layer(
    activations: np.ndarray, labels: np.ndarray, folds: np.ndarray, options: SolverOptions
) -> np.ndarray:
    return np.array(
        [baseline.select_C(StandardScaler().fit_transform(layer), labels, folds, options) for layer in activations]
    )


def _find_fastest_config(
    solve: Callable[[SolverOptions], Any],
    is_acceptable: Callable[[Any], bool],
    tolerances: Sequence[float],
    solver_names: Sequence[str] = _SOLVER_NAMES,
    **fixed_options: float,
) -> SolverConfig:
    """Find each solver's loosest tolerance with an acceptable result, and return the fastest such configuration."""
    configs_by_seconds = {math.inf: SolverConfig(REFERENCE_OPTIONS, 2)}
    for solver_name in solver_names:
        for tolerance in tolerances:
            options = {"solver": solver_name, "tol": tolerance, "dtype": "float32", **fixed_options}
            seconds, result = time_call(partial(run_with_threads, 1, partial(solve, options)))
            if is_acceptable(result):
                configs_by_seconds[seconds] = SolverConfig(options, 1)
                # On two threads, the two BLAS libraries that lbfgs uses contend for cores, and it is many times slower.
                for thread_count in {2, max(2, joblib.cpu_count() // 2)} if solver_name != "lbfgs" else ():
                    seconds, _ = time_call(partial(run_with_threads, thread_count, partial(solve, options)))
                    configs_by_seconds[seconds] = SolverConfig(options, thread_count)
                break
            if seconds > min(configs_by_seconds):  # A tighter tolerance would be slower still.
                break
    return configs_by_seconds[min(configs_by_seconds)]
