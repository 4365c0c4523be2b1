"""Statistical calibration of the default results, on synthetic data with a known ground truth."""

import numpy as np
import pytest
import torch
from scipy.stats import norm, spearmanr
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import probing
from benchmarks import calibration
from probing.analysis.bootstrap import Bootstrap
from probing.analysis.metrics import CLASSIFICATION
from probing.analysis.predictions import Predictions
from probing.probes import module as probe_module
from tests.helpers.synthetic import make_planted_activations


def fit_random_labels(seed_count):
    return [
        probing.fit_probes(*make_planted_activations(200, [0] * 8, feature_count=8, seed=seed), seed=seed)
        for seed in range(seed_count)
    ]


def compute_true_accuracy(coef, intercept, shifts, noise_std):
    """Return each layer's population accuracy on two Gaussians whose means are `shifts` from 0 along feature 0."""
    logit_std = np.linalg.norm(coef, axis=1) * noise_std
    mean_margins = coef[:, 0] * shifts + np.multiply.outer([1, -1], intercept)
    # A probe with zero coefficients predicts a single class, so its accuracy is 0.5, which is a z-score of 0.
    z_scores = np.divide(mean_margins, logit_std, out=np.zeros_like(mean_margins), where=logit_std > 0)
    return norm.cdf(z_scores).mean(0)


def simulate_step_curves(group_size, seed_count):
    """Return the coverage of the accuracy intervals, and the concept depth's layers, for a signal from layer 3 on.

    The rows of a group are near-duplicates, so with `group_size=4` an interval that ignored groups would be too narrow.
    """
    shifts, jitter_std, is_covered, concept_layers = np.array([0, 0, 0, 1.3, 1.3, 1.3]), 0.2, [], []
    for seed in range(seed_count):
        activations, labels = make_planted_activations(600, shifts, feature_count=4, seed=seed)
        activations = activations.repeat_interleave(group_size, 1)
        activations += jitter_std * torch.randn(activations.shape, generator=torch.Generator().manual_seed(seed))
        groups = np.arange(600).repeat(group_size) if group_size > 1 else None
        result = probing.fit_probes(activations, labels.repeat(group_size), groups, seed=seed)

        linear = result._run.probes.probe
        coef, intercept = linear.weight[:, 0].numpy(), linear.bias[:, 0].numpy()
        true_accuracy = compute_true_accuracy(coef, intercept, shifts, np.hypot(1, jitter_std))
        is_covered.append(result.layers.accuracy_low.le(true_accuracy) & result.layers.accuracy_high.ge(true_accuracy))
        concept_layers.append(result.points.concept_depth.layer)
    return np.mean(is_covered), np.array(concept_layers)


def test_random_labels_score_near_chance():
    results = fit_random_labels(seed_count=5)
    assert sum(result.points.concept_depth is None for result in results) >= 4
    best_accuracies = [result.layers.accuracy[result.best_layer] for result in results]
    assert abs(np.mean(best_accuracies) - 0.5) < 0.05  # Three standard errors.


@pytest.mark.exhaustive
def test_random_labels_give_no_concept_depth_and_unbiased_peak():
    results = fit_random_labels(seed_count=100)
    assert sum(result.points.concept_depth is None for result in results) >= 90
    best_accuracies = [result.layers.accuracy[result.best_layer] for result in results]
    assert abs(np.mean(best_accuracies) - 0.5) < 0.011  # Three standard errors.
    # Control: selecting the layer on the test rows would fail the assertion above.
    assert np.mean([result.layers.accuracy.max() for result in results]) > 0.53


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_true_accuracy_reference_handles_zero_coefficients():
    coef = np.array([[0.0, 0.0], [2.0, 0.0]])
    accuracy = compute_true_accuracy(coef, intercept=np.zeros(2), shifts=np.ones(2), noise_std=1)
    np.testing.assert_allclose(accuracy, [0.5, norm.cdf(1)])


def test_step_curve_gives_concept_depth_at_step():
    coverage, concept_layers = simulate_step_curves(group_size=4, seed_count=4)
    assert coverage >= 0.8  # Three standard errors below 0.95, for 24 intervals.
    assert concept_layers.tolist() == [3] * 4


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("group_size", [1, 4])
def test_accuracy_intervals_have_nominal_coverage(group_size):
    coverage, concept_layers = simulate_step_curves(group_size, seed_count=60)
    assert 0.90 <= coverage <= 0.99
    assert np.mean(np.abs(concept_layers - 3) <= 1) >= 0.95


@pytest.mark.exhaustive
@pytest.mark.parametrize("class_balance", ["balanced, 500 rows", "5% of 2,000 rows"])
@pytest.mark.parametrize("shape", ["step", "ramp"])
def test_concept_depth_of_weak_curve_has_coverage_and_low_bias(shape, class_balance):
    distances = calibration.MAX_DISTANCES["weak"] * calibration.CURVE_SHAPES[shape]
    detection_rate, coverage, bias, _ = calibration.measure_calibration(
        distances, *calibration.CLASS_BALANCES[class_balance], 40
    )
    assert detection_rate > 0.8 and coverage >= 0.9
    assert shape == "ramp" or abs(bias) < 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("strength", calibration.MAX_DISTANCES)
@pytest.mark.parametrize("shape", calibration.CURVE_SHAPES)
def test_concept_depth_of_layer_subset_has_documented_coverage(shape, strength):
    """The lowest coverage that docs/reading-results.md states for all layers is 91%."""
    distances = calibration.MAX_DISTANCES[strength] * calibration.CURVE_SHAPES[shape]
    detection_rate, coverage, _, _ = calibration.measure_calibration(
        distances, *calibration.CLASS_BALANCES["balanced, 500 rows"], 40, layers=range(3, 24, 4)
    )
    print(f"detection rate {detection_rate:.3f}, coverage {coverage:.3f}")
    assert detection_rate > 0.8 and coverage >= 0.91


@pytest.mark.parametrize(
    ("layers", "shifts", "expected"),
    [([25], [2], [0, 25]), ([3, 12, 20, 29], [0, 0, 2, 2], [13, 20]), ([4, 5, 29], [0, 2, 2], [5, 5])],
)
def test_concept_depth_interval_includes_unprobed_layers(layers, shifts, expected):
    result = probing.fit_probes(*make_planted_activations(400, shifts), layers=layers, depth=30, C=1)
    estimate = result.points.concept_depth
    assert (estimate.layer, estimate.layer_interval) == (expected[1], expected)
    assert estimate.interval == [bound / 30 for bound in expected]
    assert [finding["kind"] for finding in result.summary["findings"]] == ["layer_subset"] * (29 not in layers)


def test_depth_difference_includes_unprobed_layers():
    first, second = (
        probing.fit_probes(*make_planted_activations(400, [0, 3], seed=seed), layers=[9, 29], depth=30, C=1)._run
        for seed in range(2)
    )
    difference = (first.resampled_depth - second.resampled_depth).to_score()
    assert difference.value == 0 and difference.interval == pytest.approx((-19 / 30, 19 / 30))


@pytest.mark.parametrize("logit_scale", [1, 3])
def test_calibration_error_interval_covers_estimate_and_population_value(logit_scale):
    """Each layer is an independent sample. The model is calibrated if `logit_scale` is 1, and else overconfident."""

    def sample_logits(targets, layer_count):
        features = rng.normal(size=(layer_count, len(targets), 1)) + (targets[:, None] - 0.5) * 1.5
        return torch.tensor(logit_scale * 1.5 * features)

    rng, targets, population_targets = np.random.default_rng(0), np.arange(150) % 2, np.arange(400_000) % 2
    metric = CLASSIFICATION["calibration_error"]
    population_value = metric.value(sample_logits(population_targets, 1)[0], torch.tensor(population_targets))
    predictions = Predictions(sample_logits(targets, 200), torch.tensor(targets), torch.zeros(150, 1))
    scores, intervals = predictions.compute_scores_with_intervals(metric, Bootstrap(np.arange(150), 400, 0))
    low, high = intervals.T
    assert ((low <= scores) & (scores <= high)).all()
    assert ((low <= population_value) & (population_value <= high)).double().mean() >= 0.95
    assert (high - low).mean() < 0.3


def test_calibration_error_interval_of_run_and_evaluation_contains_estimate():
    result = probing.fit_probes(*make_planted_activations(300, np.linspace(0, 1.5, 24)), resamples=200)
    for table in (result.layers, result.evaluate(*make_planted_activations(120, np.linspace(0, 1.5, 24), seed=1))):
        assert table.calibration_error.between(table.calibration_error_low, table.calibration_error_high).all()
        assert table.calibration_error_low[0] == 0, "the probe of a layer without signal predicts the class fraction"


def test_depth_estimate_reports_fraction_of_undefined_resamples():
    result = probing.fit_probes(*make_planted_activations(400, (0.8, 1.25), seed=1))
    jump_point = result.points.jump_point
    assert 0 < jump_point.absent < 1
    assert f"{jump_point.absent:.1%}" in repr(result)


@pytest.mark.parametrize("class_count", [2, 4])
def test_control_matches_sklearn_on_shuffled_labels(class_count, monkeypatch):
    splits, original_fit = [], probe_module.fit_split
    monkeypatch.setattr(probe_module, "fit_split", lambda *args: splits.append(args[2]) or original_fit(*args))
    activations, labels = make_planted_activations(1000, (2, 2, 2), feature_count=60, class_count=class_count)
    layers, (split,) = probing.fit_probes(activations, labels).layers, splits
    shuffled_labels = labels[split.train][split.control_indices]
    assert np.mean(shuffled_labels == labels[split.train]) == pytest.approx(1 / class_count, abs=0.06)
    for features, C, control_accuracy in zip(activations.double().numpy(), layers.C, layers.control_accuracy):
        reference = make_pipeline(StandardScaler(), LogisticRegression(alpha=1 / C, tol=1e-8))
        reference.fit(features[split.train], shuffled_labels)
        expected = reference.score(features[split.test], labels[split.test])
        assert control_accuracy == pytest.approx(expected, abs=2 / len(split.test))
    assert layers.accuracy.min() > 0.75
    assert abs(layers.control_accuracy.mean() - 1 / class_count) < 0.1
    np.testing.assert_allclose(layers.selectivity, layers.accuracy - layers.control_accuracy)


def test_regression_has_concept_depth_but_no_paper_points():
    activations, _ = make_planted_activations(400, [0] * 4)
    targets = 3 * activations[2, :, 0].numpy() + 100 + np.random.default_rng(0).normal(size=400)
    result = probing.fit_probes(activations, targets, task="regression")
    assert result.layers.r2[2] == pytest.approx(0.9, abs=0.04)
    expected = spearmanr(result.predictions.label, result.predictions.prediction).statistic
    assert result.layers.spearman[2] == pytest.approx(expected, abs=1e-5)
    assert result.layers.control_r2[2] < 0.2
    assert result.points.concept_depth.layer == result.best_layer == 2
    assert (result.points.jump_point, result.points.settling_point, result.points.converging_point) == (None,) * 3
