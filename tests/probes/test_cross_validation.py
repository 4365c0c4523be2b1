"""Tests of the mean-difference probe, description length and thresholds against scikit-learn and simulation."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, ndtr
from sklearn.covariance import oas
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import probing
from probing import ProbingError
from probing.probes import module
from tests.helpers.synthetic import make_planted_activations


@pytest.fixture
def fit_and_get_split(monkeypatch):
    """Return a function like `fit_probes` that also returns the single split, whose indices refer to the input rows."""
    calls, fit_split = [], module.fit_split
    monkeypatch.setattr(module, "fit_split", lambda *arguments: calls.append(arguments) or fit_split(*arguments))

    def fit(activations, *arguments, **options):
        result = probing.fit_probes(activations, *arguments, resamples=100, **options)
        ((fitted_activations, _, split, *_),) = calls
        assert torch.equal(fitted_activations.cpu(), activations)
        return result, split

    return fit


def fit_reference_mean_difference(activations, labels):
    """Return the mean-difference directions, and a scikit-learn model fitted on the projections onto them."""
    if labels.dtype == float:
        masks, model = [labels > labels.mean()], Ridge()
    else:
        class_indices = [1] if labels.max() == 1 else range(labels.max() + 1)
        masks, model = [labels == index for index in class_indices], LogisticRegression(tol=1e-10, max_iter=999)
    directions = np.array([activations[mask].mean(0) - activations[~mask].mean(0) for mask in masks])
    return directions, make_pipeline(StandardScaler(), model).fit(activations @ directions.T, labels)


@pytest.mark.parametrize("class_count", [2, 3, 0])
def test_mean_difference_probe_matches_sklearn(fit_and_get_split, device, class_count):
    activations, labels = make_planted_activations(shifts=(0.2, 1.5), class_count=class_count or 2)
    activations = activations * torch.linspace(4, 1, 12) + 50
    labels = labels if class_count else labels + np.random.default_rng(1).normal(size=300) / 3
    task = "classification" if class_count else "regression"
    result, split = fit_and_get_split(activations, labels, kind="mean_difference", task=task, accelerator=device)
    train_rows, test_rows = activations[1, split.train].double().numpy(), activations[1, split.test].double().numpy()
    directions, model = fit_reference_mean_difference(train_rows, labels[split.train])
    assert result.best_layer == 1 and result.card["kind"] == "mean_difference" and result.layers.converged.all()
    if not class_count:
        np.testing.assert_allclose(result.predictions.prediction, model.predict(test_rows @ directions.T), atol=2e-3)
        return
    probabilities = model.predict_proba(test_rows @ directions.T)
    expected = probabilities[:, 1] if class_count == 2 else probabilities.max(1)
    np.testing.assert_allclose(result.predictions.probability, expected, atol=5e-3)
    directions, control = fit_reference_mean_difference(train_rows, labels[split.train][split.control_indices])
    assert result.layers.control_accuracy[1] == pytest.approx(
        control.score(test_rows @ directions.T, labels[split.test]), abs=0.01
    )
    if class_count == 2:
        assert torch.cosine_similarity(result.direction(kind="probe"), result.direction(), 0) > 1 - 1e-6


@pytest.mark.parametrize(("class_count", "kind"), [(2, "logistic"), (4, "logistic"), (2, "mean_difference")])
def test_description_length_matches_loop_of_sklearn_fits(fit_and_get_split, device, class_count, kind):
    activations, labels = make_planted_activations(480, shifts=(0, 2), class_count=class_count)
    groups = np.arange(480) // 2
    result, split = fit_and_get_split(activations, labels, groups, mdl=True, kind=kind, accelerator=device)
    sizes = [*split.prefix_masks.sum(1), len(split.train)]
    assert sizes == result.summary["learning_curve"]["rows"] == [18, 36, 72, 144, 288]
    train_labels, test_labels = labels[split.train], labels[split.test]
    for layer in range(2):
        features = activations[layer].double().numpy()
        if kind == "logistic":
            features = StandardScaler().fit(features[split.train]).transform(features)
        bits = prior_bits = sizes[0] * np.log2(class_count)
        scores = []
        for prefix, next_prefix in zip(split.prefix_masks, [*split.prefix_masks[1:], np.ones(288, bool)]):
            assert not set(groups[split.train][prefix]) & set(groups[split.train][~prefix])
            row_indices, inputs = split.train[prefix], features
            if kind == "logistic":
                model = LogisticRegression(alpha=1 / result.layers.C[layer], tol=1e-10, max_iter=999).fit(
                    inputs[row_indices], train_labels[prefix]
                )
            else:
                directions, model = fit_reference_mean_difference(features[row_indices], train_labels[prefix])
                inputs = features @ directions.T
            block = next_prefix & ~prefix
            probabilities = model.predict_proba(inputs[split.train[block]])
            bits += log_loss(train_labels[block], probabilities, normalize=False) / np.log(2)
            prior = DummyClassifier().fit(inputs[row_indices], train_labels[prefix])
            prior_probabilities = prior.predict_proba(inputs[split.train[block]])
            prior_bits += log_loss(train_labels[block], prior_probabilities, normalize=False) / np.log(2)
            scores.append(model.score(inputs[split.test], test_labels))
        assert result.layers.description_length[layer] == pytest.approx(bits, rel=2e-3)
        assert result.layers.compression[layer] == pytest.approx(prior_bits / bits, rel=2e-3)
    assert result.summary["learning_curve"]["scores"][1] == pytest.approx(
        [*scores, result.layers.accuracy[1]], abs=0.011
    )
    assert result.layers.compression[0] < 1.02 < 1.3 < result.layers.compression[1]


@pytest.mark.parametrize("class_fractions", [(0.9, 0.1), (0.85, 0.1, 0.05)])
def test_compression_is_one_for_imbalanced_noise(class_fractions):
    rng = np.random.default_rng(0)
    labels = rng.choice(len(class_fractions), 1000, p=class_fractions)
    result = probing.fit_probes(rng.normal(size=(2, 1000, 16)), labels, mdl=True, resamples=100)
    np.testing.assert_allclose(result.layers.compression, 1, atol=0.05)


def test_mean_difference_objective_is_in_target_units(fit_and_get_split):
    activations, labels = make_planted_activations(shifts=(1.5,))
    targets = 1000 * (labels + np.random.default_rng(1).normal(size=300) / 3)
    result, split = fit_and_get_split(activations, targets, kind="mean_difference", task="regression")
    train_rows = activations[0, split.train].double().numpy()
    directions, model = fit_reference_mean_difference(train_rows, targets[split.train])
    residuals = model.predict(train_rows @ directions.T) - targets[split.train]
    expected = (residuals @ residuals + model[-1].coef_ @ model[-1].coef_) / 2
    assert result.layers.objective[0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("feature_count", [24, 96])
def test_mean_difference_with_many_classes_matches_discriminant_reference(fit_and_get_split, device, feature_count):
    rng, labels = np.random.default_rng(0), np.arange(2100) % 70
    features = rng.normal(size=(2100, feature_count)) + rng.normal(size=(70, feature_count))[labels] * 0.45
    features = features * np.geomspace(4, 1, feature_count) + 5
    options = {"kind": "mean_difference", "accelerator": device, "mdl": True}
    result, split = fit_and_get_split(torch.tensor(features[None]).float(), labels, **options)
    train_labels = labels[split.train]
    directions, softmax_model = fit_reference_mean_difference(features[split.train], train_labels)
    projections = softmax_model[0].transform(features @ directions.T)
    projections = projections @ np.linalg.svd(projections[split.train], full_matrices=False).Vh[:feature_count].T
    class_means = np.array([projections[split.train][train_labels == index].mean(0) for index in range(70)])
    covariance = oas(projections[split.train] - class_means[train_labels], assume_centered=True)[0]
    coef = np.linalg.solve(covariance + np.eye(len(covariance)) / len(train_labels), class_means.T).T
    scores = projections @ coef.T - (coef * class_means).sum(1) / 2

    def compute_objective(scale):
        log_probabilities = log_softmax(scale * scores[split.train], 1)[np.arange(len(train_labels)), train_labels]
        return np.sum((scale * coef) ** 2) / 2 - log_probabilities.sum()

    optimum = minimize_scalar(compute_objective, bounds=(0, 10))
    assert result.layers.converged[0] and np.isfinite(result.layers.compression[0])
    assert result.layers.objective[0] == pytest.approx(optimum.fun, rel=1e-3)
    expected = np.exp(log_softmax(optimum.x * scores[split.test], 1).max(1))
    np.testing.assert_allclose(result.predictions.probability, expected, atol=5e-3)
    softmax_accuracy = softmax_model.score(features[split.test] @ directions.T, labels[split.test])
    assert result.layers.accuracy[0] > softmax_accuracy - 0.02


def test_description_length_supports_rare_class_and_kfold():
    activations, labels = make_planted_activations(400, shifts=(1,), class_count=3)
    labels[:6] = 3
    result = probing.fit_probes(activations, labels, mdl=True, split="kfold", C=1, resamples=100)
    assert result.layers.converged.all() and 0.5 < result.layers.compression[0] < 3
    result.save("run")
    assert probing.load("run").summary == result.summary


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row_count", "feature_count", "shift", "options"),
    [
        (1000, 20, 1.0, {}),
        (1000, 300, 0.3, {"C": 1e-4}),
        (600, 500, 2.0, {"C": 1}),
        (1000, 200, 1.0, {"kind": "mean_difference"}),
    ],
)
@pytest.mark.exhaustive
def test_threshold_gives_requested_false_positive_rate_on_new_rows(row_count, feature_count, shift, options):
    """New negatives are Gaussian, so the false-positive rate has a closed form. Layers are independent samples."""
    activations, labels = make_planted_activations(row_count, shifts=[shift] * 24, feature_count=feature_count)
    probes = probing.fit_probes(activations, labels, resamples=100, **options)._run.probes
    probe = probes.select_layers(probes.layers)
    weight, bias = probe.weight[:, 0], probe.bias[:, 0]
    thresholds = torch.tensor([probes.compute_threshold(layer, 0.01) for layer in range(24)])
    rates = ndtr(((bias - shift * weight[:, 0] - thresholds) / weight.norm(dim=1)).numpy())
    assert 0.005 < rates.mean() < 0.02


def test_threshold_ignores_test_rows_and_validates_rate():
    activations, labels = make_planted_activations(500)
    split = np.where(np.arange(500) < 300, "train", "test")
    changed = activations.clone()
    changed[:, 300:] += 5
    first, second = (
        probing.fit_probes(inputs, labels, split=split, resamples=100) for inputs in (activations, changed)
    )
    flagged = first.predict(activations, false_positive_rate=0.01)
    assert flagged.equals(second.predict(activations, false_positive_rate=0.01))
    assert flagged.prediction.tolist() == (flagged.probability > flagged.threshold).tolist()
    assert flagged.prediction.sum() < first.predict(activations, false_positive_rate=0.2).prediction.sum()
    for rate, message in ((0.001, r"false_positive_rate=0\.001 .*999"), (1, "false_positive_rate=1 .*0 and 1")):
        with pytest.raises(ProbingError, match=message):
            first.predict(activations, false_positive_rate=rate)
