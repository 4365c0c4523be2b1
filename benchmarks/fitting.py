"""Probe fitting against the fastest scikit-learn configuration that selects the same C and reaches the same optimum."""

from functools import partial

import numpy as np
import torch

from benchmarks import baseline, solvers
from benchmarks.timing import load_cached_activations, print_header, print_row, time_interleaved
from probing.config.schema import ProbeConfig
from probing.data.splitting.splits import Split
from probing.probes.cross_validation import SplitFitResult, fit_split
from probing.probes.optim import solver
from probing.probes.optim.losses import create_loss
from probing.probes.standardization import StandardizedData

# Where all layers would take many minutes, scikit-learn is timed on this many evenly spaced layers.
_SAMPLED_LAYER_COUNT = 6


def make_synthetic_activations(
    layer_count: int, row_count: int, feature_count: int, device: str = "cpu"
) -> tuple[torch.Tensor, np.ndarray]:
    """Return activations [layers, rows, features] that resemble a language model's, and binary labels.

    The spectrum follows a power law, four features are large outliers, and the class signal grows with depth.
    """
    generator = torch.Generator(device).manual_seed(0)
    randn = partial(torch.randn, generator=generator, device=device)
    labels = torch.arange(row_count, device=device) % 2
    activations = torch.empty(layer_count, row_count, feature_count, device=device)
    spectrum = torch.arange(1, feature_count + 1, device=device) ** -0.6
    for layer in range(layer_count):
        latents = randn(row_count, feature_count)
        latents[:, :64] += (2 * labels[:, None] - 1) * 0.25 * layer / layer_count
        activations[layer] = latents * spectrum @ randn(feature_count, feature_count)
        activations[layer, :, :4] = activations[layer, :, :4] * 300 + 5000
    return activations, labels.cpu().numpy()


def _fit_with_defaults(activations: torch.Tensor, labels: np.ndarray, split: Split) -> SplitFitResult:
    return fit_split(activations, torch.tensor(labels), split, create_loss(labels.max() + 1), ProbeConfig(), 5)


def _fit_at_fixed_C(activations: torch.Tensor, labels: np.ndarray, split: Split) -> torch.Tensor:
    """Standardize the training rows, fit one probe per layer at C = 1, and return each layer's objective."""
    data = StandardizedData.from_activations(
        activations, torch.tensor(labels), torch.tensor(split.train), create_loss(2), rescale=True
    )
    targets, penalty = data.targets[None], torch.ones(len(activations), 1, 1, 1)
    problem = solver.Problem(data.features, create_loss(2), targets, torch.ones_like(targets), penalty)
    return solver.solve_problem(problem, problem.build_initial_state()).objective[:, 0]


def _check_objectives(
    objectives: np.ndarray, activations: np.ndarray, labels: np.ndarray, baseline_fits: list[tuple]
) -> None:
    """Exit unless each layer's objective matches that of the (scaler, classifier, ...) tuple in `baseline_fits`."""
    expected = [solvers.compute_objective(layer, labels, *fit[:2]) for layer, fit in zip(activations, baseline_fits)]
    relative_excess = objectives / expected - 1
    if relative_excess.max() > solver.TOLERANCE or relative_excess.min() < -1e-3:
        raise SystemExit(f"The objectives of probing and scikit-learn have relative differences {relative_excess}.")


def _print_timing(name: str, fit_name: str, baseline_name: object, baseline_seconds: float, seconds: float) -> None:
    print_row(name, fit_name, baseline_name, baseline_seconds, seconds, baseline_seconds / seconds)


def _compare_default_fit(
    name: str, activations: torch.Tensor, labels: np.ndarray, split: Split, repeat_count: int, layer_step: int
) -> None:
    """Time the search, the probe and the control. scikit-learn is extrapolated from every `layer_step`-th layer."""
    layers = slice(layer_step // 2, None, layer_step)
    train_activations, train_labels = activations[layers][:, split.train].numpy(), labels[split.train]
    folds = split.search_folds
    expected_C = solvers.select_reference_C(train_activations, train_labels, folds)
    search_config = solvers.find_fastest_search(train_activations, train_labels, folds, expected_C)
    refit_config = solvers.find_fastest_fit(train_activations[::3], train_labels, expected_C[::3])

    def run_baseline(search_options: baseline.SolverOptions) -> list[tuple]:
        def fit_layer(layer: np.ndarray) -> tuple:
            return baseline.fit_layer(layer, train_labels, folds, search_options, refit_config.options)

        return solvers.run_with_threads(search_config.thread_count, lambda: list(map(fit_layer, train_activations)))

    (seconds, fit), (early_stopping_seconds, baseline_fits), (full_grid_seconds, _) = time_interleaved(
        repeat_count,
        partial(_fit_with_defaults, activations, labels, split),
        partial(run_baseline, search_config.options),
        partial(run_baseline, dict(search_config.options, stop_ratio=np.inf)),
    )
    C = fit.C[layers].numpy()
    matching_layers = np.flatnonzero(np.equal(1 / C, [probe.alpha for _, probe, _ in baseline_fits]))
    _check_objectives(
        fit.objective[layers].numpy()[matching_layers],
        train_activations[matching_layers],
        train_labels,
        [baseline_fits[index] for index in matching_layers],
    )
    _print_timing(name, "default", search_config, early_stopping_seconds * layer_step, seconds)
    _print_timing(name, "default", "the same, without early stopping", full_grid_seconds * layer_step, seconds)

    test_activations, test_labels = activations[layers][:, split.test].numpy(), labels[split.test]
    accuracy = ((fit.probe(activations)[layers][:, split.test, 0] > 0).numpy() == test_labels).mean(1)
    reference_fits = [
        solvers.fit_probe(layer, train_labels, layer_C, solvers.REFERENCE_OPTIONS)
        for layer, layer_C in zip(train_activations, expected_C)
    ]
    expected_accuracy = np.array(
        [
            classifier.score(scaler.transform(layer), test_labels)
            for layer, (scaler, classifier) in zip(test_activations, reference_fits)
        ]
    )
    standard_error = np.sqrt(expected_accuracy * (1 - expected_accuracy) / len(test_labels))
    max_z_score = (np.abs(accuracy - expected_accuracy) / standard_error).max()
    print_row(name, "", f"C matches a converged search in {sum(expected_C == C)} of {len(C)} layers", "", "", "")
    print_row(name, "", f"test accuracy is within {max_z_score:.2f} standard errors of that search", "", "", "")


def _compare_fixed_C(
    name: str, activations: torch.Tensor, labels: np.ndarray, split: Split, repeat_count: int, layer_step: int
) -> None:
    """Time one probe per layer at C = 1. scikit-learn is extrapolated from every `layer_step`-th layer."""
    layers = slice(layer_step // 2, None, layer_step)
    train_activations, train_labels = activations[layers][:, split.train].numpy(), labels[split.train]
    config = solvers.find_fastest_fit(train_activations[::3], train_labels, [1.0] * len(train_activations))

    def fit_baseline() -> list[solvers.FittedProbe]:
        return [solvers.fit_probe(layer, train_labels, 1.0, config.options) for layer in train_activations]

    (seconds, objectives), (baseline_seconds, baseline_fits) = time_interleaved(
        repeat_count,
        partial(_fit_at_fixed_C, activations, labels, split),
        partial(solvers.run_with_threads, config.thread_count, fit_baseline),
    )
    _check_objectives(objectives[layers].numpy(), train_activations, train_labels, baseline_fits)
    _print_timing(name, "fixed C", config, baseline_seconds * layer_step, seconds)


def _compare_word_labels(activations: torch.Tensor, labels: np.ndarray, split: Split, repeat_count: int) -> None:
    """Time the full default fit against one scikit-learn probe per layer, at the C that `probing` selected."""
    train_activations, train_labels = activations[:, split.train].numpy(), labels[split.train]
    C_values = _fit_with_defaults(activations, labels, split).C.tolist()
    fastest_config = solvers.find_fastest_fit(train_activations[5:6], train_labels, C_values[5:6])
    default_config = solvers.SolverConfig({"solver": "lbfgs", "tol": 1e-4, "dtype": "float32"}, 1)

    def run_baseline(config: solvers.SolverConfig) -> list[solvers.FittedProbe]:
        def fit_layer(layer: np.ndarray, C: float) -> solvers.FittedProbe:
            return solvers.fit_probe(layer, train_labels, C, config.options)

        return solvers.run_with_threads(config.thread_count, lambda: list(map(fit_layer, train_activations, C_values)))

    (seconds, fit), (converged_seconds, baseline_fits), (unconverged_seconds, _) = time_interleaved(
        repeat_count,
        partial(_fit_with_defaults, activations, labels, split),
        partial(run_baseline, fastest_config),
        partial(run_baseline, default_config),
    )
    _check_objectives(fit.objective.numpy(), train_activations, train_labels, baseline_fits)
    _print_timing("Treebank", "default, against fixed C", fastest_config, converged_seconds, seconds)
    _print_timing("Treebank", "default, against fixed C", f"defaults: {default_config}", unconverged_seconds, seconds)


def run_benchmark(repeat_count: int) -> None:
    columns = "Activations", "Fit", "Fastest scikit-learn configuration", "scikit-learn (s)", "probing (s)", "Speedup"
    print_header("Fitting", *columns)
    cities, train = load_cached_activations("smollm135m", "cities"), np.arange(3600)
    split = Split(train, np.arange(3600, 6000), train // 2 % 5, np.random.default_rng(0).permutation(train))
    layer_step = 24 // _SAMPLED_LAYER_COUNT
    for compare in (_compare_default_fit, _compare_fixed_C):
        compare("Cities", *cities, repeat_count, layer_step=1)
        compare("24 x 6,000 x 1,024", *make_synthetic_activations(24, 6000, 1024), split, repeat_count, layer_step)
    _compare_word_labels(*load_cached_activations("bert", "ewt"), repeat_count)
