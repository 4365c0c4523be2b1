"""The effect of the `metric` and `scale` settings on all results, with scikit-learn and SciPy as references."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm, rankdata, spearmanr
from sklearn import metrics as sklearn_metrics
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import probing
from probing import ProbingError

IMBALANCED_LABELS = (np.arange(1000) % 20 == 0).astype(int)
NORMAL_TARGETS = np.random.default_rng(0).normal(size=600)
REFERENCE_METRICS = {
    "accuracy": lambda table: sklearn_metrics.accuracy_score(table.label, table.prediction),
    "balanced_accuracy": lambda table: sklearn_metrics.balanced_accuracy_score(table.label, table.prediction),
    "auc": lambda table: sklearn_metrics.roc_auc_score(table.label, table.probability),
    "average_precision": lambda table: sklearn_metrics.average_precision_score(table.label, table.probability),
}


def make_activations(signal, strength=2.5):
    """Return Gaussian activations [layers, rows, features] in which feature 0 encodes `signal` from layer 2 on."""
    activations = torch.randn(5, len(signal), 8, generator=torch.Generator().manual_seed(0))
    activations[2:, :, 0] += strength * torch.tensor(signal)
    return activations


@pytest.mark.parametrize(
    ("majority_count", "options", "metric"),
    [(60, {}, "accuracy"), (61, {}, "balanced_accuracy"), (90, {"protocol": "paper"}, "accuracy")],
)
def test_auto_metric_depends_on_majority_fraction(majority_count, options, metric):
    labels = np.arange(100) < majority_count
    assert probing.fit_probes(make_activations(labels), labels, **options).summary["metric"] == metric


@pytest.mark.parametrize("split", ["holdout", "kfold"])
@pytest.mark.parametrize(("metric", "chance"), list(zip(REFERENCE_METRICS, [0.95, 0.5, 0.5, 0.05])))
@pytest.mark.exhaustive
def test_peak_control_and_baseline_use_main_metric(metric, chance, split):
    texts = [f"{'rare' if label else 'usual'} {row}" for row, label in enumerate(IMBALANCED_LABELS)]
    result = probing.fit_probes(
        make_activations(IMBALANCED_LABELS), IMBALANCED_LABELS, texts=texts, metric=metric, split=split
    )
    summary, layers = result.summary, result.layers
    assert summary["peak"]["value"] == pytest.approx(REFERENCE_METRICS[metric](result.predictions))
    assert (summary["chance"], summary["baselines"]["bag_of_words"]) == pytest.approx((chance, 1))
    np.testing.assert_allclose(layers.selectivity, layers[metric] - layers[f"control_{metric}"])
    np.testing.assert_allclose(layers.variation_rate[1:], layers[metric][1:] / layers[metric][:-1].to_numpy())
    assert result.plot().axes[0].lines[0].get_ydata().tolist() == layers[metric].tolist()


def test_rare_class_is_detected_with_calibrated_probabilities():
    activations = make_activations(IMBALANCED_LABELS)
    result = probing.fit_probes(activations, IMBALANCED_LABELS)
    assert result.points.concept_depth.layer == 2
    assert "balanced accuracy" in repr(result) and "majority" not in repr(result)
    predictions = probing.load(result.save("run")).predict(activations)
    assert predictions.prediction.eq(predictions.probability > 0.05).all()
    assert predictions.probability.mean() == pytest.approx(0.05, abs=0.01)


def test_multiclass_prediction_divides_probabilities_by_class_fractions():
    labels = np.minimum(np.arange(1000) % 10, 2)
    table = probing.fit_probes(make_activations(labels, 1.0), labels).predictions
    probabilities = table[[f"probability_{name}" for name in range(3)]].to_numpy()
    assert table.prediction.tolist() == (probabilities / [0.1, 0.1, 0.8]).argmax(1).tolist()
    assert table.probability.tolist() == probabilities[np.arange(len(table)), table.prediction].tolist()


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"metric": "r2"}, "metric=r2.*auto, accuracy"),
        ({"metric": "auc", "task": "regression"}, "metric=auc.*auto, r2, spearman"),
        ({"scale": "log"}, "task=regression"),
        ({"scale": "log", "task": "regression"}, r"row \d+.*\b0\b"),
    ],
)
def test_invalid_metric_or_scale_raises(options, pattern):
    with pytest.raises(ProbingError, match=pattern):
        probing.fit_probes(make_activations(IMBALANCED_LABELS), IMBALANCED_LABELS, **options)


@pytest.mark.parametrize(
    ("targets", "scale"),
    [
        (NORMAL_TARGETS, "linear"),
        (norm.cdf(NORMAL_TARGETS) * 1e-9, "linear"),
        (np.exp(3 * NORMAL_TARGETS), "rank"),
        (np.where(np.arange(600) == 0, 1e9, NORMAL_TARGETS), "rank"),
        (np.where(np.arange(600) == 1, -1e9, NORMAL_TARGETS), "rank"),
    ],
    ids=["normal", "uniform", "skewed", "test outlier", "training outlier"],
)
def test_auto_scale_selects_rank_for_heavy_tailed_targets(targets, scale):
    result = probing.fit_probes(
        make_activations(NORMAL_TARGETS, 4), targets, task="regression", split=["test", "train"] * 300
    )
    assert (result.summary["scale"], result.points.concept_depth.layer) == (scale, 2)
    assert result.summary["peak"]["value"] > 0.85


@pytest.mark.parametrize("scale", ["log", "rank"])
@pytest.mark.slow
def test_scaled_regression_matches_sklearn_and_predicts_in_original_units(scale):
    activations, targets = (
        make_activations(NORMAL_TARGETS),
        np.exp(3 * NORMAL_TARGETS).round(2) + 0.01,
    )  # Rounding creates ties.
    result = probing.fit_probes(activations, targets, task="regression", scale=scale, C=1)
    test, features = result.predictions.row, activations[result.best_layer].numpy()
    train = np.setdiff1d(np.arange(600), test)
    normal_scores = norm.ppf((rankdata(targets[train]) - 0.5) / len(train))
    knots = np.sort(targets[train]), np.sort(normal_scores)
    scaled_targets = np.log(targets) if scale == "log" else np.interp(targets, *knots)
    scaled_predictions = (
        make_pipeline(StandardScaler(), Ridge()).fit(features[train], scaled_targets[train]).predict(features[test])
    )
    assert result.summary["peak"]["value"] == pytest.approx(
        sklearn_metrics.r2_score(scaled_targets[test], scaled_predictions), abs=1e-4
    )
    expected = np.exp(scaled_predictions) if scale == "log" else np.interp(scaled_predictions, *knots[::-1])
    np.testing.assert_allclose(result.predictions.prediction, expected, rtol=1e-2)
    np.testing.assert_allclose(
        probing.load(result.save("run")).predict(activations).prediction[test], expected, rtol=1e-2
    )
    assert result.predictions.label.tolist() == targets[test].tolist()


def test_spearman_main_metric_matches_scipy():
    result = probing.fit_probes(make_activations(NORMAL_TARGETS), NORMAL_TARGETS, task="regression", metric="spearman")
    expected = spearmanr(result.predictions.label, result.predictions.prediction).statistic
    assert result.summary["peak"]["value"] == pytest.approx(expected, abs=1e-5)
    assert result.points.concept_depth.layer == 2


def test_regression_converges_on_fold_with_all_zero_targets():
    targets = np.zeros(600)
    targets[:2] = 3, 5
    result = probing.fit_probes(
        make_activations(NORMAL_TARGETS), targets, task="regression", split=["train", "test"] * 300
    )
    assert result.layers.converged.all()


def test_date_targets_are_converted_to_years():
    dates = pd.Series(pd.date_range("2001-01-01", periods=600, freq="YS", unit="s"))
    for targets in (dates, dates.to_numpy(), dates.dt.date.tolist()):
        table = probing.fit_probes(make_activations(NORMAL_TARGETS), targets, task="regression").predictions
        assert table.label.tolist() == (2001 + table.row).tolist()
