"""The fit of the 270 attention heads of SmolLM2-135M, against scikit-learn with the same search and selection."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import joblib
import numpy as np
import torch
from sklearn.preprocessing import StandardScaler

from benchmarks import baseline, solvers
from benchmarks.baseline import SolverOptions
from benchmarks.timing import build_preset_config, print_header, print_row, time_interleaved
from probing.config.schema import ProbeConfig
from probing.data.loading import load_examples
from probing.data.preparation import prepare_data
from probing.data.splitting.splits import Split
from probing.extraction.storage.activations import Activations
from probing.pipeline.extraction import create_extractor
from probing.probes.heads import HeadFitResult, fit_heads, split_heads
from probing.probes.optim.losses import create_loss
from probing.probes.optim.solver import TOLERANCE

_SAMPLED_HEAD_STEP = 10  # scikit-learn's fastest configuration is selected on every tenth head.
_MAX_SELECTION_LOSS_RATIO = 1.02  # Two coarse searches may select different heads if their losses are this close.


class _BaselineHead(NamedTuple):
    probe: solvers.FittedProbe
    search_loss: float
    control_loss: float


def load_head_activations() -> tuple[Activations, np.ndarray, Split]:
    """Return the cached activations of the heads on Cities, the labels and the default split."""
    config = build_preset_config(model="smollm135m", dataset="cities")
    config.site = "attention_heads"
    data = prepare_data(load_examples(config.dataset, config), config, [])
    return create_extractor(data, config).extract_activations(data.rows), data.rows.targets, data.splits[0]


def _cross_validate(
    features: np.ndarray, labels: np.ndarray, folds: np.ndarray, options: SolverOptions, grid: list[float]
) -> list[float]:
    """Return the held-out losses along `grid`, with warm starts, until one exceeds the minimum by the stop ratio."""
    fold_data = [(features[folds != fold], labels[folds != fold], folds == fold) for fold in np.unique(folds)]
    classifiers, losses = [baseline.create_classifier(options, warm_start=True) for _ in fold_data], []
    for C in grid:
        losses.append(0.0)
        for classifier, (train_features, train_labels, is_held_out) in zip(classifiers, fold_data):
            classifier.set_params(alpha=1 / C).fit(train_features, train_labels)
            logits = features[is_held_out] @ classifier.coef_[0] + classifier.intercept_
            losses[-1] += np.logaddexp(0, logits * (1 - 2 * labels[is_held_out])).sum()
        if losses[-1] > options["stop_ratio"] * min(losses):
            break
    return losses


def _fit_baseline_layer(
    heads: np.ndarray, labels: np.ndarray, split: Split, search_options: SolverOptions, refit_options: SolverOptions
) -> list[_BaselineHead]:
    """Fit each of `heads` [heads, training rows, features]. The control is refitted only on its selected head."""
    control_labels, results, control_arguments = labels[split.control_indices], [], []
    for head in heads:
        scaler = StandardScaler()
        features = scaler.fit_transform(head)
        losses = _cross_validate(features, labels, split.search_folds, search_options, baseline.C_GRID)
        C = baseline.C_GRID[np.argmin(losses)]
        (control_loss,) = _cross_validate(features, control_labels, split.search_folds, search_options, [C])
        probe = baseline.create_classifier(refit_options, alpha=1 / C).fit(features, labels)
        results.append(_BaselineHead((scaler, probe), min(losses), control_loss))
        control_arguments.append((features, C))
    features, C = control_arguments[np.argmin([result.control_loss for result in results])]
    baseline.create_classifier(refit_options, alpha=1 / C).fit(features, control_labels)
    return results


def _check_results(fit: HeadFitResult, expected: list[_BaselineHead], heads: np.ndarray, labels: np.ndarray) -> str:
    """Exit unless `fit` has the objectives and the best heads of `expected`. Return a description of the agreement."""
    has_same_C = np.isclose(1 / fit.C.numpy(), [head.probe[1].alpha for head in expected])
    objectives = [solvers.compute_objective(values, labels, *head.probe) for values, head in zip(heads, expected)]
    relative_excess = (fit.objective.numpy() / objectives - 1)[has_same_C]
    losses = np.reshape([head.search_loss for head in expected], (len(fit.best_heads), -1))
    loss_ratios = losses[np.arange(len(losses)), fit.best_heads] / losses.min(1)
    if has_same_C.mean() < 0.9 or relative_excess.max() > TOLERANCE or relative_excess.min() < -1e-3:
        raise SystemExit(f"C matches in {has_same_C.mean():.0%} of heads, and objectives differ by {relative_excess}.")
    if loss_ratios.max() > _MAX_SELECTION_LOSS_RATIO:
        raise SystemExit(f"The selected heads have {loss_ratios} times the lowest loss of scikit-learn.")
    return (
        f"Both select the same C in {has_same_C.sum()} of {len(heads)} heads, and the same head in "
        f"{(loss_ratios == 1).sum()} of {len(losses)} layers."
    )


def run_benchmark(repeat_count: int) -> None:
    activations, labels, split = load_head_activations()
    assert activations.head_shapes
    tensor, shapes = activations.to_tensor(), list(activations.head_shapes.values())
    heads, train_labels = split_heads(tensor, shapes)[:, split.train].numpy(), labels[split.train]

    sample, folds = heads[::_SAMPLED_HEAD_STEP], split.search_folds
    expected_C = solvers.select_reference_C(sample, train_labels, folds)
    search_config = solvers.find_fastest_search(sample, train_labels, folds, expected_C)
    refit_config = solvers.find_fastest_fit(sample, train_labels, expected_C)
    options = {"search_options": search_config.options, "refit_options": refit_config.options}
    fit_layer = partial(_fit_baseline_layer, labels=train_labels, split=split, **options)
    layer_fits: list[Callable[[], object]] = [partial(fit_layer, layer) for layer in np.split(heads, len(shapes))]

    def run_baseline(process_count: int, thread_count: int) -> list[_BaselineHead]:
        jobs = (joblib.delayed(solvers.run_with_threads)(thread_count, fit) for fit in layer_fits)
        return [head for layer in joblib.Parallel(process_count)(jobs) for head in layer]

    core_count = torch.get_num_threads()
    joblib.Parallel(core_count)(joblib.delayed(fit)() for fit in layer_fits[: 2 * core_count])  # Starts the workers.
    (seconds, (_, fit)), (serial_seconds, expected), (parallel_seconds, _) = time_interleaved(
        repeat_count,
        partial(fit_heads, tensor, shapes, torch.tensor(labels), split, create_loss(2), ProbeConfig(), 5),
        partial(run_baseline, 1, search_config.thread_count),
        partial(run_baseline, core_count, 1),
    )
    agreement = _check_results(fit, expected, heads, train_labels)
    columns = "Fastest scikit-learn configuration", "Processes", "scikit-learn (s)", "probing (s)", "Speedup"
    print_header(f"Fitting {len(heads)} attention heads on {len(train_labels)} rows", *columns)
    print_row(search_config, 1, serial_seconds, seconds, serial_seconds / seconds)
    print_row("the same, one thread per process", core_count, parallel_seconds, seconds, parallel_seconds / seconds)
    print(f"\n{agreement}")
