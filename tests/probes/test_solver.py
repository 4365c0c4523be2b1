"""Tests of the logistic estimator against scikit-learn, which solves in float64 at a tight tolerance."""

from functools import partial

import numpy as np
import pytest
import torch
from scipy.special import logsumexp
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.preprocessing import StandardScaler

from probing.config.schema import ProbeConfig
from probing.data.splitting.splits import Split
from probing.probes.cross_validation import fit_split
from probing.probes.optim import search, solver
from probing.probes.optim.features import FeatureMatrix
from probing.probes.optim.losses import create_loss

pytestmark = pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")


def make_dataset(name, class_count=2):
    rng = np.random.default_rng(0)
    row_count, feature_count = (60, 300) if name == "wide" else (300, 160)
    sources = rng.normal(size=(row_count, feature_count)) / np.arange(1, feature_count + 1) ** 0.7
    features = sources @ rng.normal(size=(feature_count, feature_count))
    scores = features @ rng.normal(size=(feature_count, max(class_count, 1)))
    scores = scores / scores.std() + (name != "separable") * rng.normal(size=scores.shape)
    scores[:, 0] -= 3 * (name == "rare class")
    if name == "huge feature":
        features[:, 3] *= 1e4
    elif name == "huge mean":
        features[:, 3] += 2e4
    elif name == "many scales":
        features *= 10 ** rng.uniform(-3, 3, feature_count)
    elif name == "outlying rows":
        features[:6] *= 100
    elif name == "constant":
        features[:] = features[0]
    labels = scores.argmax(1) if class_count else 1e6 + 1e3 * scores[:, 0]
    return features.astype(np.float32), labels


def fit_logistic_probes(layers, labels, class_count, device="cpu", max_probe_count=99, **options):
    indices = np.arange(len(labels))
    split = Split(indices, indices[:0], indices % 3, np.random.default_rng(0).permutation(indices))
    activations, labels = torch.tensor(np.array(layers), device=device), torch.tensor(labels, device=device)
    loss, config = create_loss(class_count), ProbeConfig(**options)
    return fit_split(activations, labels, split, loss, config, max_probe_count), split


def create_reference_model(C, class_count):
    return (
        LogisticRegression(alpha=1 / C, solver="newton-cholesky", tol=1e-12, max_iter=500)
        if class_count
        else Ridge(alpha=1 / C, solver="svd")
    )


def compute_objective(logits, labels, weights, C):
    if labels.dtype.kind == "f":
        losses = (logits[:, 0] - labels) ** 2 / 2
    else:
        logits = np.hstack([0 * logits, logits]) if logits.shape[1] == 1 else logits
        losses = logsumexp(logits, 1) - logits[np.arange(len(labels)), labels]
    return losses.sum() + (weights**2).sum() / (2 * C)


def compute_excess_objective(probe, features, labels, C, class_count, standardize):
    """Return the relative excess of the probe's objective over scikit-learn's optimum, and that optimum."""
    features = features.astype(float)
    scaler = StandardScaler(with_std=standardize).fit(features)
    model = create_reference_model(C, class_count).fit(scaler.transform(features), labels)
    logits = scaler.transform(features) @ np.atleast_2d(model.coef_).T + model.intercept_
    optimum = compute_objective(logits, labels, model.coef_, C)
    weight, bias = probe.weight[0].double().cpu().numpy(), probe.bias[0].cpu().numpy()
    objective = compute_objective(features @ weight.T + bias, labels, weight * (scaler.scale_ if standardize else 1), C)
    return objective / optimum - 1, optimum


DATASET_NAMES = [
    "plain",
    "huge feature",
    "huge mean",
    "many scales",
    "outlying rows",
    "separable",
    "wide",
    "constant",
    "rare class",
]


@pytest.mark.parametrize("name", DATASET_NAMES)
@pytest.mark.parametrize(("class_count", "C"), [(2, 1e-3), (2, 1.0), (2, 100.0), (3, 1.0), (0, 1.0)])
@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.slow
def test_fit_reaches_sklearn_optimum(name, class_count, C, standardize, device):
    features, labels = make_dataset(name, class_count)
    fitted, _ = fit_logistic_probes([features], labels, class_count, device, C=[C], standardize=standardize)
    excess, optimum = compute_excess_objective(fitted.probe, features, labels, C, class_count, standardize)
    assert fitted.converged.all()
    assert abs(excess) < 1e-5
    assert fitted.objective.item() == pytest.approx(optimum, rel=1e-5)


def test_control_is_optimal_for_shuffled_labels():
    features, labels = make_dataset("plain")
    fitted, split = fit_logistic_probes([features], labels, 2)
    control_labels = labels[split.control_indices]
    excess, _ = compute_excess_objective(fitted.control, features, control_labels, fitted.C.item(), 2, True)
    assert abs(excess) < 1e-5


@pytest.mark.parametrize("max_probe_count", [99, 4])
def test_search_selects_same_c_as_sklearn(max_probe_count, device):
    features, labels = make_dataset("separable")
    layers = [features, features + np.random.default_rng(1).normal(size=features.shape).astype(np.float32) * 9]
    fitted, split = fit_logistic_probes(layers, labels, 2, device, max_probe_count)
    grid, folds, best_losses = ProbeConfig().C, PredefinedSplit(split.search_folds), []
    for index, layer in enumerate(layers):
        scaled = StandardScaler().fit_transform(layer.astype(float))
        held_out = [
            cross_val_predict(create_reference_model(C, 2), scaled, labels, cv=folds, method="predict_proba")
            for C in grid
        ]
        losses = [log_loss(labels, probabilities) for probabilities in held_out]
        assert fitted.C[index].item() == grid[np.argmin(losses)]
        # A single layer is also the best layer, which is solved to the fine tolerance.
        single_layer, _ = fit_logistic_probes([layer], labels, 2, device, max_probe_count)
        assert single_layer.search_loss.item() == pytest.approx(min(losses), rel=2e-3)
        best_losses.append(min(losses))
    assert fitted.C[0] > fitted.C[1]
    assert fitted.search_loss.min().item() == pytest.approx(min(best_losses), rel=2e-3), (
        "The best layer needs the fine tolerance."
    )
    assert fitted.search_loss.tolist() == pytest.approx(best_losses, rel=0.02)


def test_search_stops_at_overfitting_but_not_at_small_loss_increase(monkeypatch):
    """In the second layer, the signal has so little variance that only a large C recovers it."""
    rng = np.random.default_rng(0)
    labels, noise = np.arange(300) // 3 % 2, rng.normal(size=(300, 150))
    weak_signal = np.zeros((300, 150))
    weak_signal[:, :8], weak_signal[:, 8] = noise[:, :8] * 5, labels * 0.1
    calls, solve = [], search.solve_problem

    def record_call(problem, *arguments):
        calls.append((len(problem.penalty), 1 / problem.penalty.max().item()))
        return solve(problem, *arguments)

    monkeypatch.setattr(search, "solve_problem", record_call)
    layers, grid = [noise.astype("f"), weak_signal.astype("f")], [10, 1e-4, 1, 1e-3, 0.1, 0.01]
    noise_C, signal_C = fit_logistic_probes(layers, labels, 2, standardize=False, C=grid)[0].C.tolist()
    assert noise_C < 0.01 and signal_C == 10
    assert {layer_count for layer_count, C in calls if C > 0.5} == {1}
    monkeypatch.setattr(search, "OVERFIT_RATIO", 1.0)
    assert fit_logistic_probes(layers, labels, 2, standardize=False, C=grid)[0].C[1] < 0.01


def test_line_search_terminates_with_outliers():
    """Without bisection, Newton steps oscillate between the two flat regions of an outlier's loss."""
    sample_normal = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    features = FeatureMatrix.from_tensor(sample_normal(50_000, 6, 1) ** 3)
    targets, penalty = (torch.arange(6) < 2).float()[None, None], sample_normal(50_000, 1, 1, 1).exp()
    problem = solver.Problem(features, create_loss(2), targets, torch.ones_like(targets), penalty)
    weights, logits = problem.build_state(3 * sample_normal(50_000, 1, 1, 2))
    gradient = problem.compute_gradient(weights, logits.sigmoid())
    *_, failed = solver._run_line_search(problem, logits, logits.sigmoid(), -gradient, gradient)
    assert not failed.any()


def test_ill_conditioned_layer_does_not_affect_other_layers():
    features, labels = make_dataset("plain")
    fitted, _ = fit_logistic_probes(
        [features, make_dataset("many scales")[0], make_dataset("constant")[0]], labels, 2, C=[1.0], standardize=False
    )
    assert fitted.converged.all()
    assert abs(compute_excess_objective(fitted.probe, features, labels, 1.0, 2, False)[0]) < 1e-5


def test_fit_reports_nonconvergence_at_iteration_limit(monkeypatch):
    monkeypatch.setattr(solver, "_MAX_ITERATIONS", 2)
    monkeypatch.setattr(solver, "_FLOAT64_MAX_ITERATIONS", 2)
    features, labels = make_dataset("separable")
    fitted, _ = fit_logistic_probes([features], labels, 2, C=[10.0])
    assert not fitted.converged.any()
    assert compute_excess_objective(fitted.probe, features, labels, 10.0, 2, True)[0] > 1e-3


def test_full_rank_preconditioner_converges_in_few_iterations_at_large_c(monkeypatch):
    rng = np.random.default_rng(0)
    features = (rng.normal(size=(2000, 120)) / np.arange(1, 121) @ rng.normal(size=(120, 120))).astype(np.float32)
    labels = (features[:, 0] / features[:, 0].std() + 2 * rng.normal(size=2000) > 0).astype(int)
    monkeypatch.setattr(solver, "_MAX_ITERATIONS", 8)
    monkeypatch.setattr(solver, "_FLOAT64_MAX_ITERATIONS", 0)
    monkeypatch.setattr(solver.Problem, "to_float64", None)
    fitted, _ = fit_logistic_probes([features], labels, 2, C=[10.0])
    assert abs(compute_excess_objective(fitted.probe, features, labels, 10.0, 2, True)[0]) < 1e-5
